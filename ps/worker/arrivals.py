"""Letting a forward pass begin before all of its weights have come."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ps.passes.forward import outside_forward

T = TypeVar("T")


class Arrivals(TorchFunctionMode):
    """Holds back each torch operation until the parameters that it is given have arrived.

    It watches operations, not layers, as a model may use any parameter anywhere, or a view of one.
    C++ extensions pass unseen, so it waits up front for each parameter that it has never seen used.
    """

    def __init__(
        self, model: nn.Module, shards: Mapping[nn.Parameter, Sequence[int]], enabled: bool
    ) -> None:
        """`shards` gives those that hold each parameter."""
        super().__init__()
        self._shards = {id(parameter): found for parameter, found in shards.items()}
        self._stored: defaultdict[int, list[int]] = defaultdict(list)  # the same, by address
        for parameter, found in shards.items():
            self._stored[_address(parameter)] += found
        self._all = {shard for found in shards.values() for shard in found}
        self._unseen = set(self._shards)
        self._attention = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
        self._enabled = enabled
        self._warm = False  # a pass has run, and has compiled whatever it is going to
        self._incoming: Iterator[int] = iter(())
        self._missing: set[int] = set()

    def expect(self, incoming: Iterator[int]) -> None:
        """`incoming` puts weights into the model as it is advanced, and names each shard once."""
        self._incoming, self._missing = incoming, set(self._all)

    def run(self, forward: Callable[[], T]) -> T:
        """When it returns, all weights are in."""
        if self._enabled and self._missing and self._warm and self._can_watch():
            self._wait_for(shard for key in self._unseen for shard in self._shards[key])
            with self:
                result = forward()
            self.finish()
            return result
        self.finish()
        self._warm = True
        return forward()

    def finish(self) -> None:
        for _ in self._incoming:
            pass
        self._missing.clear()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if self._missing or self._unseen:
            self._notice([args, list(kwargs.values())] if kwargs else args)
        return func(*args, **(kwargs or {}))

    def _can_watch(self) -> bool:
        """Compiled code is hidden. And attention in `eval()` takes another kernel when watched."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        compiled = dynamo and dynamo.counters.get("frames")
        scripted = torch._C._last_executed_optimized_graph()
        return not compiled and not scripted and all(layer.training for layer in self._attention)

    def _notice(self, arguments: Sequence[Any]) -> None:
        for argument in arguments:
            if (shards := self._shards.get(id(argument))) is not None:
                self._unseen.discard(id(argument))
                self._wait_for(shards)
            elif isinstance(argument, Tensor) and self._missing:
                self._wait_for(self._stored.get(_address(argument), ()))
            elif isinstance(argument, list | tuple):
                self._notice(argument)

    def _wait_for(self, shards: Iterable[int]) -> None:
        if wanted := self._missing.intersection(shards):
            with outside_forward():
                while not wanted.isdisjoint(self._missing):
                    self._missing.discard(next(self._incoming))


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse, or a wrapper: then it is no view of a parameter
        return 0
