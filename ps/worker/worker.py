"""What a worker keeps through recoveries: its model and its rows."""

import torch

from ps.data.batches import step_seed
from ps.data.loader import Loader
from ps.data.spool import Partition
from ps.model.digests import digest_attributes, digest_tensors
from ps.model.modes import start_training
from ps.model.untrained import Untrained, read_untrained
from ps.spec import TrainSpec
from ps.step.forward import Forward
from ps.step.sync_norm import sync_norms
from ps.tensors.seeding import seed_generators


class Worker:
    """In each generation, a `TrainingLoop` trains its model."""

    def __init__(
        self,
        spec: TrainSpec,
        partition: Partition,
        rank: int,
        device: torch.device,
        scratch: str | None,
        forks: bool = True,
    ) -> None:
        self.spec = spec
        self.rank = rank
        self.device = device
        self.loader = Loader(spec.feed, partition, device, forks)
        self.model = spec.model.to(device)
        spec.objective.to(device)
        self.forward = Forward(self.model, device, spec.precision)
        self.sync_norms = sync_norms(self.model)
        start_training(self.model, spec.in_eval)
        self.trained = {parameter.name for parameter in spec.layout.parameters}
        self.untrained = Untrained(self.model, spec.objective.function, self.trained, scratch)
        self._first_attributes = digest_attributes(self.model)

    def close(self) -> None:
        self.loader.close()
        self.untrained.close()

    def seed(self, epoch: int, step: int) -> int:
        """Seeds the global generators, so that a replayed step draws the same numbers."""
        seed = step_seed(self.spec.seed, epoch, step, self.rank)
        seed_generators(seed, self.device)
        return seed

    def attribute_digests(self) -> dict[str, str]:
        """Digests of the model's plain attributes that have changed."""
        now, first = digest_attributes(self.model), self._first_attributes
        return {name: digest for name, digest in now.items() if digest != first.get(name, "")}

    def tensor_digests(self) -> dict[str, str]:
        """Under a codec, trained weights are left out: the result has the servers' exact ones."""
        rounded = self.trained if self.spec.mesh.codec != "none" else ()
        return digest_tensors(read_untrained(self.model, rounded))
