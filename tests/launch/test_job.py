import threading

import pytest
import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control import ControlChannel
from shardfuse.launch.job import Job, detect_job
from shardfuse.options import read_options

HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}


@pytest.mark.parametrize(
    ("environ", "job"),
    [
        ({}, Job("python", 0, 1, 0, 1)),
        ({"RANK": "3"}, Job("python", 0, 1, 0, 1)),
        (HYDRA, Job("mpirun", 3, 4, 1, 2)),
        (OPEN_MPI, Job("mpirun", 1, 2, 1, 2)),
        (TORCHRUN, Job("torchrun", 5, 8, 1, 4)),
        (HYDRA | TORCHRUN, Job("mpirun", 3, 4, 1, 2)),
        (HYDRA | TORCHRUN | {"TORCHELASTIC_RUN_ID": "x"}, Job("torchrun", 5, 8, 1, 4)),
    ],
)
def test_detect_job(environ, job):
    assert detect_job(environ) == job


@pytest.mark.parametrize("rank", ["8", "-1", "first"])
def test_impossible_rank(rank):
    with pytest.raises(CommunicationError, match=f"RANK='{rank}'.*unset them"):
        detect_job(TORCHRUN | {"RANK": rank})


def test_a_round_names_who_is_missing():
    channel = ControlChannel(Job("python", 0, 3), dist.HashStore(), timeout=0.05)
    with pytest.raises(CommunicationError, match="rank 1, rank 2 at a barrier"):
        channel.exchange("", "at a barrier")


def test_rounds_leave_nothing_in_the_store():
    store, heard = dist.HashStore(), []

    def talk(rank):
        channel = ControlChannel(Job("python", rank, 2), store, timeout=60)
        heard.extend(channel.exchange(f"{rank}:{n}", "") for n in range(3))

    threads = [threading.Thread(target=talk, args=[rank]) for rank in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert sorted(heard) == [[f"0:{n}", f"1:{n}"] for n in (0, 0, 1, 1, 2, 2)]
    assert store.num_keys() == 0


@pytest.mark.parametrize(("name", "device"), [("nccl", "cpu"), ("gloo", "cuda"), ("mpi", "cuda")])
def test_a_transport_must_suit_the_device(name, device):
    options = read_options({"SHARDFUSE_TRANSPORT": name})
    with pytest.raises(CommunicationError, match=f"{name} cannot move {device} tensors"):
        Communicator(Job(), dist.HashStore(), options).transport(torch.device(device))


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def device(ranks):
        job = Job("torchrun", 1, ranks, 1, ranks)
        return Communicator(job, dist.HashStore(), read_options({})).device()

    assert device(2) == torch.device("cuda", 1)
    with pytest.raises(CommunicationError, match=r"3 ranks share a host that shows 2 GPUs"):
        device(3)
