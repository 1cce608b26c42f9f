"""Checks that a loss's gradient goes to the model that is being trained, and nowhere else."""

from torch import Tensor, nn

from ps.errors import SettingsError


def check_gradient(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise SettingsError(
            "the loss has no gradient: it is detached from the model's output, or that output "
            "depends on no parameter that is trained"
        )


def check_leaves(loss: Tensor, model: nn.Module) -> None:
    """A loss that closes over the user's own model would train against weights that never move."""
    ours = set(model.parameters())
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting.extend(following for following, _ in node.next_functions)
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and leaf not in ours:
            raise SettingsError(
                f"the loss depends on a parameter of shape {tuple(leaf.shape)} that is not in the "
                "copy of the model that is trained. Compute a penalty on the weights in `forward` "
                "and return it, or use weight_decay; freeze any other model that the loss uses"
            )
