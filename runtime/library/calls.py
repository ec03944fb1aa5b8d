"""The ops that go to torch's libraries: matrix products, attention, scans and sorting."""

from collections.abc import Callable, Sequence

import torch

from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate, evaluate_all
from shardfuse.ir.ops.shapes import Attrs
from shardfuse.runtime.library.attention import ATTENTION_CALLS
from shardfuse.runtime.library.grouped_products import grouped_mm, has_grouped_kernel
from shardfuse.runtime.library.products import linear, matmul

# Takes the operands, the attrs at known sizes, and how many of the leading results are wanted.
LibraryCall = Callable[[Sequence[torch.Tensor], Attrs, int], Sequence[torch.Tensor]]


def reads_on_host(
    op: ops.Op, dtype: torch.dtype, device: torch.device, widens: bool = False
) -> bool:
    """Whether the call makes the host wait for the device, which a CUDA graph cannot capture.

    `dtype` is its first operand's. `widens` is its attribute in the plan, where that is set.
    """
    if op is ops.GROUPED_MM:
        return not has_grouped_kernel(dtype, device, widens)
    return op is ops.COUNT_ROWS or op in ops.ROUTED.values()


def _product(function: Callable[..., torch.Tensor]) -> LibraryCall:
    return lambda inputs, attrs, wanted: [function(*inputs, widens=attrs.widens)]


def _grouped_mm(
    inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int
) -> Sequence[torch.Tensor]:
    left, right, ends = inputs
    if attrs.offsets:  # a rank has only its own groups, and their rows
        first, last = evaluate_all(attrs.offsets, {})
        ends = ends[first:last] - ends[first - 1] if 0 < first < last else ends[first:last]
    return [grouped_mm(left, right, ends, widens=attrs.widens)]


def _scan(function: Callable[[torch.Tensor, int], torch.Tensor]) -> LibraryCall:
    return lambda inputs, attrs, wanted: [function(inputs[0], attrs.axes[0])]


def _topk(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    (tensor,), (axis,), count = inputs, attrs.axes, evaluate(attrs.count, {})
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


def _pack(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    """`offsets` has each shard's room, and `count` is the rank of the result."""
    pieces = []
    for shard, room in zip(inputs, evaluate_all(attrs.offsets, {}), strict=True):
        flat = shard.reshape(-1)
        pieces += [flat] if len(flat) == room else [flat, flat.new_zeros(room - len(flat))]
    return [torch.cat(pieces)[(None,) * (evaluate(attrs.count, {}) - 1)]]


def _foreign(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    assert attrs.call is not None
    return attrs.call(inputs, evaluate_all(attrs.offsets, {}))[:wanted]


LIBRARY: dict[ops.Op, LibraryCall] = {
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
    ops.JOIN_CHUNKS: _foreign,
    ops.PACK_SHARDS: _pack,
}
