"""A seeded cluster in which the real coordinator, nodes and servers run on simulated time.

Weights are whole numbers. A row's gradient is a hash of the epoch and the row, and servers add
gradients up. So the final weights are right only if every row was applied exactly once an epoch.

`python -m tests.simulator 0 10000` runs a range of seeds; `python -m tests.simulator 17` replays
one and prints what happened.
"""
