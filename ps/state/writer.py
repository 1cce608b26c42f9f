"""Writes checkpoints in the background, a part at a time, as the parts reach the driver."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec

from ps.messages import Payload
from ps.state.checkpoint import FIXED, MANIFEST, Manifest, checksum, part_file
from ps.state.run import Run
from ps.state.storage import Folder


@dataclass
class _Draft:
    snapshot: int
    folder: Folder
    checksums: dict[str, str] = field(default_factory=dict)
    manifest: Manifest | None = None


class CheckpointWriter:
    """A draft that never completes has no manifest, so it is no checkpoint, and is pruned."""

    def __init__(
        self,
        run: Run,
        fixed: bytes,
        written: Callable[[int], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._run = run
        self._fixed = fixed
        self._written = written
        self._failed = failed
        self._thread = ThreadPoolExecutor(1, "psmesh-checkpoint")
        self._draft: _Draft | None = None

    def add_part(self, snapshot: int, rank: int, packed: Payload) -> None:
        self._submit(snapshot, lambda draft: self._store(draft, part_file(rank), packed))

    def add_manifest(self, snapshot: int, manifest: Manifest) -> None:
        def add(draft: _Draft) -> None:
            self._store(draft, FIXED, self._fixed)
            draft.manifest = manifest

        self._submit(snapshot, add)

    def drain(self) -> None:
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, snapshot: int, add: Callable[[_Draft], None]) -> None:
        def work() -> None:
            try:
                if self._draft is None or self._draft.snapshot < snapshot:
                    self._draft = _Draft(snapshot, self._run.new_checkpoint())
                if self._draft.snapshot == snapshot:
                    add(self._draft)
                    self._finish(self._draft)
            except Exception as error:
                self._failed(error)

        self._thread.submit(work)

    def _store(self, draft: _Draft, name: str, data: Payload) -> None:
        draft.folder.write(name, data, durable=not self._run.temporary)
        draft.checksums[name] = checksum(data)

    def _finish(self, draft: _Draft) -> None:
        if draft.manifest and len(draft.checksums) == draft.manifest.plan.nodes + 1:
            manifest = msgspec.structs.replace(draft.manifest, checksums=draft.checksums)
            draft.folder.write(MANIFEST, manifest.encode(), durable=not self._run.temporary)
            self._run.prune()
            self._written(draft.snapshot)
