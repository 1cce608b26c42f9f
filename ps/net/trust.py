"""How the two ends of a link prove that they belong to the same fit."""

import hmac
import secrets
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ps.errors import ProtocolError, SettingsError
from ps.net.frames import Reader

MAGIC = b"psmesh\x00\x01"  # the last byte is the protocol's version
_NONCE = 32


@dataclass(frozen=True)
class Credentials:
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    tls: Mapping[str, str] | None = None

    def tls_context(self, *, server: bool) -> ssl.SSLContext | None:
        """A context for mutual TLS. Host names are not checked, since nodes land on any host."""
        if self.tls is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_cert_chain(self.tls["cert"], self.tls["key"], password="")
            context.load_verify_locations(self.tls.get("ca", self.tls["cert"]))
        except OSError as error:
            raise SettingsError(
                f"cannot load the tls files {dict(self.tls)}, which every host needs: {error}"
            ) from None
        return context


def handshake(secret: bytes, write: Callable[[bytes], None], *, dialled: bool) -> Reader:
    """Swap nonces, then proofs over both. Every read has a fixed size, and nothing is parsed."""
    mine = secrets.token_bytes(_NONCE)
    write(MAGIC + mine)
    byte = memoryview(bytearray(1))
    for expected in MAGIC:  # one at a time, so that a stranger's first wrong byte is its last
        yield byte
        if byte[0] != expected:
            raise ProtocolError("the other end does not speak this version of psmesh's protocol")
    theirs = memoryview(bytearray(_NONCE))
    yield theirs

    def proof(from_dialler: bool) -> bytes:
        nonces = mine + theirs if dialled else bytes(theirs) + mine
        return hmac.digest(secret, bytes([from_dialler]) + nonces, "sha256")

    write(proof(dialled))
    expected_proof = proof(not dialled)
    given = memoryview(bytearray(len(expected_proof)))
    yield given
    if not hmac.compare_digest(given, expected_proof):
        raise ProtocolError("the other end does not know this fit's secret")
