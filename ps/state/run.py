"""A run's directory: which checkpoint to go on from, and which to keep."""

import json
import logging
import math
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import NamedTuple

from torch import Tensor

from ps import checks
from ps.errors import ClusterError, Interrupted, MeshError, SettingsError, StorageError
from ps.state.checkpoint import Checkpoint, Damaged, Manifest, is_ours
from ps.state.lease import Lease
from ps.state.parts import State
from ps.state.progress import Record
from ps.state.storage import Folder
from ps.tables.blocks import Block

log = logging.getLogger("psmesh")

RESUME = ("auto", "never", "require")
_CONTENTS = ("checkpoints", "metrics.jsonl", "model")
_ACCOUNTS = ("run.json", "report.html")  # of a run, and no sign that there is one
_KEPT = 2


class Stored(NamedTuple):
    manifest: Manifest
    state: State
    fixed: dict[str, Tensor]
    blocks: Callable[..., Iterator[Block]]


class Run:
    def __init__(self, folder: Folder, lease: Lease, identity: dict[str, str], temporary: bool):
        self.folder = folder
        self.lease = lease
        self.identity = identity
        self.temporary = temporary
        self._checkpoints = folder / "checkpoints"
        self._damaged: set[str] = set()
        self._whole: set[Folder] = set()  # their tables need not be read through again

    def latest(self, suits: Callable[[Manifest], bool] = lambda _: True) -> Stored | None:
        """The newest checkpoint that is whole, and that `suits`."""
        for name, checkpoint in self._newest_first():
            self._check_identity(checkpoint.manifest)
            if suits(checkpoint.manifest):
                with self._noting_damage(name):
                    if checkpoint.folder not in self._whole:
                        deque(checkpoint.blocks(), maxlen=0)
                        self._whole.add(checkpoint.folder)
                    state, fixed = checkpoint.state(), checkpoint.fixed()
                    return Stored(checkpoint.manifest, state, fixed, checkpoint.blocks)
        return None

    def new_checkpoint(self) -> Folder:
        self.lease.confirm()
        return self._checkpoints / f"{1 + max(map(int, self._names()), default=0):06d}"

    def finished(self, checkpoint: Folder) -> None:
        """Keep the newest few; the newest from an epoch's end, which suits any worker count; and
        the best that early stopping would return from any of those."""
        self._whole.add(checkpoint)
        whole = {name: found.manifest.progress for name, found in self._newest_first()}
        kept = [*list(whole)[:_KEPT], *[name for name in whole if not whole[name].step][:1]]
        for later in [whole[name] for name in kept]:
            kept += [name for name in whole if whole[name].is_best_of(later)][:1]
        for name in set(self._names()) - set(kept):
            self._checkpoints.delete(name)

    def write_history(self, history: Sequence[Record]) -> None:
        def strict(value: object) -> object:  # JSON has no NaN
            return None if isinstance(value, float) and not math.isfinite(value) else value

        lines = [json.dumps({k: strict(v) for k, v in record.items()}) + "\n" for record in history]
        self.folder.write("metrics.jsonl", "".join(lines).encode(), durable=False)

    def advice(self) -> str | None:
        """How to go on after a failure, if there is a checkpoint to go on from."""
        try:
            newest = next(self._newest_first(), None)
        except MeshError:
            return None
        if newest is None:
            return None
        how = f" with run_dir={str(self.folder)!r}" if self.temporary else " with resume='auto'"
        return f"To resume from {newest[1].manifest.progress}, run the same job again{how}"

    def start(self, resume: str) -> Stored | None:
        if resume == "never":
            self._set_aside("resume='never'")
            return None
        stored = self.latest()
        if stored is None and self._damaged:
            raise StorageError(
                f"every checkpoint in {self._checkpoints} is damaged: restore one, or start "
                "again with resume='never'"
            )
        if stored is None and resume == "require":
            raise SettingsError(f"resume='require', but {self.folder} holds no checkpoint")
        if stored is None and (contents := self._contents()):
            if "model" in contents or not self._holds_only_drafts():
                raise self.refusal(f"{' and '.join(contents)}, but no checkpoint to go on from")
            self._set_aside("no checkpoint was finished")
        return stored

    def refusal(self, what: str) -> SettingsError:
        return SettingsError(
            f"{self.folder} holds {what}. Choose another run_dir, or set resume='never' to move "
            "that run aside and start again"
        )

    def _check_identity(self, manifest: Manifest) -> None:
        for key, stored in manifest.identity.items():
            if (given := self.identity.get(key, stored)) != stored:
                detail = f" ({stored}, not {given})" if len(stored + given) < 400 else ""
                raise self.refusal(f"a run with another {key}{detail}")

    def _contents(self) -> list[str]:
        return [name for name in self.folder.names() if name in _CONTENTS]

    def _holds_only_drafts(self) -> bool:
        """As a fit leaves them that dies while it writes its first checkpoint."""
        names = self._checkpoints.names()
        return (
            bool(names)
            and len(names) == len(self._names())
            and all(is_ours(file) for name in names for file in (self._checkpoints / name).names())
        )

    def _set_aside(self, why: str) -> None:
        if contents := self._contents():
            earlier = self.folder / "earlier"
            numbers = [int(name) for name in earlier.names() if name.isdecimal()]
            target = earlier / str(1 + max(numbers, default=0))
            for name in [*contents, *set(_ACCOUNTS).intersection(self.folder.names())]:
                self.folder.move(name, target)
            log.warning("%s: the run that was in %s is now in %s", why, self.folder, target)

    def _names(self) -> list[str]:
        return sorted(filter(str.isdecimal, self._checkpoints.names()), key=int, reverse=True)

    def _newest_first(self) -> Iterator[tuple[str, Checkpoint]]:
        for name in self._names():
            checkpoint = None
            if name not in self._damaged:
                with self._noting_damage(name):
                    checkpoint = Checkpoint.open(self._checkpoints / name)
            if checkpoint:
                yield name, checkpoint

    @contextmanager
    def _noting_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            self._damaged.add(name)
            log.warning(
                "checkpoint %s is damaged, and is passed over: %s", self._checkpoints / name, error
            )


@contextmanager
def open_run(location: str | PathLike[str] | None, identity: dict[str, str]) -> Iterator[Run]:
    """Hold `location`, or a temporary directory that stays only if there is a reason to resume."""
    folder = Folder.at(tempfile.mkdtemp(prefix="psmesh-run-") if location is None else location)
    keep = location is not None
    try:
        with Lease(folder) as lease:
            run = Run(folder, lease, identity, temporary=location is None)
            try:
                yield run
            except (ClusterError, Interrupted, StorageError) as error:
                if advice := run.advice():
                    keep = True
                    error.args = (f"{error}. {advice}",)
                raise
    finally:
        if not keep:
            shutil.rmtree(folder.path, ignore_errors=True)


def check_resume(resume: str, location: object) -> None:
    if checks.one_of("resume", resume, RESUME) == "require" and location is None:
        raise SettingsError("resume='require' needs a run_dir")
