"""`--nnodes` and `--master`: the options with which Paddle's launcher finds the other machines.

By itself the launcher takes a node's address from its host name, which Debian and Ubuntu map to 127.0.1.1. The master
then does not recognise itself, and all nodes wait for it for ever.
"""

import ipaddress
import socket
from pathlib import Path

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.exposure import own_addresses

_ROUTES = Path("/proc/net/route")


def launcher_options(nodes: int, master: str | None) -> list[str]:
    require(nodes > 0, f"--nnodes must be at least 1, not {nodes}.")
    if nodes == 1:
        return []
    name, _, port = (master or "").rpartition(":")
    require(
        name and port.isdecimal() and 0 < int(port) < 65536,
        "--nnodes needs --master HOST:PORT, with the first node's name or IPv4 address and a free port on it.",
    )
    address = _address_of(name)
    return ["--nnodes", str(nodes), "--master", f"{address}:{port}", "--host", _own_address_towards(address)]


def _address_of(name: str) -> str:
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise UserError(f"--master names {name}, which this node cannot resolve. Give its IPv4 address.") from None
    if name in ("localhost", address) or not ipaddress.ip_address(address).is_loopback:
        return address
    # The name is this machine's own, so this is the master. The other nodes know it by a real address.
    candidates = list(own_addresses())
    if len(candidates) > 1:
        candidates = [item for item in candidates if own_addresses()[item] == _default_interface()]
    require(len(candidates) == 1, f"{name} resolves to {address} on this node. Give --master its IPv4 address.")
    return candidates[0]


def _default_interface() -> str | None:
    routes = [line.split() for line in _ROUTES.read_text().splitlines()] if _ROUTES.exists() else []
    return next((interface for interface, destination, *_ in routes if destination == "00000000"), None)


def _own_address_towards(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))  # for UDP this only looks up the route
        except OSError as error:
            raise UserError(f"This node has no route to --master {address}: {error.strerror}.") from None
        return probe.getsockname()[0]
