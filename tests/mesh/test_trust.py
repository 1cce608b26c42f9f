"""Strangers, wrong secrets and TLS, on real sockets."""

import os
import queue
import socket
import struct
from contextlib import ExitStack, suppress

import psutil
import pytest
import trustme

from ps import SettingsError
from ps import messages as m
from ps.coordinator.processes import ProcessLauncher
from ps.net import network
from ps.net.network import Network
from ps.net.trust import MAGIC, Credentials
from tests.support.faults import Saboteur, fragile, kill
from tests.support.mesh import EAGER, Rows, assert_same_bits, classes, train

ROWS = Rows(classes())


class Inbox(queue.Queue):
    def received(self, link, message, payload):
        self.put((message, bytes(payload)))

    def closed(self, link, reason):
        self.put(reason)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(credentials):
            inbox = Inbox()
            net = stack.enter_context(Network(credentials, 30, inbox.put, lambda: None))
            return net, inbox, net.listen("127.0.0.1", inbox)

        yield start


def certificate(folder):
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    leaf = authority.issue_cert("node.example")
    files = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in files}


def is_dropped(sock):
    sock.settimeout(20)
    with sock, suppress(ConnectionResetError):
        while sock.recv(4096):
            pass
    return True


def listeners(pids):
    found = [c for pid in pids for c in psutil.Process(pid).net_connections()]
    return [tuple(c.laddr) for c in found if c.status == "LISTEN"]


@pytest.mark.parametrize("tls", [False, True])
def test_large_payloads_arrive_whole_and_in_order(start, tmp_path, tls):
    credentials = Credentials(tls=certificate(tmp_path) if tls else None)
    (sender, replies, _), (_, inbox, address) = start(credentials), start(credentials)
    link = sender.dial(address, replies)
    frames = [
        (m.SnapshotPart(i, 0), os.urandom(n)) for i, n in enumerate([20 << 20, 0, 1, 70_000, 3])
    ]
    for frame in frames:
        link.send(*frame)
    assert [inbox.get(timeout=20) for _ in frames] == frames


def test_a_wrong_secret_is_refused_by_both_ends(start):
    (sender, replies, _), (_, inbox, address) = start(Credentials()), start(Credentials())
    sender.dial(address, replies).send(m.SnapshotPart(1, 0), b"never read")
    reasons = [inbox.get(timeout=20), replies.get(timeout=20)]
    assert all(isinstance(reason, str) for reason in reasons)
    assert "does not know this fit's secret" in " ".join(reasons)


def test_a_certificate_of_another_authority_is_refused(start, tmp_path):
    ours = Credentials(tls=certificate(tmp_path / "ours"))
    theirs = Credentials(ours.secret, {**certificate(tmp_path / "theirs"), "ca": ours.tls["ca"]})
    (sender, replies, _), (_, inbox, address) = start(theirs), start(ours)
    sender.dial(address, replies).send(m.SnapshotPart(1, 0))
    assert "certificate verify failed" in inbox.get(timeout=20)


def test_silent_strangers_are_limited_in_time_and_number(start, monkeypatch):
    monkeypatch.setattr(network, "MAX_STRANGERS", 3)
    monkeypatch.setattr(network, "HANDSHAKE_SECONDS", 1)
    _, inbox, address = start(Credentials())
    strangers = [socket.create_connection(address) for _ in range(5)]
    assert all(map(is_dropped, strangers))
    reasons = sorted(inbox.get(timeout=20) for _ in strangers)
    assert reasons == ["no handshake"] * 3 + ["too many unauthenticated connections"] * 2


def test_training_goes_on_among_strangers():
    launcher, silent = ProcessLauncher(ROWS, 2), []
    huge = struct.pack("<IQ", 2**32 - 1, 2**63)

    def pester(record):
        addresses = [
            launcher._ticket.coordinator,
            *listeners(p.pid for p in launcher.processes.values()),
        ]
        assert len(addresses) == 3
        for address in addresses:
            silent.append(socket.create_connection(address))
            for noise in (b"GET /", huge, MAGIC + os.urandom(64) + huge):
                stranger = socket.create_connection(address)
                stranger.sendall(noise)
                assert is_dropped(stranger)

    fitted = train(
        fragile(), ROWS, launcher=launcher, epochs=2, on_record=pester, mesh={"max_failures": 0}
    )
    assert all(map(is_dropped, silent))
    assert_same_bits(fitted.model, train(fragile(), ROWS, epochs=2).model)


def test_a_fit_with_tls_speaks_it_everywhere_and_recovers(tmp_path):
    files, launcher, checked = certificate(tmp_path / "tls"), ProcessLauncher(ROWS, 2), []

    def check(record):
        context = Credentials(tls=files).tls_context(server=False)
        nodes = listeners(p.pid for p in launcher.processes.values())
        for address in [launcher._ticket.coordinator, *nodes]:
            with context.wrap_socket(socket.create_connection(address)) as secure:
                checked.append(secure.version())

    layer = Saboteur(tmp_path, {12: kill})
    job = {"epochs": 3, "pace": EAGER}
    fitted = train(
        fragile(layer), ROWS, launcher=launcher, on_record=check, mesh={"tls": files}, **job
    )
    assert layer.struck()
    assert checked == ["TLSv1.3"] * 9
    assert_same_bits(fitted.model, train(fragile(), ROWS, **job).model)


def test_missing_tls_files():
    with pytest.raises(SettingsError, match="cannot load the tls files"):
        train(fragile(), ROWS, mesh={"tls": {"cert": "absent", "key": "absent"}})


def test_the_secret_is_never_shown():
    credentials = Credentials()
    assert repr(credentials.secret) not in repr(credentials)
