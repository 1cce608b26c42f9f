"""What the user is told when a model would not train, or come back, as in one PyTorch process."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import nn

from ps.model.digests import digest_attributes, digest_tensors
from ps.model.untrained import name_of, read_untrained
from ps.torch_internals import BatchNorm


def listed(names: Iterable[str]) -> str:
    first, *rest = names
    return ", ".join([first, *rest[:2]]) + (f" and {len(rest) - 2} more" if len(rest) > 2 else "")


def synced_norms(model: nn.Module) -> dict[str, nn.SyncBatchNorm]:
    """The layers for which psmesh can share statistics: not those with a `forward` of their own."""
    found = {n: each for n, each in model.named_modules() if isinstance(each, nn.SyncBatchNorm)}
    return {n: each for n, each in found.items() if type(each).forward is nn.SyncBatchNorm.forward}


def of_batch_norm(model: nn.Module, workers: int, in_passes: bool, syncs: bool) -> Iterator[str]:
    """`model` is in the modes in which it trains. `in_passes`: a worker divides its share too."""
    synced = synced_norms(model) if syncs else {}
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None)
        if name not in synced or not layer.training
    ]
    if layers and (workers > 1 or in_passes):
        rows = "one forward pass" if in_passes else "one worker, as under DDP"
        yield (
            f"the BatchNorm {listed(layers)} sees only the rows of {rows}, so the weights are not "
            "those of one process on whole batches. GroupNorm and LayerNorm have no such limit, "
            "nor has SyncBatchNorm in mode='sync' without micro_batch_size"
        )


def of_modes(model: nn.Module, in_eval: Collection[str]) -> Iterator[str]:
    """`model` is as the user gave it. One wholly in `eval()` needs `train()` in any loop."""
    kept = {layer for path in in_eval for layer in model.get_submodule(path).modules()}
    switched = [
        name
        for name, layer in model.named_modules()
        if model.training and not layer.training and layer not in kept
        if isinstance(layer, BatchNorm) or (isinstance(layer, nn.Dropout) and layer.p)
    ]
    if switched:
        yield (
            f"{listed(switched)} lies in a part that is in eval() but has trained parameters, so "
            "it trains in train(), as after model.train(). To keep a layer in eval(), call train() "
            "on the model, and then eval() on that layer alone"
        )


def of_merge(
    model: nn.Module, changed: Iterable[str], differing: Collection[str], in_passes: bool
) -> Iterator[str]:
    """Of the state that forward passes have written, by key. BatchNorm has had its own notice."""
    norms = {name for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}
    keys = [key for key in changed if name_of(key).rpartition(".")[0] not in norms]
    if apart := [name_of(key) for key in keys if key in differing]:
        yield (
            f"each worker has written {listed(apart)} from its own rows, so this state is not that "
            "of one process. At each record, floats are averaged, and integers take the largest"
        )
    elif keys and in_passes:
        yield (
            f"the model writes {listed(map(name_of, keys))} in its forward pass, which "
            "micro_batch_size runs more than once a step"
        )


def of_attributes(model: nn.Module, changed: Mapping[str, str]) -> Iterator[str]:
    """`changed` has the digests of the attributes that training changed on a worker."""
    returned = digest_attributes(model) if changed else {}
    if lost := [name for name, digest in changed.items() if returned.get(name, "") != digest]:
        yield (
            f"{_NOT_VALIDATED}: training changed the plain attribute {listed(lost)}, which is not "
            "returned, nor restored after a failure. Keep it in a buffer, or as extra state"
        )


def of_tensors(model: nn.Module, validated: Mapping[str, str]) -> Iterator[str]:
    """`validated` has the digests of a worker's tensors."""
    returned = digest_tensors({k: t for k, t in read_untrained(model).items() if k in validated})
    if other := [name_of(key) for key in validated if returned.get(key) != validated[key]]:
        yield (
            f"{_NOT_VALIDATED}: it has other values in {listed(other)}. Look for code that writes "
            "to them in validation, or in train() or eval()"
        )


_NOT_VALIDATED = "the returned model is not the one that the workers trained and validated"
