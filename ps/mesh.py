"""The mesh's settings."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ps import checks
from ps.errors import SettingsError

TOPOLOGIES = ("sharded",)
MODES = ("sync",)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """How many nodes train, how they are joined, and how much failure they put up with."""

    workers: int | None = None
    min_workers: int | None = None
    topology: str = "sharded"
    mode: str = "sync"
    replicas: int = 2
    max_failures: int = 10
    start_timeout: float = 300
    heartbeat_timeout: float = 30
    tls: Mapping[str, str] | None = dataclasses.field(default=None, hash=False)

    def __new__(cls, **settings: Any) -> Self:
        checks.keywords("mesh", settings, [field.name for field in dataclasses.fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, least in _COUNTS.items():
            value = getattr(self, name)
            if value is not None or getattr(Mesh, name) is not None:
                object.__setattr__(self, name, checks.whole(name, value, least))
        checks.one_of("topology", self.topology, TOPOLOGIES)
        checks.one_of("mode", self.mode, MODES)
        checks.positive("start_timeout", self.start_timeout)
        checks.positive("heartbeat_timeout", self.heartbeat_timeout)
        if self.workers and self.min_workers and self.min_workers > self.workers:
            raise SettingsError(
                f"min_workers={self.min_workers} is more than workers={self.workers}"
            )
        if self.tls is not None:
            object.__setattr__(self, "tls", _tls_files(self.tls))


_COUNTS = {"workers": 1, "min_workers": 1, "replicas": 1, "max_failures": 0}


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
