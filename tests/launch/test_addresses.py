"""The store and Gloo listen only on the address that the job uses."""

import os
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch import addresses, rendezvous
from shardfuse.launch.job import Job

ONE_HOST, TWO_HOSTS = Job("srun", 0, 2, 0, 2), Job("srun", 0, 2, 0, 1)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Rank 0 does not wait for the other."""
    monkeypatch.setattr(rendezvous, "_new_attempt", lambda job, store, timeout: store)
    with mock.patch.dict(os.environ, clear=True):
        yield


def listeners(port):
    return [
        socket.inet_ntoa(bytes.fromhex(address)[::-1]) if table == "tcp" else address
        for table in ("tcp", "tcp6")
        for line in Path("/proc/net", table).read_text().splitlines()[1:]
        for address, own in [line.split()[1].split(":")]
        if int(own, 16) == port and line.split()[3] == "0A"
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("job", "name", "address"),
    [
        (TWO_HOSTS, "127.0.0.2", "127.0.0.2"),
        (TWO_HOSTS, "localhost", "127.0.0.1"),
        (ONE_HOST, "gpu07", "127.0.0.1"),
    ],
)
def test_the_store_has_one_address_which_torch_shares(job, name, address):
    port = free_port()
    os.environ.update(MASTER_ADDR=name, MASTER_PORT=str(port))
    store = rendezvous.open_store(job, 10)
    store.set("word", "ours")
    later, *_ = next(dist.rendezvous("env://", 0, 1))
    assert later.get("word") == b"ours" and listeners(port) == [address]
    assert os.environ.get("GLOO_SOCKET_IFNAME") == (None if job.is_one_host else "lo")


def test_under_mpirun_the_address_can_be_chosen():
    os.environ["NVFUSER_MASTER_ADDR"] = "127.0.0.3"
    store = rendezvous._host(Job("mpirun", 0, 2, 0, 1), None, 10)
    assert listeners(store.port) == [store.host] == ["127.0.0.3"]


def test_a_host_whose_name_is_on_loopback(monkeypatch):
    interfaces = {"lo": "127.0.0.1", "eth0": "192.0.2.1"}
    monkeypatch.setattr(addresses, "_resolved", lambda name, timeout: "127.0.1.1")
    monkeypatch.setattr(addresses, "_interfaces", lambda: interfaces)
    assert addresses.store_address(TWO_HOSTS, "gpu07", 1) == "192.0.2.1"
    interfaces["ib0"] = "198.51.100.1"
    with pytest.raises(CommunicationError, match=r"several other.*set NVFUSER_MASTER_ADDR"):
        addresses.store_address(TWO_HOSTS, "gpu07", 1)
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0,eth0"
    assert addresses.store_address(TWO_HOSTS, "gpu07", 1) == "198.51.100.1"
