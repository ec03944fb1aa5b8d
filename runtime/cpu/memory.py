"""Memory for results on the CPU.

Faulting in a fresh buffer costs several passes over it, and the C library hands large ones back to
the system at once. So a large buffer is a block of ours, which is used again once torch has dropped
the last view of it.
"""

import contextlib
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy
import torch

from shardfuse.runtime.torch_private import empty_strided_cpu

SMALLEST_BLOCK = 1 << 18
_HUGE_PAGE = 2 << 20
Block = Any  # a numpy array of bytes


class BlockPool:
    """It holds at most twice the bytes that were ever in use at once."""

    def __init__(self) -> None:
        self._free: list[Block] = []  # the longest unused first
        # A block may come back at any moment, even inside `take`, so that takes no lock.
        self._returned: deque[Block] = deque()
        self._lock = threading.Lock()
        self._in_use = self._peak = 0

    @property
    def held_bytes(self) -> int:
        return self._in_use + sum(map(len, self._free))

    def take(self, nbytes: int) -> torch.Tensor:
        step = 1 << nbytes.bit_length() - 4  # near sizes share blocks, and waste under an eighth
        with self._lock:
            block = self._block(-(-nbytes // step) * step)
        lease = block[:nbytes]
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return torch.from_numpy(lease)

    def _block(self, size: int) -> Block:
        while self._returned:
            self._free.append(self._returned.popleft())
            self._in_use -= len(self._free[-1])
        # The latest one is the likeliest to be in the cache.
        fits = (n for n in reversed(range(len(self._free))) if len(self._free[n]) == size)
        if (place := next(fits, None)) is not None:
            block = self._free.pop(place)
        else:
            excess = self.held_bytes + size - 2 * max(self._peak, self._in_use + size)
            while excess > 0:
                excess -= len(self._free.pop(0))
            block = _new_block(size)
        self._in_use += size
        self._peak = max(self._peak, self._in_use)
        return block


def _new_block(size: int) -> Block:
    is_huge = size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        memory = mmap.mmap(-1, size + _HUGE_PAGE * is_huge, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"no memory for a result of {size} bytes: {error}") from error
    whole = numpy.frombuffer(memory, numpy.uint8)
    if not is_huge:
        return whole
    skipped = -whole.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # only a hint
        memory.madvise(mmap.MADV_HUGEPAGE, skipped, size // _HUGE_PAGE * _HUGE_PAGE)
    return whole[skipped : skipped + size]


POOL = BlockPool()


@lru_cache(maxsize=1 << 10)
def cpu_allocator(
    shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] = ()
) -> Callable[[], torch.Tensor]:
    """`strides`, which must leave no gap, are row-major by default."""
    strides = strides or tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))
    if (nbytes := math.prod(shape) * dtype.itemsize) < SMALLEST_BLOCK:
        return partial(empty_strided_cpu, shape, strides, dtype)
    # Not a view, so that autograd lets the user update it in place.
    return lambda: empty_strided_cpu((0,), (1,), dtype).set_(
        POOL.take(nbytes).untyped_storage(), 0, shape, strides
    )
