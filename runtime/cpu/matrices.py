"""Matrix products by routines of our own, where torch's are slow or have no float32 result.

torch's large products, too, are given memory from the pool.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from shardfuse.ir import ops
from shardfuse.ir.ops.attrs import GroupedProductAttrs, ProductAttrs
from shardfuse.runtime.cpu import routines
from shardfuse.runtime.cpu.memory import SMALLEST_BLOCK, Pool, pooled_empty
from shardfuse.runtime.kernels.kernel import Routine, Strided
from shardfuse.runtime.library.grouped_products import grouped_mm, own_ends
from shardfuse.runtime.library.products import in_blocks, is_faster_widened

# Rows for which MKL, at its best, spends longer packing the weight than multiplying.
_FEW_ROWS = range(3, 33)
# Up to here a product only streams its weight, and a call of torch's adds most to a small one.
_STREAMING_ROWS = 2
# Up to here, converting a weight of halves for torch takes longer than its product saves.
_MOST_DOT_ROWS = 16
_HALVES = (torch.bfloat16, torch.float16)


def product_routine(
    op: ops.Op,
    attrs: ProductAttrs,
    operands: Sequence[Strided],
    result: Strided,
    load: routines.Load,
    pool: Pool,
) -> Routine | None:
    """A routine is loaded even where it is not used, so that no later size has to compile."""
    rows, (shape, strides, dtype) = operands[:2]
    if len(shape) != 2:
        return None
    weight = operands[1] if op is ops.LINEAR else Strided(shape[::-1], strides[::-1], dtype)
    count, (width, depth) = math.prod(rows.shape[:-1]), weight.shape
    step, work = _one_stride(rows.shape[:-1], rows.strides[:-1]), count * width * depth
    own_strides = (depth, 1) if step is None else (step, rows.strides[-1])
    sizes, chosen = [count, width, depth, *own_strides], None
    cpu, is_large = routines.processor(), work >= routines.MIN_WORK and width >= 16
    streams = work and count <= _STREAMING_ROWS and weight.strides[1] == 1
    if dtype is torch.float32 and cpu.has_wide_vectors:
        address = load("linear")
        if (cpu.is_mkl_slow and (is_large or streams)) or (is_large and count in _FEW_ROWS):
            chosen = address, weight.strides
    if dtype is torch.bfloat16 and cpu.is_mkl_slow and cpu.multiplies_pairs:
        address = load("bfloat_linear")
        chosen = (address, (*weight.strides, attrs.widens)) if is_large else None
    if dtype in _HALVES:
        address = load("half_dots")
        is_few = attrs.widens and count <= _MOST_DOT_ROWS and weight.strides[1] == 1
        if streams or is_few:
            chosen = address, (weight.strides[0], dtype is torch.bfloat16, attrs.widens)
    has_plain_bias = all(x.shape == (width,) and x.dtype is dtype for x in operands[2:])
    if chosen is None or not has_plain_bias:
        return None if attrs.widens else _into_pool(rows, result, op is ops.LINEAR, pool)
    run = routines.bound(chosen[0], [*sizes, *chosen[1]], work, 4)
    empty = routines.allocator(result, pool)

    def linear(
        left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        left = left.contiguous() if step is None else left
        bias, product = None if bias is None else bias.contiguous(), empty()
        added = None if bias is None else bias.data_ptr()
        run(left.data_ptr(), right.data_ptr(), added, product.data_ptr())
        return [product]

    return linear


def grouped_routine(
    attrs: GroupedProductAttrs, rows: Strided, result: Strided, load: routines.Load
) -> Routine | None:
    cpu = routines.processor()
    if attrs.widens or len(rows.shape) != 2 or result.strides[-1] != 1:
        return None
    is_ours = rows.dtype is torch.float32 and cpu.has_wide_vectors and cpu.is_mkl_slow
    address = load("linear") if is_ours else None

    def mm(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        (count, depth), width = left.shape, right.shape[1]
        if (work := count * depth * width) < routines.MIN_WORK or width < 16 or address is None:
            torch.mm(left, right, out=out)
        else:
            sizes = [count, width, depth, *left.stride(), *right.stride()[::-1]]
            run = routines.bound(address, sizes, work, 4)
            run(left.data_ptr(), right.data_ptr(), None, out.data_ptr())

    return lambda left, right, ends: [
        grouped_mm(left, right, own_ends(ends, attrs), widens=False, mm=mm, empty=pooled_empty)
    ]


def _into_pool(rows: Strided, result: Strided, is_transposed: bool, pool: Pool) -> Routine | None:
    """torch's product. Left to the C library, large results that come and go fragment its heap."""
    if math.prod(result.shape) * result.dtype.itemsize < SMALLEST_BLOCK:
        return None
    count, empty = math.prod(rows.shape[:-1]), routines.allocator(result, pool)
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


def _one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """That of these axes seen as one, if they can be."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    pairs = itertools.pairwise(axes)
    if any(outer != size * inner for (_, outer), (size, inner) in pairs):
        return None
    return axes[-1][1] if axes else 0
