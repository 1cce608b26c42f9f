"""Which parts of a model train in `train()` mode, and which stay in `eval()`."""

from collections.abc import Collection, Iterable, Iterator

from torch import nn


def kept_in_eval(model: nn.Module, trained: Collection[str]) -> list[str]:
    """The parts that the user has put in `eval()` inside a part that is in `train()`.

    Such a part stays there if it is one layer, or if none of its parameters is `trained`. Any other
    is a pretrained model as it was loaded, and is to be trained, as is a model wholly in `eval()`.
    """
    learning = {id(model.get_parameter(name)) for name in trained}

    def search(part: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in part.named_children():
            single = next(child.children(), None) is None
            frozen = learning.isdisjoint(map(id, child.parameters()))
            if part.training and not child.training and (single or frozen):
                yield prefix + name
            else:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def start_training(model: nn.Module, in_eval: Iterable[str]) -> None:
    model.train()
    for path in in_eval:
        model.get_submodule(path).eval()
