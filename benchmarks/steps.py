"""Step rate beside DDP: 2 workers on loopback, with one thread and 128 rows each."""

from functools import partial

from benchmarks.compare import arguments, compare
from benchmarks.workload import Workload, ddp_rate, psmesh_rate
from ps_models import MLP

CASES = {(784, 256, 256, 10): 400, (784, 2048, 2048, 10): 30}  # widths, and steps an epoch


def main() -> None:
    rounds = arguments(__doc__, rounds=5).parse_args().rounds
    for sizes, steps in CASES.items():
        work = Workload(partial(MLP, sizes), steps)
        sides = {
            "psmesh": partial(psmesh_rate, work),
            "DDP, buckets of 4 MB": partial(ddp_rate, work, 4),
            "DDP": partial(ddp_rate, work),
        }
        compare(f"MLP {'-'.join(map(str, sizes))}", "steps/s", sides, rounds)


if __name__ == "__main__":
    main()
