"""Which rank this process is, read from what its launcher set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardfuse.errors import CommunicationError

LOOPBACK = "127.0.0.1"

# Rank, size, local rank, local size.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(
    f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
)
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_SLURM = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE")


@dataclass(frozen=True)
class Job:
    launcher: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_one_host(self) -> bool:
        return self.local_size == self.size


def detect_job(environ: Mapping[str, str] = os.environ) -> Job:
    candidates = [("mpirun", _OPEN_MPI), ("mpirun", _HYDRA), ("torchrun", _TORCHRUN)]
    if "TORCHELASTIC_RUN_ID" in environ:  # mpirun may have started one torchrun on each host
        candidates.reverse()
    # A batch script has Slurm's rank and size too, but is one process; only srun makes a step.
    if "SLURM_STEP_NUM_TASKS" in environ or "NVFUSER_MASTER_ADDR" in environ:
        if "SLURM_PROCID" in environ and _HYDRA[2] not in environ:  # PMI_RANK is then srun's
            candidates.remove(("mpirun", _HYDRA))
        candidates.append(("srun", _SLURM))
        environ = {**environ, **_slurm_step(environ)}
    for launcher, names in candidates:
        if names[0] in environ and names[1] in environ:
            job = _read(launcher, names, environ)
            if names[3] not in environ and _address(environ) in (LOOPBACK, "localhost"):
                return replace(job, local_rank=job.rank, local_size=job.size)
            return job
    return Job()


def meeting_point(job: Job, environ: Mapping[str, str] = os.environ) -> tuple[str, int] | None:
    """The address and port of the job's store. Under mpirun there is none: MPI announces it."""
    if job.launcher == "mpirun":
        return None
    if store_outlives_ranks(environ):
        return environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    address = _address(environ)
    port = environ.get("NVFUSER_MASTER_PORT") or environ.get("MASTER_PORT", "")
    if job.launcher == "srun":
        hosts = environ.get("SLURM_STEP_NODELIST", "")
        address = address or (LOOPBACK if job.is_one_host else _first_host(hosts))
        # Every rank can work this out, and steps that share a host get different ones.
        step = int(environ.get("SLURM_JOB_ID", 0)) * 61 + int(environ.get("SLURM_STEP_ID", 0))
        port = port or str(15000 + step % 14009)
    if not address or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise CommunicationError(
            f"rank {job.rank} of {job.size} does not know where to meet the others (address "
            f"{address!r}, port {port!r}); set MASTER_ADDR to rank 0's host and MASTER_PORT to a "
            "free port, or start the job with `shardfuse run`, torchrun, mpirun or srun"
        )
    return address, int(port)


def store_outlives_ranks(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether torchrun holds the store. Otherwise rank 0 does."""
    return environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _address(environ: Mapping[str, str]) -> str:
    return environ.get("NVFUSER_MASTER_ADDR") or environ.get("MASTER_ADDR", "")


def _slurm_step(environ: Mapping[str, str]) -> dict[str, str]:
    """The step's own size, and this host's part of it, from a list such as `2(x3),1`."""
    found = {}
    if "SLURM_STEP_NUM_TASKS" in environ:
        found[_SLURM[1]] = environ["SLURM_STEP_NUM_TASKS"]
    listed = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [count for count, times in runs for _ in range(int(times or 1))]
    if (host := environ.get("SLURM_NODEID", "0")).isdecimal() and int(host) < len(counts):
        found[_SLURM[3]] = counts[int(host)]
    return found


def _first_host(hosts: str) -> str:
    """`gpu[07-09,12],login` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _read(launcher: str, names: tuple[str, ...], environ: Mapping[str, str]) -> Job:
    texts = [environ.get(name, default) for name, default in zip(names, "0101", strict=True)]
    if all(text.strip().isdecimal() for text in texts):
        job = Job(launcher, *map(int, texts))
        if job.rank < job.size and (job.local_rank < job.local_size or names[3] not in environ):
            return job
    found = ", ".join(f"{name}={environ[name]!r}" for name in names if name in environ)
    raise CommunicationError(
        f"{found} do not describe a rank of a job; unset them, or start with mpirun or torchrun"
    )
