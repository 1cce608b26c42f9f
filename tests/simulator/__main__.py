import sys
from collections import Counter

from tests.simulator.scenario import simulate

first, *stop = map(int, sys.argv[1:])
if stop:
    fired = sum((simulate(seed).fired for seed in range(first, stop[0])), Counter())
    print(f"{stop[0] - first} seeds passed: {dict(fired)}")
else:
    print(*simulate(first).log, sep="\n")
