"""The mesh's settings."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from ps import checks
from ps.errors import SettingsError

TOPOLOGIES = ("sharded", "star", "tree")
MODES = ("sync", "stale", "async", "local_sgd")
CODECS = ("none", "fp16", "bf16", "int8", "int4", "threshold")

# Fields that mean something under one choice alone: the setting, that choice, and their default.
_BELONGING: dict[str, tuple[str, str, float]] = {
    "servers": ("topology", "sharded", 0),
    "fanout": ("topology", "tree", 8),
    "staleness": ("mode", "stale", 4),
    "local_steps": ("mode", "local_sgd", 50),
    "outer_lr": ("mode", "local_sgd", 0.7),
    "outer_momentum": ("mode", "local_sgd", 0.9),
    "density": ("codec", "threshold", 0.002),
}
_WITH_THRESHOLD = {"local_steps": 1, "outer_lr": 1.0, "outer_momentum": 0.0}
_LEAST = {
    "workers": 1, "min_workers": 1, "servers": 0, "fanout": 2, "staleness": 0, "local_steps": 1,
    "replicas": 1, "max_failures": 0,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """How many nodes train, how they are joined, and how much failure they put up with."""

    workers: int | None = None
    min_workers: int | None = None
    topology: str = "sharded"
    servers: int | None = None
    fanout: int | None = None
    mode: str = "sync"
    staleness: int | None = None
    local_steps: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    codec: str = "none"
    density: float | None = None
    overlap: bool = True
    replicas: int = 2
    max_failures: int = 10
    start_timeout: float = 300
    heartbeat_timeout: float = 30
    step_timeout: float | None = None
    network: str | None = None
    ports: range | tuple[int, int] | str | None = None
    tls: Mapping[str, str] | None = dataclasses.field(default=None, hash=False)

    def __new__(cls, **settings: Any) -> Self:
        checks.keywords("mesh", settings, [field.name for field in dataclasses.fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._check_values()
        if self.workers and self.min_workers and self.min_workers > self.workers:
            raise SettingsError(
                f"min_workers={self.min_workers} is more than workers={self.workers}"
            )
        for name, (setting, choice, _) in _BELONGING.items():
            if getattr(self, name) is not None and getattr(self, setting) != choice:
                raise SettingsError(
                    f"{name} belongs to {setting}={choice!r}, and would be ignored with "
                    f"{setting}={getattr(self, setting)!r}"
                )
        if self.topology == "tree" and lead(self) is not None:
            raise SettingsError(
                f"mode={self.mode!r} cannot run on topology='tree', whose inner nodes wait for "
                "all their children: use 'sharded' or 'star'"
            )
        if self.codec == "threshold" and self.mode != "local_sgd":
            raise SettingsError(
                f"codec='threshold' encodes updates, and mode={self.mode!r} sends gradients: set "
                "mode='local_sgd'"
            )

    def _check_values(self) -> None:
        checks.one_of("topology", self.topology, TOPOLOGIES)
        checks.one_of("mode", self.mode, MODES)
        checks.one_of("codec", self.codec, CODECS)
        if not isinstance(self.overlap, bool):
            raise SettingsError(f"overlap must be True or False, not {self.overlap!r}")
        if self.density is not None and checks.positive("density", self.density) > 1:
            raise SettingsError(f"density is a share, and so at most 1, not {self.density!r}")
        checks.positive("start_timeout", self.start_timeout)
        checks.positive("heartbeat_timeout", self.heartbeat_timeout)
        if self.step_timeout is not None:
            checks.positive("step_timeout", self.step_timeout)
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None or getattr(Mesh, name) is not None:
                object.__setattr__(self, name, checks.whole(name, value, least))
        if self.outer_lr is not None:
            checks.positive("outer_lr", self.outer_lr)
        momentum: Any = self.outer_momentum
        if momentum is not None and not (isinstance(momentum, Real) and 0 <= float(momentum) < 1):
            raise SettingsError(f"outer_momentum must be at least 0 and below 1, not {momentum!r}")
        if self.network is not None and not (isinstance(self.network, str) and self.network):
            raise SettingsError(
                f"network must be a CIDR or an interface's name, not {self.network!r}"
            )
        if self.ports is not None:
            object.__setattr__(self, "ports", _port_range(self.ports))
        if self.tls is not None:
            object.__setattr__(self, "tls", _tls_files(self.tls))


def resolved(mesh: Mesh, name: str) -> Any:
    """A field that belongs to one choice: its value, its default, or None under any other."""
    setting, choice, default = _BELONGING[name]
    if mesh.codec == "threshold":
        default = _WITH_THRESHOLD.get(name, default)
    value = getattr(mesh, name)
    return default if value is None and getattr(mesh, setting) == choice else value


def choices(mesh: Mesh) -> dict[str, Any]:
    """The topology, mode and codec, and the fields that belong to them."""
    chosen = {name: getattr(mesh, name) for name in ("topology", "mode", "codec")}
    return chosen | {n: value for n in _BELONGING if (value := resolved(mesh, n)) is not None}


def lead(mesh: Mesh) -> float | None:
    """How many steps a worker may run ahead of the slowest. None if all move in lockstep."""
    bound: int | None = resolved(mesh, "staleness")
    return math.inf if mesh.mode == "async" else bound


def stride(mesh: Mesh) -> int:
    """The steps from one exchange to the next."""
    return resolved(mesh, "local_steps") or 1


def server_nodes(mesh: Mesh) -> int:
    """Nodes with no worker. Their ranks follow the workers'."""
    return 1 if mesh.topology == "star" else mesh.servers or 0


def ports(mesh: Mesh) -> range | None:
    return None if mesh.ports is None else _port_range(mesh.ports)


def _port_range(ports: object) -> range:
    """A `range` as it is; two numbers, or "low-high", with both ends included."""
    if isinstance(ports, str) and (ends := re.fullmatch(r"\s*(\d{1,5})\s*-\s*(\d{1,5})\s*", ports)):
        found = range(int(ends[1]), int(ends[2]) + 1)
    elif isinstance(ports, list | tuple) and [type(end) for end in ports] == [int, int]:
        found = range(ports[0], ports[1] + 1)
    else:
        found = ports if isinstance(ports, range) else range(0)
    if not found or not 0 < found[0] <= found[-1] < 65536:
        raise SettingsError(f"ports must be a range, such as (40000, 40099), not {ports!r}")
    return found


def _tls_files(tls: object) -> dict[str, str]:
    usage = "tls takes the paths of PEM files: {'cert': ..., 'key': ..., 'ca': ...}; ca is optional"
    if not isinstance(tls, Mapping):
        raise SettingsError(usage)
    checks.keywords("tls", tls, ("cert", "key", "ca"))
    if not {"cert", "key"} <= set(tls):
        raise SettingsError(usage)
    if not all(isinstance(path, str | os.PathLike) for path in tls.values()):
        raise SettingsError(usage)
    return {name: os.fspath(path) for name, path in tls.items()}
