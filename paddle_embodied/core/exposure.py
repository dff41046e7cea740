"""Closes what Paddle's launcher and stores leave open: ports on every interface, and copies of the environment."""

import contextlib
import ipaddress
import logging
import os
import socket
import sys
from pathlib import Path

logger = logging.getLogger(__name__)

_LOOPBACK, _LOOPBACK_INTERFACE = "127.0.0.1", "lo" if sys.platform == "linux" else "lo0"
_ENVIRONMENT_COPIES = ("envlog.*", "backup_env.*.json", "*.*.log")


def is_launched() -> bool:
    return {"PADDLE_TRAINERS_NUM", "PADDLE_CURRENT_ENDPOINT"} <= os.environ.keys()


def _is_one_node() -> bool:
    return os.environ.get("PADDLE_LOCAL_SIZE") == os.environ["PADDLE_TRAINERS_NUM"]


def own_host() -> str:
    """In a rank: the address at which the other ranks reach it."""
    return _LOOPBACK if _is_one_node() else os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]


def own_addresses() -> dict[str, str]:
    """This machine's IPv4 addresses, each with its network interface. Loopback is left out."""
    import psutil  # a client's install lacks it

    return {
        address.address: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and not ipaddress.ip_address(address.address).is_loopback
    }


def _interface_of(host: str) -> str | None:
    return _LOOPBACK_INTERFACE if host.startswith("127.") or host == "localhost" else own_addresses().get(host)


def prepare_rank() -> None:
    """Before the ranks meet. Gloo would listen on the address of the host's name, and NCCL on any it likes."""
    if folder := os.environ.get("PADDLE_LOG_DIR"):
        for file in (file for pattern in _ENVIRONMENT_COPIES for file in Path(folder).glob(pattern)):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # another user's, from an earlier job
                file.chmod(0o600)
    if interface := _interface_of(own_host()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if _is_one_node() and "PADDLE_MASTER" in os.environ:
        os.environ["PADDLE_MASTER"] = f"{_LOOPBACK}:{master_address()[1]}"


def master_address() -> tuple[str, int]:
    """Of the store through which the ranks first meet."""
    endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    host, _, port = endpoint.rpartition(":")
    return host, int(port)


def confine_listener(host: str, port: int) -> None:
    """This process's listener on that port then answers only on the interface of `host`."""
    import psutil

    interface = _interface_of(host) or _interface_of(own_host())
    listeners = [item for item in psutil.Process().net_connections("tcp") if item.status == psutil.CONN_LISTEN]
    for listener in (item for item in listeners if item.laddr.port == port):
        try:
            with socket.socket(fileno=os.dup(listener.fd)) as twin:
                twin.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, str(interface).encode())
        except (OSError, AttributeError) as error:
            logger.warning(
                f"Port {port} is open on every interface, with no password ({error}). Closing it needs Linux 5.7 or "
                "later, and a --host that is one of this machine's addresses. Firewall this machine."
            )
