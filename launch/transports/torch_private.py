"""The private names of torch.distributed that the transports use. Check each at an upgrade."""

from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

# Methods of a backend.
reduce_scatter_of = attrgetter("_reduce_scatter_base")
all_gather_of = attrgetter("_allgather_base")
start_batch_of, end_batch_of = attrgetter("_start_coalescing"), attrgetter("_end_coalescing")


def is_alive(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """None if the group has none for that device."""
    return group._get_backend(device) if device in group._device_types else None


def gloo_options(gloo: Any, devices: list[Any], timeout: float) -> Any:
    options = gloo._Options()
    options._devices, options._threads = devices, 2 * len(devices)  # as torch does
    return with_timeout(options, timeout)


def with_timeout(options: Any, seconds: float) -> Any:
    options._timeout = timedelta(seconds=seconds)
    return options
