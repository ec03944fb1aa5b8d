"""Each rank takes a GPU of its own. torch's view of the GPUs is a stand-in."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch import communicator as module
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.gpus import claim_gpu
from shardfuse.launch.job import Job


@pytest.fixture
def join(monkeypatch):
    """Each rank is a thread, and sees the GPUs named by its letters."""
    rank = threading.local()
    stand_ins = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(rank.visible),
        "current_device": lambda: rank.current,
        "set_device": lambda device: setattr(rank, "current", device.index),
        "get_device_properties": lambda device: SimpleNamespace(uuid=rank.visible[device.index]),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    # These would take over the process.
    for name in ("share_cores", "Watchdog", "report_exceptions", "report_native_errors"):
        monkeypatch.setattr(module, name, lambda *_: None)
    monkeypatch.setattr(module, "Console", lambda *_: SimpleNamespace(write=print))
    monkeypatch.setattr(module, "atexit", SimpleNamespace(register=lambda *_: None))

    def join(*visible, current=None):
        store, size = dist.HashStore(), len(visible)

        def run(number):
            rank.visible, rank.current = visible[number], current[number] if current else 0
            job = Job("torchrun", number, size, number, size)
            communicator = Communicator(job, store, module.read_options({}))
            communicator._join_job()
            current_on_joining = rank.current
            try:
                return communicator.device().index, current_on_joining
            except CommunicationError as error:
                return str(error)

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(run, range(size)))

    return join


def test_joining_makes_the_ranks_gpu_current(join):
    assert join("abc", "abc", "abc") == [(0, 0), (1, 1), (2, 2)]


def test_a_lone_visible_gpu_is_the_ranks(join):
    assert join("a", "b", "c") == [(0, 0)] * 3


def test_a_gpu_that_the_user_chose_stays(join):
    assert join("abcd", "abcd", current=[2, 3]) == [(2, 2), (3, 3)]


def test_every_rank_hears_of_a_shared_gpu(join):
    for error in join("a", "b", "b"):
        assert "have the same GPU (b)" in error and "rank 1" in error and "rank 2" in error


def test_more_ranks_than_gpus(join):
    for error in join("ab", "ab", "ab"):
        assert "3 ranks share a host that shows 2 GPUs" in error


def test_ranks_that_nccl_takes_for_two_hosts_may_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    store = dist.HashStore()
    for rank in range(2):
        monkeypatch.setenv("NCCL_HOSTID", f"host{rank}")
        claim_gpu(Job("torchrun", rank, 3, rank, 3), store)
    with pytest.raises(CommunicationError, match="rank 1 and rank 2 have the same GPU"):
        claim_gpu(Job("torchrun", 2, 3, 2, 3), store)
