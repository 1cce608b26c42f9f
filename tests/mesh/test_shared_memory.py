"""Links within a host."""

import os
import stat
from pathlib import Path

import msgspec
import pytest

from ps.coordinator.processes import ProcessLauncher
from ps.errors import ProtocolError
from ps.net.shared_memory import SharedReceiver, SharedSender
from tests.mesh.test_exactness import Wide
from tests.support.mesh import Rows, assert_same_bits, classes, recoveries, train

PAYLOAD = os.urandom(100_000)


def shared_by(pid):
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in maps if "/memfd:psmesh-" in line}


def test_a_slot_is_reused_only_once_its_last_view_is_gone(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    sender = SharedSender(300_000)
    assert sender.put(PAYLOAD) is None  # nobody has accepted it
    receiver = SharedReceiver.accept(sender.offer)
    first, second = sender.put(PAYLOAD), sender.put(PAYLOAD[::-1])
    tail = receiver.take(first, len(PAYLOAD))[-10:]
    assert receiver.take(second, len(PAYLOAD)) == PAYLOAD[::-1]
    assert [sender.put(bytes(100_000)), sender.put(PAYLOAD)] == [second, None]
    assert tail == PAYLOAD[-10:]
    del tail
    assert sender.put(PAYLOAD) == first
    with pytest.raises(ProtocolError, match="outside the shared memory"):
        receiver.take(second, 200_000)


def test_it_is_closed_to_other_users_and_never_taken_for_another_file():
    offer = (sender := SharedSender(4096)).offer
    assert stat.S_IMODE(os.fstat(offer.descriptor).st_mode) == 0o600
    for wrong in {"name": "psmesh-other"}, {"descriptor": 1}:
        assert SharedReceiver.accept(msgspec.structs.replace(offer, **wrong)) is None
    sender.close()
    assert SharedReceiver.accept(offer) is None


def in_a_container(rank):
    """Its process number means nothing to the others."""
    import ps.net.shared_memory as module

    offer = module.Offer
    module.Offer = lambda pid, *rest: offer(2**22 + pid, *rest)


def test_a_kill_leaves_none_behind_and_sockets_give_the_same_bits():
    rows, fits, mapped = Rows(classes()), [], []
    for prepare in (bool, in_a_container):
        launcher = ProcessLauncher(rows, 2, prepare=prepare)

        def look(record, launcher=launcher):
            mapped.append([shared_by(each.pid) for each in launcher.processes.values()])
            if record["epoch"] == 1:
                launcher.processes[1].kill()

        fits.append(train(Wide(), rows, launcher=launcher, on_record=look, epochs=2))
    before, after, *apart = mapped
    assert before[0] == before[1]
    assert len(before[0]) == 2  # one for each direction
    assert after[0] == after[1]
    assert after[0].isdisjoint(before[0])
    assert all(first.isdisjoint(second) for first, second in apart)
    assert list(map(recoveries, fits)) == [1, 1]
    assert_same_bits(*(each.model for each in fits))
