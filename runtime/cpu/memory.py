"""Memory for results on the CPU.

Faulting in a fresh buffer costs several passes over it, and the C library hands large ones back to
the system at once. So a large buffer is a block of ours, which is used again once torch has dropped
the last view of it. A buffer that the caller gets must be resizable, as any tensor is, so that is
one of torch's own storages, which we keep in the same way.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy
import torch

from shardfuse.runtime.torch_private import empty_strided_cpu, storage_use_count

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

    def take(self, nbytes: int) -> torch.UntypedStorage:
        step = 1 << nbytes.bit_length() - 4  # near sizes share blocks, and waste under an eighth
        with self._lock:
            block = self._block(-(-nbytes // step) * step)
        lease = block[:nbytes]
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return torch.from_numpy(lease).untyped_storage()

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


class _Kept(NamedTuple):
    storage: torch.UntypedStorage
    address: int

    def is_free(self) -> bool:
        """No tensor has it, and only this tuple and `getrefcount` have its Python object."""
        return sys.getrefcount(self.storage) == 2 and storage_use_count(self.storage) == 1

    def is_as_made(self, nbytes: int) -> bool:
        """Not if it was resized, shared with a process, or pinned down by `numpy`."""
        storage = self.storage
        return (storage.data_ptr(), len(storage)) == (self.address, nbytes) and storage.resizable()


class ResultPool:
    """It holds at most twice the bytes that were ever in use at once."""

    def __init__(self) -> None:
        self._kept = defaultdict[int, list[_Kept]](list)  # by size; the latest taken is last
        self._lock = threading.Lock()
        self.held_bytes = self._peak = 0

    def take(self, nbytes: int) -> torch.UntypedStorage:
        with self._lock:
            alike = self._kept[nbytes]
            for place in reversed(range(len(alike))):
                if alike[place].is_free():
                    if (kept := alike.pop(place)).is_as_made(nbytes):
                        alike.append(kept)
                        return kept.storage
                    self.held_bytes -= nbytes
                    del kept
            if self.held_bytes + nbytes > 2 * self._peak:
                self._drop_free()
                self._peak = max(self._peak, self.held_bytes + nbytes)
            storage = _new_storage(nbytes)
            self._kept[nbytes].append(_Kept(storage, storage.data_ptr()))
            self.held_bytes += nbytes
            return storage

    def _drop_free(self) -> None:
        for nbytes, alike in list(self._kept.items()):
            alike[:] = (kept for kept in alike if not kept.is_free())
            if not alike:
                del self._kept[nbytes]
        self.held_bytes = sum(nbytes * len(alike) for nbytes, alike in self._kept.items())


def _new_storage(nbytes: int) -> torch.UntypedStorage:
    storage = empty_strided_cpu((nbytes,), (1,), torch.uint8).untyped_storage()
    skipped = -storage.data_ptr() % _HUGE_PAGE
    if (pages := (nbytes - skipped) // _HUGE_PAGE) > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        start, length = ctypes.c_void_p(storage.data_ptr() + skipped), pages * _HUGE_PAGE
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)  # a hint
    return storage


Pool = BlockPool | ResultPool
POOL, RESULTS = BlockPool(), ResultPool()


@lru_cache(maxsize=1 << 10)
def cpu_allocator(
    shape: tuple[int, ...], dtype: torch.dtype, pool: Pool, strides: tuple[int, ...] = ()
) -> Callable[[], torch.Tensor]:
    """`strides`, which must leave no gap, are row-major by default."""
    strides = strides or tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))
    if (nbytes := math.prod(shape) * dtype.itemsize) < SMALLEST_BLOCK:
        return partial(empty_strided_cpu, shape, strides, dtype)
    # Not a view, so that autograd lets the user update it in place.
    return lambda: empty_strided_cpu((0,), (1,), dtype).set_(pool.take(nbytes), 0, shape, strides)
