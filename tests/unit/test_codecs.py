"""Each codec alone: its kernels and its torch path give the same bits, and both are right."""

import math

import pytest
import torch

from ps import Mesh
from ps.mesh import CODECS, codec_of

INFO = torch.finfo(torch.float32)
ROUNDING = {"fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 100, "int4": 1 / 14}  # of the largest value
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def make(name, fused=True, **settings):
    codec = codec_of(Mesh(mode="local_sgd", codec=name, **settings), workers=1)
    if not fused:
        codec._is_fusable = lambda tensor: False
    return codec


def decoded(codec, packet, like):
    out = torch.full_like(like, math.nan)
    codec.decode(packet, out, gain=1, add=False)
    return out


def samples():
    torch.manual_seed(0)
    yield from (torch.randn(count) for count in (1, 127, 255, 256, 257, 100_000))
    yield torch.zeros(300)
    yield torch.tensor([0.0, -0.0, 1e-45, -1e-45, 1e-39, INFO.tiny, 6e-8, 6.1e-5])
    yield torch.tensor([INFO.max, -INFO.max, 65504, 65520, 1e30, 1.0])
    yield torch.randn(5000) * 10.0 ** torch.randint(-44, 38, (5000,))
    yield torch.arange(-3000, 3000) / 2  # ties
    yield torch.cat([torch.randn(600), torch.tensor([math.inf, 1, -math.inf]), torch.randn(600)])
    yield torch.cat([torch.randn(600), torch.tensor([math.nan]), torch.randn(600)])


def assert_equal(a, b):
    torch.testing.assert_close(a.cpu(), b.cpu(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("difference", [False, True])
@pytest.mark.parametrize("name", list(CODECS)[1:])
def test_kernels_and_torch_agree(name, difference, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    fused, plain = make(name), make(name, fused=False)
    for values in samples():
        ours, theirs = torch.zeros_like(values), torch.zeros_like(values, device=device)
        for turn in (1, -0.3, 0.01):
            packet = fused.encode(values * turn, ours, difference)
            other = plain.encode((values * turn).to(device), theirs, difference)
            assert not values.isfinite().all() or torch.equal(packet, other.cpu())
            assert_equal(ours, theirs)
            sums = torch.ones_like(ours), torch.ones_like(theirs)
            fused.decode(packet, sums[0], gain=0.3, add=True)
            plain.decode(packet, sums[1], gain=0.3, add=True)
            assert_equal(*sums)


@pytest.mark.parametrize("name", list(CODECS)[1:])
def test_finite_stays_finite_and_the_rest_never_becomes_a_number(name):
    codec = make(name)
    for values in samples():
        out = decoded(codec, codec.encode(values, torch.zeros_like(values), False), values)
        assert not out[~values.isfinite()].isfinite().any()
        if values.isfinite().all():
            assert out.isfinite().all()
            assert not out[values == 0].any()
            assert (out.sign() * values.sign() >= 0).all()


@pytest.mark.parametrize("name", ROUNDING)
def test_rounding_is_close_and_what_it_leaves_out_is_kept(name):
    codec = make(name)
    for values in (each for each in samples() if each.isfinite().all()):
        residual = torch.zeros_like(values)
        packet = codec.encode(values, residual, False)
        assert len(packet) == codec.packet_bytes(len(values), False)
        assert_equal(residual, values - decoded(codec, packet, values))
        if 1e-3 < (top := values.abs().max()) < 6e4:
            assert residual.abs().max() <= ROUNDING[name] * top


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", list(CODECS)[1:])
def test_a_receiver_holds_the_senders_copy_which_approaches_the_master(name, dtype):
    torch.manual_seed(0)
    codec = make(name, **({"density": 0.05} if name == "threshold" else {}))
    master = torch.randn(1000).to(dtype)
    published, received = torch.zeros_like(master), torch.zeros_like(master)
    for _ in range(200):
        codec.decode(codec.encode(master, published, True), received, gain=1, add=True)
    assert_equal(received, published)
    assert (master - published).abs().max() < 0.01


@pytest.mark.parametrize("density", [0.002, 0.02, 0.3])
def test_the_threshold_finds_its_density_and_the_shorter_form(density):
    torch.manual_seed(0)
    codec, values = make("threshold", density=density), torch.randn(500_000)
    packet = codec.encode(values, torch.zeros_like(values), False)
    out = decoded(codec, packet, values)
    count = int(out.count_nonzero())
    assert count == pytest.approx(density * len(values), rel=0.3)
    assert values[out != 0].abs().min() > values[out == 0].abs().max()
    assert len(packet) == 4 + min(4 * count, len(values) // 4)


def test_the_threshold_clips_its_residual():
    values, residual = torch.tensor([1.0, -1, 1, 1, 1000, 0.1]), torch.zeros(6)
    make("threshold", density=0.8).encode(values, residual, False)
    assert residual.tolist() == pytest.approx([0, 0, 0, 0, 5, 0.1])
