"""This host's addresses."""

import errno
import ipaddress
import socket

import psutil

from ps.errors import ClusterError, SettingsError


def address_on(network: str) -> str:
    """This host's address on `network`, a CIDR or an interface's name. IPv4 is preferred."""
    found = [
        (name, ipaddress.ip_address(entry.address))
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and "%" not in entry.address  # not one scoped to its link
    ]
    try:
        block = ipaddress.ip_network(network, strict=False)
        matching = [address for _, address in found if address in block]
    except ValueError as error:
        if "/" in network:
            raise SettingsError(f"network is not a valid CIDR: {error}") from None
        matching = [address for name, address in found if name == network]
    if not matching:
        listed = ", ".join(f"{name} ({address})" for name, address in found)
        raise SettingsError(
            f"network={network!r} matches no address of {socket.gethostname()}, which has: {listed}"
        )
    return str(matching[0])


def is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback


def bind(host: str, ports: range | None) -> socket.socket:
    """Listens on the first of `ports` that is free or, given none, on any port."""
    for port in ports or [0]:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if not ports or error.errno != errno.EADDRINUSE:
                raise ClusterError(f"cannot listen on {host}: {error}") from None
    assert ports
    raise SettingsError(
        f"all of ports {ports[0]}-{ports[-1]} are taken on {host}: the driver and each node on a "
        "host need one"
    )
