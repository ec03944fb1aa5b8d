"""A rank's share of its host's cores."""

import contextlib
import os

import torch

from shardfuse.launch.job import Job


def cores_for_each(ranks: int) -> int:
    """A launcher may have bound this process to its share already; its parent has the whole."""
    own = shared = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        shared = own | os.sched_getaffinity(os.getppid())
    return max(1, min(len(own), len(shared) // ranks))


def share_cores(job: Job) -> None:
    """Left alone, every rank would start a thread for each core. OMP_NUM_THREADS overrides this."""
    if job.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_for_each(job.local_size)))
