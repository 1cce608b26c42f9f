"""Sends the pickled spec, with the model's weights, to the nodes: once for each host, if large."""

import socket
import tempfile
from collections.abc import Callable

from ps import messages as m
from ps.coordinator.world import Member
from ps.messages import Payload
from ps.model.shipping import dump_code, module_path, path_of
from ps.state.checkpoint import checksum
from ps.tensors.mapped import map_file

SHARED_BYTES = 4 << 20
_DRIVER = Member(m.COORDINATOR, 0)


class Courier:
    """A host's first node gets the pickle, and keeps it in a file. Others wait, and read that."""

    def __init__(self, spec: object, send: Callable[[Member, m.Message, Payload], None]) -> None:
        self._send = send
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            dump_code(spec, self._file)
        except BaseException:
            self._file.close()
            raise
        self._pickled: Payload = map_file(self._file)
        self._sha256 = checksum(self._pickled) if len(self._pickled) > SHARED_BYTES else ""
        self._hosts = {_DRIVER: socket.gethostname()}
        self._copies = {_DRIVER: path_of(self._file)}
        self._waiting: list[Member] = []

    def close(self) -> None:
        self._file.close()
        self._pickled = b""  # a mapping has a descriptor of its own

    def welcome(self, member: Member, host: str) -> None:
        self._hosts[member] = host
        self._waiting.append(member)
        self._deliver()

    def note(self, member: Member, message: m.HasSpec) -> None:
        if message.file is None:
            self._send(member, m.Welcome(module_path(), self._sha256), self._pickled)
        elif member in self._hosts:
            self._copies[member] = message.file
            self._deliver()

    def forget(self, member: Member) -> None:
        self._hosts.pop(member, None)
        self._copies.pop(member, None)
        self._waiting = [each for each in self._waiting if each != member]
        self._deliver()

    def _deliver(self) -> None:
        for member in list(self._waiting):
            near = [each for each, host in self._hosts.items() if host == self._hosts[member]]
            copies = tuple(self._copies[each] for each in near if each in self._copies)
            if self._sha256 and copies:
                self._send(member, m.Welcome(module_path(), self._sha256, copies[:4]), b"")
            elif not self._sha256 or all(each in self._waiting for each in near):
                self._send(member, m.Welcome(module_path(), self._sha256), self._pickled)
            else:
                continue
            self._waiting.remove(member)
