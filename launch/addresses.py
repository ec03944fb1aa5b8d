"""Which of this host's addresses a job listens on."""

import contextlib
import fcntl
import os
import socket
import struct
import time
from ipaddress import ip_address

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import LOOPBACK, Job

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def store_address(job: Job, name: str, timeout: float) -> str:
    """The one numeric address of the store, given the name of rank 0's host."""
    if job.is_one_host:
        with contextlib.suppress(ValueError):
            if ip_address(name).is_loopback:
                return name
        return LOOPBACK
    address = _resolved(name, timeout)
    if not ip_address(address).is_loopback or name in (address, "localhost"):
        return address
    # Debian gives a host's own name a loopback address, which no other host can reach.
    outside = {nic: x for nic, x in _interfaces().items() if not ip_address(x).is_loopback}
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("NCCL_SOCKET_IFNAME", "")
    if (first := chosen.removeprefix("=").partition(",")[0]) in outside:
        return outside[first]
    if len(outside) > 1:
        raise CommunicationError(
            f"the other hosts cannot reach {name} at {address}, and it has several other "
            f"addresses, {outside}; set NVFUSER_MASTER_ADDR to the one that the job should use"
        )
    return next(iter(outside.values()), address)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def interface_towards(address: str, port: int) -> str | None:
    """None unless that traffic leaves from the first IPv4 address of an interface."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # this sends nothing
        return {x: nic for nic, x in _interfaces().items()}.get(probe.getsockname()[0])
    return None


def _resolved(name: str, timeout: float) -> str:
    """IPv4 if it can be. A container's name may take a while to appear."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            return str(min(found, key=lambda entry: entry[0])[4][0])
        except socket.gaierror:
            if time.monotonic() > deadline:
                raise
            time.sleep(min(timeout, 1))


def _interfaces() -> dict[str, str]:
    """Those that have an IPv4 address."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
