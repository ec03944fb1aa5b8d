import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.channel import ControlChannel
from shardfuse.launch.job import Job, detect_job, meeting_point
from shardfuse.launch.rendezvous import _host, _new_attempt
from shardfuse.launch.threads import share_cores
from shardfuse.launch.transports import mpi
from shardfuse.options import read_options

HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
BATCH = {"SLURM_PROCID": "4", "SLURM_NTASKS": "9", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "77"}
SRUN = BATCH | {
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08,12],login",
    "SLURM_STEP_ID": "0",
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
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, Job("torchrun", 1, 2, 1, 2)),
        (BATCH, Job("python", 0, 1, 0, 1)),
        (SRUN, Job("srun", 4, 5, 0, 1)),
        (SRUN | {"SLURM_NODEID": "1"}, Job("srun", 4, 5, 0, 2)),
        (SRUN | {"PMI_RANK": "4", "PMI_SIZE": "5"}, Job("srun", 4, 5, 0, 1)),
        (SRUN | HYDRA, Job("mpirun", 3, 4, 1, 2)),
        (SRUN | TORCHRUN, Job("torchrun", 5, 8, 1, 4)),
    ],
)
def test_detect_job(environ, job):
    assert detect_job(environ) == job


@pytest.mark.parametrize("rank", ["8", "-1", "first"])
def test_impossible_rank(rank):
    with pytest.raises(CommunicationError, match=f"RANK='{rank}'.*unset them"):
        detect_job(TORCHRUN | {"RANK": rank})


def test_where_ranks_meet():
    def place(environ):
        return meeting_point(detect_job(environ), environ)

    host, port = place(SRUN)
    assert host == "gpu07" and place(SRUN | {"SLURM_PROCID": "0"}) == (host, port)
    assert port not in (place(SRUN | {name: "1"})[1] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    chosen = {"NVFUSER_MASTER_ADDR": "head", "NVFUSER_MASTER_PORT": "4000"}
    assert place(SRUN | chosen) == place(BATCH | chosen) == ("head", 4000)
    with pytest.raises(CommunicationError, match="set MASTER_ADDR"):
        place(TORCHRUN)


def test_restarted_ranks_meet_afresh():
    """Rank 1 comes first the second time, and finds only what the first attempt left."""
    store = dist.HashStore()

    def join(rank, delay):
        time.sleep(delay)
        return _new_attempt(Job("torchrun", rank, 2), store, 60).add("count", 1)

    with ThreadPoolExecutor(2) as pool:
        for delays in ([0, 0], [0.1, 0]):
            assert sorted(pool.map(join, range(2), delays)) == [1, 2]
    with pytest.raises(CommunicationError, match="for rank 1 to join"):
        _new_attempt(Job("torchrun", 0, 2), store, 0.01)


def test_an_attempt_that_rank_0_has_left_is_not_joined():
    """The first lacked only rank 1, which comes first the second time."""
    store = dist.HashStore()
    with pytest.raises(CommunicationError, match="for rank 1 to join"):
        _new_attempt(Job("torchrun", 0, 2), store, 0.01)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(_new_attempt, Job("torchrun", 1, 2), store, 60)
        time.sleep(0.1)
        _new_attempt(Job("torchrun", 0, 2), store, 60).set("word", "live")
        assert early.result().check(["word"])


def test_the_store_of_one_host_is_on_loopback():
    store = _host(Job("mpirun", 0, 2, 0, 2), None, 60)
    sockets = (
        line.split()[1].split(":")
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
        if line.split()[3] == "0A"  # listening
    )
    assert [address for address, port in sockets if int(port, 16) == store.port] == ["0100007F"]


@pytest.mark.parametrize(("own", "parents", "share"), [(16, 16, 4), (2, 16, 2), (2, 2, 1)])
def test_cores_are_shared_among_four_ranks(monkeypatch, own, parents, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(parents if pid else own)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    share_cores(Job("mpirun", 0, 8, 0, 4))
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    share_cores(Job("mpirun", 0, 8, 0, 4))
    assert chosen == [share]


@pytest.mark.parametrize(
    ("started", "message"),
    [(False, "Open MPI's mpirun started this job"), (True, "started 2 ranks, but MPI sees 1")],
)
def test_a_library_of_another_mpi(monkeypatch, started, message):
    library = SimpleNamespace(
        get_vendor=lambda: ("MPICH", (5, 0, 2)),
        Get_library_version=lambda: "MPICH configure: --with-device=ch4",
        Is_initialized=lambda: started,
        COMM_WORLD=SimpleNamespace(size=1),
    )
    monkeypatch.setattr(mpi, "import_mpi", lambda: library)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(CommunicationError, match=f"{message}.*mpi4py's library \\(MPICH\\)"):
        mpi.start_mpi(Job("mpirun", 0, 2), 60)


def test_a_round_names_who_is_missing():
    channel = ControlChannel(Job("python", 0, 3), dist.HashStore(), timeout=0.05)
    with pytest.raises(CommunicationError, match="rank 1, rank 2 at a barrier"):
        channel.exchange("", "at a barrier")


@pytest.mark.parametrize("said", [["", "", ""], ["", "a\nb", ""], ["é", "", "é"], ["1", "2", "3"]])
def test_a_round_returns_each_ranks_message(said):
    store = dist.HashStore()
    first, *others = (ControlChannel(Job("python", rank, 3), store, 60) for rank in range(3))
    for channel, message in zip(others, said[1:], strict=True):
        channel.announce(message, "")
    assert first.exchange(said[0], "") == said and store.num_keys() == 0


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
