"""The ops that go to torch's libraries: matrix products, attention, scans and sorting."""

from collections.abc import Callable
from typing import Any

import torch

from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate, evaluate_all
from shardfuse.ir.ops.attrs import ForeignAttrs, GroupedProductAttrs, PackAttrs, TopKAttrs
from shardfuse.runtime.library.attention import ATTENTION_CALLS, Tensors
from shardfuse.runtime.library.grouped_products import grouped_mm, has_grouped_kernel, own_ends
from shardfuse.runtime.library.products import linear, matmul

# Takes the operands, the attrs at known sizes, and how many of the leading results are wanted.
LibraryFunction = Callable[[Tensors, Any, int], Tensors]


def reads_on_host(
    op: ops.Op, dtype: torch.dtype, device: torch.device, widens: bool = False
) -> bool:
    """Whether the call makes the host wait for the device, which a CUDA graph cannot capture.

    `dtype` is its first operand's. `widens` is its attribute in the plan, where that is set.
    """
    if op is ops.GROUPED_MM:
        return not has_grouped_kernel(dtype, device, widens)
    return op is ops.COUNT_ROWS or op.is_routed


def _product(function: Callable[..., torch.Tensor]) -> LibraryFunction:
    return lambda inputs, attrs, wanted: [function(*inputs, widens=attrs.widens)]


def _grouped_mm(inputs: Tensors, attrs: GroupedProductAttrs, wanted: int) -> Tensors:
    left, right, ends = inputs
    return [grouped_mm(left, right, own_ends(ends, attrs), widens=attrs.widens)]


def _scan(function: Callable[[torch.Tensor, int], torch.Tensor]) -> LibraryFunction:
    return lambda inputs, attrs, wanted: [function(inputs[0], attrs.axis)]


def _topk(inputs: Tensors, attrs: TopKAttrs, wanted: int) -> Tensors:
    (tensor,), axis, count = inputs, attrs.axis, evaluate(attrs.count, {})
    rows, descending = tensor.movedim(axis, -1), attrs.descending
    length = rows.shape[-1]
    if not 0 < 4 * count <= length:
        found = [x[..., :count] for x in rows.sort(stable=True, descending=descending)]
    elif wanted == 1:
        found = [rows.topk(count, largest=descending).values]
    else:
        # torch.topk breaks ties as it likes, so those with its last value are chosen again.
        values, indices = rows.topk(count, largest=descending)
        last, positions = values[..., -1:], torch.arange(length, device=rows.device)
        is_tied = (rows == last) | (rows.isnan() & last.isnan())
        earliest = torch.where(is_tied, positions, length).topk(count, largest=False).values
        was_tied = is_tied.gather(-1, indices)
        earliest = earliest.gather(-1, (was_tied.cumsum(-1) - 1).clamp(min=0))
        chosen = torch.where(was_tied, earliest, indices).sort().values
        values, order = rows.gather(-1, chosen).sort(stable=True, descending=descending)
        found = [values, chosen.gather(-1, order)]
    return [x.movedim(-1, axis) for x in found[:wanted]]


def _pack(inputs: Tensors, attrs: PackAttrs, wanted: int) -> Tensors:
    pieces = []
    for shard, room in zip(inputs, evaluate_all(attrs.rooms, {}), strict=True):
        flat = shard.reshape(-1)
        pieces += [flat] if len(flat) == room else [flat, flat.new_zeros(room - len(flat))]
    return [torch.cat(pieces)[(None,) * (attrs.ndim - 1)]]


def _foreign(inputs: Tensors, attrs: ForeignAttrs, wanted: int) -> Tensors:
    sizes = evaluate_all(attrs.sizes, {})
    if not attrs.widens:
        return attrs.call(inputs, sizes)[:wanted]
    wide = [x.float() if x.dtype in (torch.bfloat16, torch.float16) else x for x in inputs]
    return [attrs.call(wide, sizes)[0].float()]


LIBRARY: dict[ops.Op, LibraryFunction] = {
    ops.LINEAR: _product(linear),
    ops.MATMUL: _product(matmul),
    **ATTENTION_CALLS,
    ops.GROUPED_MM: _grouped_mm,
    ops.SCANS[ops.SUM]: _scan(lambda x, axis: x.cumsum(axis, dtype=x.dtype)),
    ops.SCANS[ops.PROD]: _scan(lambda x, axis: x.cumprod(axis, dtype=x.dtype)),
    ops.SCANS[ops.MAX]: _scan(lambda x, axis: x.cummax(axis).values),
    ops.SCANS[ops.MIN]: _scan(lambda x, axis: x.cummin(axis).values),
    ops.TOPK: _topk,
    ops.TORCH: _foreign,
    ops.COPY_CHUNKS: _foreign,
    ops.PACK_SHARDS: _pack,
}
