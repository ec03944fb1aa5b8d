"""Which rank this process is, read from what its launcher set."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from shardfuse.errors import CommunicationError

# Rank, size, local rank, local size.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(
    f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
)
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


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
    for launcher, names in candidates:
        if names[0] in environ and names[1] in environ:
            return _read(launcher, names, environ)
    return Job()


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
