"""The time to encode 5.8M values with their residual on one thread, beside a bare in-place add."""

import timeit
from functools import partial

import torch

from benchmarks.compare import arguments, compare
from ps import Mesh
from ps.mesh import CODECS, codec_of

COUNT = 5_824_522  # the parameters of the MLP 784-2048-2048-10


def milliseconds(work) -> float:
    work()
    return timeit.timeit(work, number=20) / 20 * 1e3


def main() -> None:
    rounds = arguments(__doc__, rounds=7).parse_args().rounds
    torch.set_num_threads(1)
    values, sides = torch.randn(COUNT), {}
    for name in list(CODECS)[1:]:
        codec = codec_of(Mesh(mode="local_sgd", codec=name), workers=2)
        sides[name] = partial(
            milliseconds, partial(codec.encode, values, torch.zeros(COUNT), False)
        )
    sides["add_"] = partial(milliseconds, partial(torch.zeros(COUNT).add_, values))
    compare("Encoding", "ms", sides, rounds)


if __name__ == "__main__":
    main()
