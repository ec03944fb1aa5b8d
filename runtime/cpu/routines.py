"""What our own C++ routines for products and attention have in common.

torch's products go to MKL, which leaves AVX-512 unused on processors that are not Intel's. The
choice of a routine depends on the processor and the operands, never on a timing, so that ranks
which repeat one product get the same bits.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardfuse.codegen.printing.printer import Source, header_text
from shardfuse.runtime.cpu.memory import Pool, cpu_allocator
from shardfuse.runtime.kernels.kernel import Strided

# Multiply-adds. Less than this does not repay packing its operands.
MIN_WORK = 1 << 19

# From the name of a header in codegen/include, the address of its routine.
Load = Callable[[str], int]


class Processor(NamedTuple):
    has_wide_vectors: bool
    is_mkl_slow: bool
    multiplies_pairs: bool  # of bfloat16s, in one instruction


@cache
def processor() -> Processor:
    facts = Path("/proc/cpuinfo")
    text = facts.read_text() if facts.exists() else ""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return Processor(is_wide, is_wide and "AuthenticAMD" in text, "avx512_bf16" in text)


@cache
def source(name: str) -> Source:
    return Source(header_text(f"{name}.h"), f"shardfuse_{name}", ())


def allocator(result: Strided, pool: Pool) -> Callable[[], torch.Tensor]:
    return cpu_allocator(result.shape, result.dtype, pool, result.strides)


def bound(
    address: int, sizes: Sequence[int], work: int, pointers: int, *scalars: Any
) -> Callable[..., None]:
    """The result takes the pointers, and then scalars of these C types."""
    kinds = (ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * pointers, *scalars)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(address)
    packed, most = (ctypes.c_int64 * len(sizes))(*sizes), max(work // (MIN_WORK // 4), 1)

    def run(*arguments: object) -> None:
        if function(packed, min(most, torch.get_num_threads()), *arguments):
            raise MemoryError("no memory for the scratch space of a matrix product")

    return run
