"""A server's tensors: the master weights of its shards, and the arithmetic on them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ps.codecs.feedback import NoFeedback
from ps.errors import weights_not_finite
from ps.model.copies import skeleton
from ps.optim.optimizers import Optimizers
from ps.plan.model import Plan
from ps.server.machine import Gradient
from ps.spec import TrainSpec
from ps.state.parts import Part, Slice, cut
from ps.tensors.convert import dtype_of, is_finite, to_device
from ps.tensors.seeding import seeded


class Shards:
    """Each shard is one flat tensor. The optimizer sees its pieces, which are views of it."""

    def __init__(
        self,
        spec: TrainSpec,
        plan: Plan,
        rank: int,
        device: torch.device,
        total_steps: int,
        part: Part,
        streams: NoFeedback,
    ) -> None:
        self._streams = streams
        self._plan = plan
        self._device = device
        self._seed = spec.seed
        self._masters: dict[int, Tensor] = {}
        self._means: dict[int, Tensor] = {}
        self._pieces: dict[int, list[tuple[str, Tensor]]] = {}  # each one's name and weights
        model = skeleton(spec.model).to(device)
        self.optimizers = self._make_optimizers(spec, model, total_steps)
        self.optimizers.fuse()
        self.optimizers.put_groups(part["groups"])
        self._load(model, rank, part)

    def _make_optimizers(self, spec: TrainSpec, model: nn.Module, total_steps: int) -> Optimizers:
        return Optimizers(model, spec.optimizer, spec.scheduler, total_steps)

    def _load(self, model: nn.Module, rank: int, part: Part) -> None:
        layout = self._plan.layout.parameters
        originals = [model.get_parameter(parameter.name) for parameter in layout]
        fresh = [self.optimizers.take_slots(original) for original in originals]
        stored = {(piece["name"], piece["start"]): piece for piece in part["slices"]}
        for index, shard in self._plan.owned(rank):
            sizes = [piece.size for piece in shard.pieces]
            self._masters[index] = master = self._empty(index)
            self._pieces[index] = []
            for piece, weights in zip(shard.pieces, master.split(sizes), strict=True):
                parameter = layout[piece.parameter]
                saved = stored[parameter.name, piece.start]
                weights.copy_(saved["weights"].reshape(-1))
                whole = piece.size == parameter.size
                # An optimizer of the user's own may hold on to the parameter objects.
                tensor = originals[piece.parameter] if whole else nn.Parameter()
                tensor.data = weights.view(parameter.shape) if whole else weights
                slots = saved["slots"] or [
                    {key: cut(value, piece, parameter) for key, value in slot.items()}
                    for slot in fresh[piece.parameter]
                ]
                self.optimizers.put_slots(parameter.name, tensor, slots)
                self._pieces[index].append((parameter.name, tensor))

    def slices(self, step: int) -> list[Slice]:
        """The state as it is after `step`. No snapshot may hold weights that are not finite."""
        slices = []
        for index, pieces in self._pieces.items():
            finite = is_finite(self._masters[index])
            for piece, (name, tensor) in zip(self._plan.shards[index].pieces, pieces, strict=True):
                if not finite and not is_finite(tensor.detach()):
                    raise weights_not_finite(name, step)
                slots = self.optimizers.slots(tensor)
                slices.append(Slice(name=name, start=piece.start, weights=tensor, slots=slots))
        return slices

    # The arithmetic that the server's machine asks for

    def average(self, shard: int, parts: Sequence[tuple[Tensor, float]]) -> Tensor:
        if len(parts) == 1 and parts[0][0].dtype != torch.uint8:  # no packet, and nothing to add
            return to_device(parts[0][0], self._device)
        if shard not in self._means:
            self._means[shard] = self._empty(shard)
        return self._streams.average(parts, self._means[shard])

    def squared_norm(self, means: Sequence[Tensor]) -> float:
        """With one wait for the device. There, float64 would cost a copy of each mean."""

        def norm(mean: Tensor) -> Tensor:
            wide = torch.promote_types(mean.dtype, torch.float64 if mean.is_cpu else torch.float32)
            return torch.linalg.vector_norm(mean, dtype=wide)  # type: ignore[no-any-return]

        norms = torch.stack([norm(mean) for mean in means]).tolist() if means else []
        return math.fsum(each**2 for each in norms)

    def update(self, step: int, gradients: Mapping[int, Gradient[Tensor]], scale: float) -> None:
        tensors = []
        for shard, gradient in gradients.items():
            if gradient.values is None:
                continue
            if scale != 1:
                gradient.values.mul_(scale)
            pieces = self._pieces[shard]
            views = gradient.values.split_with_sizes([tensor.numel() for _, tensor in pieces])
            for i, (_, tensor) in enumerate(pieces):
                tensor.grad = None if i in gradient.unused else views[i].view_as(tensor)
            tensors += pieces
        self.optimizers.schedule(step)
        if tensors:
            draws = self._plan.layout.single_owner  # torch's own optimizers draw no random numbers
            with seeded(self._seed * 1_000_003 + step, self._device) if draws else nullcontext():
                self.optimizers.step(tensors)
        for _, tensor in tensors:
            tensor.grad = None

    def weights(self, shard: int, ahead: float | None = None) -> Tensor:
        return self._masters[shard]

    def _empty(self, shard: int) -> Tensor:
        dtype = dtype_of(self._plan.dtype(shard))
        return torch.empty(self._plan.shards[shard].size, dtype=dtype, device=self._device)
