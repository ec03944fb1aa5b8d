"""Which GPU is a rank's own."""

import os

import torch
import torch.distributed as dist

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import Job


def own_gpu(job: Job) -> torch.device:
    """The one that the user has made current, or the only one that a launcher shows this rank."""
    gpus = torch.cuda.device_count()
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    if chosen or gpus == 1:
        return torch.device("cuda", chosen)
    if job.local_size > gpus:
        raise CommunicationError(
            f"{job.local_size} ranks share a host that shows {gpus} GPUs; start at most "
            f"{gpus} on it, or set CUDA_VISIBLE_DEVICES='' to run on the CPU"
        )
    return torch.device("cuda", job.local_rank)


def claim_gpu(job: Job, store: dist.Store) -> None:
    """Raises if another rank has claimed it. Indices cannot tell, as each rank may see its own."""
    uuid = torch.cuda.get_device_properties(own_gpu(job)).uuid
    # NCCL accepts ranks on one GPU if they say that their hosts differ.
    key = f"gpu/{os.environ.get('NCCL_HOSTID', '')}/{uuid}"
    if (owner := int(store.compare_set(key, "", str(job.rank)))) != job.rank:
        raise CommunicationError(
            f"rank {owner} and rank {job.rank} have the same GPU ({uuid}), which NCCL refuses; "
            "start one rank for each GPU, or set CUDA_VISIBLE_DEVICES='' to run on the CPU"
        )
