"""CUDA's limits on the shape and shared memory of a launch."""

import math

from tests.emulator.records import Finding

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
DEFAULT_SHARED_BYTES = 48 * 1024
# What a kernel may ask for. The architectures that are not listed have 99 KB.
_SHARED_KILOBYTES = {"sm_75": 64, "sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227}


def most_shared_bytes(gpu):
    return _SHARED_KILOBYTES.get(gpu.architecture, 99) * 1024


def checked_shape(grid, block, launch_bound):
    """The grid and the block, each in three dimensions."""
    grid, block = _checked("grid", grid, MAX_GRID), _checked("block", block, MAX_BLOCK)
    threads = math.prod(block)
    if threads > MAX_THREADS:
        raise Finding("invalid launch", f"block {block} has over {MAX_THREADS} threads")
    if threads > launch_bound:
        raise Finding("invalid launch", f"block {block} is over __launch_bounds__({launch_bound})")
    return grid, block


def _checked(name, sizes, limits):
    if not isinstance(sizes, tuple) or not 1 <= len(sizes) <= 3:
        raise Finding("invalid launch", f"{name} {sizes} is not a tuple of 1 to 3 sizes")
    sizes = (*sizes, 1, 1)[:3]
    if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
        raise Finding("invalid launch", f"{name} {sizes} is not from (1, 1, 1) to {limits}")
    return sizes
