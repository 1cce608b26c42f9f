from collections import Counter

import pytest

from tests.simulator.node import Node
from tests.simulator.scenario import simulate


def test_no_batch_is_lost_or_applied_twice_and_every_run_ends():
    fired = sum((simulate(seed).fired for seed in range(400)), Counter())
    faults = ["crash", "cut off", "broken link", "no slot", "driver restart"]
    ways_back = ["from a snapshot", "from a checkpoint", "with other workers"]
    assert all(fired[kind] >= 10 for kind in faults + ways_back), fired


def test_a_seed_replays():
    logs = [[simulate(seed).log for seed in range(10)] for _ in range(2)]
    assert any(logs[0])
    assert logs[0] == logs[1]


def test_it_would_notice_a_survivor_that_does_not_rewind(monkeypatch):
    def restore(self, order, part, real=Node.restore):
        ahead = getattr(self, "sums", None)
        yield from real(self, order, part)
        if ahead and ahead.masters.keys() == self.sums.masters.keys():
            self.sums.masters.update(ahead.masters)

    monkeypatch.setattr(Node, "restore", restore)
    with pytest.raises(AssertionError, match=r"different steps|applied twice"):
        for seed in range(50):
            simulate(seed)
