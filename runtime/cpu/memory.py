"""Memory for buffers on the CPU.

Faulting in a fresh buffer costs several passes over it, and the C library hands large ones back to
the system at once. So a large buffer is a piece of an arena, which is used again once torch has
dropped the last view of it. A buffer that the caller gets must be resizable, as any tensor is, so
that is one of torch's own storages, which we keep. The two pools share one budget.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import math
import mmap
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy
import torch

from shardfuse.runtime.torch_private import empty_strided_cpu, storage_use_count

SMALLEST_BLOCK = 1 << 18
# Idle memory that may stay beyond the peak, so that small calls never give any back.
SLACK = 16 << 20
_HUGE_PAGE = 2 << 20
_SEGMENT = 1 << 30  # of addresses, which cost nothing until they are touched


class Budget:
    """The pools hold little more than they have ever had to: each gives up what the other needs."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.arena, self.results = Arena(self), ResultPool(self)
        self._peak = 0

    @property
    def held_bytes(self) -> int:
        return self.arena.held_bytes + self.results.held_bytes

    def make_room(self, nbytes: int) -> None:
        """Before a pool grows."""
        for pool in (self.arena, self.results):
            if (excess := self.held_bytes + nbytes - self._peak - SLACK) <= 0:
                return
            pool.release(excess)
        if self.held_bytes + nbytes > self._peak + SLACK:  # all of it is needed
            self._peak = self.held_bytes + nbytes


class _Segment:
    """One mapping. The lowest gap that fits is taken, so that the top stays idle."""

    def __init__(self, size: int) -> None:
        try:
            self._memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"no memory for a result of {size} bytes: {error}") from error
        whole = numpy.frombuffer(self._memory, numpy.uint8)
        self._skipped, self._size = -whole.ctypes.data % _HUGE_PAGE, size
        self.bytes = whole[self._skipped : self._skipped + size]
        with contextlib.suppress(OSError):  # only a hint
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._gaps = [(0, size)]  # from and to, in order
        self.touched = 0  # no page from here on is resident

    def take(self, size: int) -> int | None:
        for place, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[place : place + 1] = [(start + size, stop)] * (stop - start > size)
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        gaps = self._gaps
        first = last = bisect.bisect(gaps, (start, stop))
        if first and gaps[first - 1][1] == start:
            start = gaps[first := first - 1][0]
        if last < len(gaps) and gaps[last][0] == stop:
            stop, last = gaps[last][1], last + 1
        gaps[first:last] = [(start, stop)]

    def trim(self, nbytes: int) -> int:
        """Frees up to so many idle bytes from the top, and returns how many."""
        start, stop = self._gaps[-1] if self._gaps else (0, 0)
        top = _rounded_up(start if stop == self._size else self._size, _HUGE_PAGE)
        kept = max(top, self.touched - _rounded_up(nbytes, _HUGE_PAGE))
        if (freed := self.touched - kept) <= 0:
            return 0
        self._memory.madvise(mmap.MADV_DONTNEED, self._skipped + kept, freed)
        self.touched = kept
        return freed


class Arena:
    """Buffers of any sizes take turns in the same pages."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._segments = budget, list[_Segment]()
        # A piece may come back at any moment, even inside `take`, so that takes no lock.
        self._returned: deque[tuple[_Segment, int, int]] = deque()
        self.held_bytes = 0

    def take(self, nbytes: int) -> torch.UntypedStorage:
        size = _rounded_up(nbytes, mmap.PAGESIZE)
        with self._budget.lock:
            segment, start = self._piece(size)
            if (growth := _rounded_up(start + size, _HUGE_PAGE) - segment.touched) > 0:
                self._budget.make_room(growth)
                segment.touched += growth
                self.held_bytes += growth
        lease, piece = segment.bytes[start : start + nbytes], (segment, start, start + size)
        weakref.finalize(lease, self._returned.append, piece).atexit = False
        return torch.from_numpy(lease).untyped_storage()

    def release(self, nbytes: int) -> None:
        self._collect()
        for segment in reversed(self._segments):
            freed = segment.trim(nbytes) if nbytes > 0 else 0
            nbytes, self.held_bytes = nbytes - freed, self.held_bytes - freed

    def _collect(self) -> None:
        while self._returned:
            segment, start, stop = self._returned.popleft()
            segment.give_back(start, stop)

    def _piece(self, size: int) -> tuple[_Segment, int]:
        self._collect()
        for segment in self._segments:
            if (start := segment.take(size)) is not None:
                return segment, start
        self._segments.append(_Segment(max(_rounded_up(size, _HUGE_PAGE), _SEGMENT)))
        return self._piece(size)


def _rounded_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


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
    """A storage is used again for a result of its very size."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # By size. In both orders, the latest that was taken is last.
        self._kept = defaultdict[int, list[_Kept]](list)
        self.held_bytes = 0

    def take(self, nbytes: int) -> torch.UntypedStorage:
        with self._budget.lock:
            alike = self._kept[nbytes] = self._kept.pop(nbytes, [])
            for place in reversed(range(len(alike))):
                if alike[place].is_free():
                    if (kept := alike.pop(place)).is_as_made(nbytes):
                        alike.append(kept)
                        return kept.storage
                    self.held_bytes -= nbytes
                    del kept
            self._budget.make_room(nbytes)
            storage = empty_strided_cpu((nbytes,), (1,), torch.uint8).untyped_storage()
            _advise(storage, _HUGE_PAGE, mmap.MADV_HUGEPAGE)
            self._kept[nbytes].append(_Kept(storage, storage.data_ptr()))
            self.held_bytes += nbytes
            return storage

    def release(self, nbytes: int) -> None:
        enough = self.held_bytes - nbytes
        for size, alike in list(self._kept.items()):
            for place in reversed(range(len(alike))):
                if self.held_bytes > enough and alike[place].is_free():
                    if (kept := alike.pop(place)).is_as_made(size):
                        _advise(kept.storage, mmap.PAGESIZE, mmap.MADV_DONTNEED)  # free may not
                    self.held_bytes -= size
            if not alike:
                del self._kept[size]


def _advise(storage: torch.UntypedStorage, page: int, advice: int) -> None:
    """On the whole pages that it covers."""
    start = _rounded_up(storage.data_ptr(), page)
    if (length := (storage.data_ptr() + len(storage) - start) // page * page) > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


_LIBC, _BUDGET = ctypes.CDLL(None), Budget()
Pool = Arena | ResultPool
POOL, RESULTS = _BUDGET.arena, _BUDGET.results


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


def pooled_empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`like.new_empty(shape)`. What the C library allocates cannot use the pool's idle memory."""
    return cpu_allocator(tuple(shape), like.dtype, POOL)() if like.is_cpu else like.new_empty(shape)
