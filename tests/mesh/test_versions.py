"""Nodes that run other versions than the driver."""

import msgspec
import pytest
import torch
from torch.torch_version import TorchVersion

from ps import ClusterError
from ps.node import versions
from tests.support.mesh import classes, mlp, train


def test_a_node_with_another_torch_is_refused_at_registration(monkeypatch):
    """Nodes are other processes, so the driver alone is patched."""
    real = versions.versions()
    monkeypatch.setattr(versions, "versions", lambda: real | {"torch": "1.0.0"})
    with pytest.raises(ClusterError, match=r"node \d on \S+ runs") as caught:
        train(mlp(), classes())
    assert f"runs torch {real['torch']}, but the driver runs torch 1.0.0: " in str(caught.value)


def test_what_may_differ(monkeypatch):
    """A driver's CPU build of torch suits CUDA builds, and psmesh may have come in a .zip."""
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu128")
    theirs = versions.versions()
    del theirs["psmesh"]
    monkeypatch.setattr(torch, "__version__", "2.11.0+cpu")
    assert versions.mismatch(theirs, "a node") is None
    assert "runs NumPy 1.0, but" in versions.mismatch(theirs | {"NumPy": "1.0"}, "a node")


def test_a_torch_whose_version_names_no_build_can_say_hello(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.7.0"))
    assert b'"torch":"2.7.0"' in msgspec.json.encode(versions.versions())
