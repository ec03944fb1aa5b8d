"""Grouped matrix products: one kernel where torch has one, and else one product for each group."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from shardfuse.errors import InputError
from shardfuse.ir.extent import evaluate_all
from shardfuse.ir.ops.attrs import GroupedProductAttrs
from shardfuse.runtime.library.products import matmul
from shardfuse.runtime.torch_private import assert_async

# torch's kernel moves this many bytes at a time, and sets up each group in a thread of one block.
_ALIGNMENT = 16
_MOST_GROUPS = 1023


def has_grouped_kernel(dtype: torch.dtype, device: torch.device, widens: bool) -> bool:
    """Elsewhere F.grouped_mm is a loop on the host too, and takes fewer operands than ours."""
    if dtype is not torch.bfloat16 or widens or device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def group_ends(offsets: torch.Tensor, rows: int) -> list[int]:
    """After a 0, for where the first group starts."""
    ends = [0, *offsets.tolist()]
    if ends != sorted(ends) or ends[-1] > rows:
        raise InputError(
            f"grouped_mm got the offsets {ends[1:]}; pass where each group ends, rising from 0 to "
            f"at most {rows}"
        )
    return ends


def own_ends(ends: torch.Tensor, attrs: GroupedProductAttrs) -> torch.Tensor:
    """A rank may have only some of the groups, and their rows."""
    if not attrs.own_groups:
        return ends
    first, last = evaluate_all(attrs.own_groups, {})
    return ends[first:last] - ends[first - 1] if 0 < first < last else ends[first:last]


def grouped_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    ends: torch.Tensor,
    *,
    widens: bool,
    mm: Callable[..., object] = torch.mm,
    empty: Callable[..., torch.Tensor] = torch.Tensor.new_empty,
) -> torch.Tensor:
    """Whatever lies past the last group is zero."""
    if left.ndim == 3:  # the kernel takes groups of columns only in multiples of its alignment
        return grouped_mm(right.mT, left.mT, ends, widens=widens, mm=mm, empty=empty).mT
    rows = len(left if right.ndim == 3 else right)
    shape = (*[len(ends)] * (right.ndim == 2), len(left), right.shape[-1])
    if has_grouped_kernel(left.dtype, left.device, widens):
        bounds = _checked_on_device(ends, rows)
        is_empty = 0 in (*left.shape, *right.shape, len(ends))
        return left.new_zeros(shape) if is_empty else _in_one_kernel(left, right, bounds)
    result = left.new_empty(shape, dtype=torch.float32) if widens else empty(left, shape)
    spans = itertools.starmap(slice, itertools.pairwise(edges := group_ends(ends, rows)))
    if right.ndim == 3:
        result[edges[-1] :].zero_()
    for group, span in enumerate(spans):
        if right.ndim == 3:
            first, second, part = left[span], right[group], result[span]
        else:
            first, second, part = left[:, span], right[span], result[group]
        if widens:
            part.copy_(matmul(first, second, widens=True))
        else:
            mm(first, second, out=part)
    return result


def _checked_on_device(ends: torch.Tensor, rows: int) -> torch.Tensor:
    """As int32, after a 0."""
    bounds = F.pad(ends.long(), (1, 0))
    most = min(rows, torch.iinfo(torch.int32).max)
    assert_async(
        (bounds[:-1] <= bounds[1:]).all() & (bounds[-1] <= most),
        "grouped_mm got bad offsets; pass where each group ends, rising from 0 to at most the "
        "number of rows",
    )
    return bounds.int()


def _in_one_kernel(left: torch.Tensor, right: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """A group may start at any row only if the grouped axis is the outer one in memory."""
    if right.ndim == 2:
        stack = _launched(_aligned(left.mT).mT, _aligned(right), bounds[1:])
        return stack.masked_fill_((bounds[:-1] == bounds[1:])[:, None, None], 0)
    right = _aligned(right.mT).mT if right.stride(1) == 1 else _aligned(right)
    product = _launched(_aligned(left), right, bounds[1:])
    return product.masked_fill_(_rows_from(bounds[-1], product), 0)


def _launched(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """What no group covers is left unwritten."""
    if len(ends) <= _MOST_GROUPS:
        return F.grouped_mm(left, right, offs=ends)
    # A call starts at row 0, so the later half has one more group for the rows before its own.
    half = len(ends) // 2
    earlier, later = (
        _launched(left, right[groups] if right.ndim == 3 else right, ends[groups])
        for groups in (slice(half), slice(half - 1, None))
    )
    if right.ndim == 2:
        return torch.cat([earlier, later[1:]])
    return torch.where(_rows_from(ends[half - 1], later), later, earlier)


def _rows_from(start: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(matrix), device=matrix.device)[:, None] >= start


def _aligned(matrices: torch.Tensor) -> torch.Tensor:
    """With rows that lie along memory, each at an aligned address. It copies only if it must."""
    *outer, width = matrices.shape
    *strides, step = matrices.stride()
    multiple = _ALIGNMENT // matrices.itemsize
    is_aligned = not matrices.data_ptr() % _ALIGNMENT and not any(n % multiple for n in strides)
    if is_aligned and step == 1 and strides[-1] >= width:
        return matrices
    return matrices.new_empty(*outer, width + -width % multiple)[..., :width].copy_(matrices)
