"""Memory for CPU kernels' results."""

import ctypes
import math
import mmap
from collections.abc import Callable
from functools import partial

import torch

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def cpu_allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Large buffers ask for huge pages: faulting in small ones costs several passes over them."""
    empty = partial(torch.empty, shape, dtype=dtype, device=torch.device("cpu"))
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return empty

    def empty_on_huge_pages() -> torch.Tensor:
        tensor = empty()
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        whole_pages = (nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(tensor.data_ptr() + skipped, whole_pages, mmap.MADV_HUGEPAGE)  # only a hint
        return tensor

    return empty_on_huge_pages
