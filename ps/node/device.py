"""Choosing the device that a replica runs on."""

import os

import torch

from ps.errors import SettingsError


def choose_device(wanted: str, gpu: str | None, rank: int) -> torch.device:
    """`gpu` is the address that the cluster manager assigned, if it did.

    `auto` takes no GPU but that one, since any other may belong to someone else's task.
    """
    if wanted == "cpu" or (wanted == "auto" and gpu is None):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "device='cuda' was asked for" if gpu is None else f"this task was given GPU {gpu}"
        raise SettingsError(
            f"{why}, but torch {torch.__version__} finds no GPU here: install a CUDA build, or "
            "set device='cpu'"
        )
    index = rank % torch.cuda.device_count() if gpu is None else visible_index(gpu)
    return torch.device("cuda", index)


def visible_index(gpu: str) -> int:
    """Addresses name the host's GPUs, while torch counts only those in CUDA_VISIBLE_DEVICES."""
    mask = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if gpu in mask:
        return mask.index(gpu)
    if gpu.isdigit():
        return int(gpu)
    raise SettingsError(f"GPU {gpu} is neither an index nor an entry of CUDA_VISIBLE_DEVICES")
