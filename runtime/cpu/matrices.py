"""Large float32 products and attention, by routines of our own, where torch's are slow.

torch's go to MKL, which leaves AVX-512 unused on processors that are not Intel's, and on Intel's is
slow only for a few rows. The choice depends on the processor and the operands, never on a timing,
so that ranks which repeat one product get the same bits. torch's large products, too, are given
memory from the pool. torch has no float32 result for halves, so a few rows of those are ours too.
"""

import ctypes
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from shardfuse.codegen.printing.printer import Source, header_text
from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate
from shardfuse.ir.ops.attrs import AttentionAttrs, Attrs, ProductAttrs
from shardfuse.runtime.cpu.memory import SMALLEST_BLOCK, Pool, cpu_allocator
from shardfuse.runtime.kernels.kernel import Routine, Strided
from shardfuse.runtime.library.attention import scale_of
from shardfuse.runtime.library.products import in_blocks, is_faster_widened

# Multiply-adds. Less than this is torch's, which is as quick there.
_MIN_WORK = 1 << 19
# The routine works on 64 queries at a time, however few there are.
_FEWEST_QUERIES = 32
# Rows for which MKL, at its best, spends longer packing the weight than multiplying.
_FEW_ROWS = range(3, 33)
# Up to here, converting a weight of halves for torch takes longer than its product saves.
_MOST_DOT_ROWS = 16

Load = Callable[[Source], int]


def has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def is_mkl_slow() -> bool:
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def matrix_routine(
    op: ops.Op,
    attrs: Attrs,
    operands: Sequence[Strided],
    results: Sequence[Strided],
    load: Load,
    pool: Pool,
) -> Routine | None:
    is_ours = bool(operands) and operands[0].dtype is torch.float32 and has_wide_vectors()
    # A routine is loaded even where it is not used, so that no later size has to compile.
    if op in (ops.ATTENTION, ops.ATTENTION_BLOCK) and is_ours and is_mkl_slow():
        assert isinstance(attrs, AttentionAttrs)
        return _attention(attrs, operands, results, load(_source("attention")), pool)
    if type(attrs) is not ProductAttrs or len(operands[1].shape) != 2:
        return None
    rows, (shape, strides, dtype) = operands[:2]
    weight = operands[1] if op is ops.LINEAR else Strided(shape[::-1], strides[::-1], dtype)
    if attrs.widens:
        dots = load(_source("half_dots"))
        return None if operands[2:] else _half_dots(rows, weight, results[0], dots, pool)
    own = _linear(rows, weight, results[0], load(_source("linear")), pool) if is_ours else None
    return own or _into_pool(rows, results[0], op is ops.LINEAR, pool)


def _into_pool(rows: Strided, result: Strided, is_transposed: bool, pool: Pool) -> Routine | None:
    """torch's product. Left to the C library, large results that come and go fragment its heap."""
    if math.prod(result.shape) * result.dtype.itemsize < SMALLEST_BLOCK:
        return None
    count, empty = math.prod(rows.shape[:-1]), _allocator(result, pool)
    is_widened = is_faster_widened(result.dtype, count)

    def linear(left: torch.Tensor, right: torch.Tensor, *bias: torch.Tensor) -> list[torch.Tensor]:
        product, left = empty(), left.reshape(count, left.shape[-1])
        right, flat = right.t() if is_transposed else right, product.view(count, -1)
        if is_widened:
            in_blocks(left, right, flat, *bias)
        else:
            multiply: Callable[..., object] = torch.addmm if bias else torch.mm
            multiply(*bias, left, right, out=flat)
        return [product]

    return linear


def _source(name: str) -> Source:
    return Source(header_text(f"{name}.h"), f"shardfuse_{name}", ())


def _linear(
    rows: Strided, weight: Strided, result: Strided, address: int, pool: Pool
) -> Routine | None:
    count, (width, depth) = math.prod(rows.shape[:-1]), weight.shape
    if count * width * depth < _MIN_WORK or width < 16:
        return None
    if count not in _FEW_ROWS and not is_mkl_slow():
        return None
    step = _one_stride(rows.shape[:-1], rows.strides[:-1])
    strides = (depth, 1) if step is None else (step, rows.strides[-1])
    sizes = (count, width, depth, *strides, *weight.strides)
    run, empty = _bound(address, sizes, count * width * depth, 4), _allocator(result, pool)

    def linear(
        left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        left = left.contiguous() if step is None else left
        bias, product = None if bias is None else bias.contiguous(), empty()
        added = None if bias is None else bias.data_ptr()
        run(left.data_ptr(), right.data_ptr(), added, product.data_ptr())
        return [product]

    return linear


def _half_dots(
    rows: Strided, weight: Strided, result: Strided, address: int, pool: Pool
) -> Routine | None:
    count, (width, depth) = math.prod(rows.shape[:-1]), weight.shape
    if count > _MOST_DOT_ROWS or weight.strides[1] != 1:
        return None
    sizes = (count, width, depth, weight.strides[0], weight.dtype is torch.bfloat16)
    run, empty = _bound(address, sizes, count * width * depth, 3), _allocator(result, pool)

    def linear(left: torch.Tensor, right: torch.Tensor) -> list[torch.Tensor]:
        left, product = left.float().contiguous(), empty()
        run(left.data_ptr(), right.data_ptr(), product.data_ptr())
        return [product]

    return linear


def _attention(
    attrs: AttentionAttrs,
    operands: Sequence[Strided],
    results: Sequence[Strided],
    address: int,
    pool: Pool,
) -> Routine | None:
    query, key, value, *masks = operands
    *heads, queries, depth = query.shape
    if masks or queries < _FEWEST_QUERIES or results[0].strides[-1] != 1:
        return None
    keys, value_depth = value.shape[-2:]
    if (work := math.prod(query.shape) * keys) < _MIN_WORK or not value_depth:
        return None
    # The routine takes two axes of heads, and is called for each index of those before them.
    *outer, batch, count = 1, 1, *heads
    sizes = [batch, count, queries, keys, depth, value_depth]
    sizes.append(evaluate(attrs.diagonal, {}) if attrs.causal else keys)
    steps = []
    for shape, strides, _ in (query, key, value, results[0]):
        own = [0, 0, *(0 if n == 1 else s for n, s in zip(shape[:-2], strides, strict=False))]
        sizes += [*own[-2:], *strides[-2:]]
        steps.append(own[:-2])
    starts = [
        [*(sum(map(operator.mul, index, own)) for own in steps), place * batch * count * queries]
        for place, index in enumerate(itertools.product(*map(range, outer)))
    ]
    run, scale = _bound(address, sizes, work, 5, ctypes.c_double), scale_of(attrs, depth)
    new_output, new_sums = (
        _allocator(results[0], pool),
        cpu_allocator(query.shape[:-1], torch.float32, pool),
    )

    def attention(*given: torch.Tensor) -> list[torch.Tensor]:
        made = [new_output(), new_sums()]
        for own in starts:
            pairs = zip((*given, *made), own, strict=True)
            run(*(tensor.data_ptr() + start * tensor.itemsize for tensor, start in pairs), scale)
        return made[: len(results)]

    return attention


def _one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """That of these axes seen as one, if they can be."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    pairs = itertools.pairwise(axes)
    if any(outer != size * inner for (_, outer), (size, inner) in pairs):
        return None
    return axes[-1][1] if axes else 0


def _allocator(result: Strided, pool: Pool) -> Callable[[], torch.Tensor]:
    return cpu_allocator(result.shape, result.dtype, pool, result.strides)


def _bound(
    address: int, sizes: Sequence[int], work: int, pointers: int, *scalars: Any
) -> Callable[..., None]:
    kinds = (ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * pointers, *scalars)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(address)
    packed, most = (ctypes.c_int64 * len(sizes))(*sizes), max(work // (_MIN_WORK // 4), 1)

    def run(*arguments: object) -> None:
        if function(packed, min(most, torch.get_num_threads()), *arguments):
            raise MemoryError("no memory for the scratch space of a matrix product")

    return run
