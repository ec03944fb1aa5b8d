"""The ops that go to torch's libraries: matrix products, attention, scans and sorting."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from shardfuse.errors import InputError
from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate, evaluate_all
from shardfuse.ir.shapes import Attrs
from shardfuse.runtime.attention import ATTENTION_CALLS

# Takes the operands, the attrs at known sizes, and how many of the leading results are wanted.
LibraryCall = Callable[[Sequence[torch.Tensor], Attrs, int], Sequence[torch.Tensor]]


def _linear(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    rows, weight, *bias = inputs
    if weight.ndim == 2:
        return [F.linear(rows, weight, *bias)]
    result = rows.new_empty(weight.shape[0], *rows.shape[:-1], weight.shape[1])
    for part, *parameters in zip(result, weight, *bias, strict=True):
        part.copy_(F.linear(rows, *parameters))
    return [result]


def _matmul(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    left, right = inputs
    return [F.linear(left, right.t()) if right.ndim == 2 else torch.matmul(left, right)]


def group_ends(offsets: torch.Tensor, rows: int) -> list[int]:
    """After a 0, for where the first group starts."""
    ends = [0, *offsets.tolist()]
    if ends != sorted(ends) or ends[-1] > rows:
        raise InputError(
            f"grouped_mm got the offsets {ends[1:]}; pass where each group ends, rising from 0 to "
            f"at most {rows}"
        )
    return ends


def _grouped_mm(
    inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int
) -> Sequence[torch.Tensor]:
    """Whatever lies past the last group is zero."""
    left, right, offsets = inputs
    if attrs.offsets:  # a rank's own groups, and their rows. Counting the loads checked them.
        first, last = evaluate_all(attrs.offsets, {})
        ends = [0, *offsets.tolist()][first : last + 1]
        ends = [end - ends[0] for end in ends]
    else:
        ends = group_ends(offsets, left.shape[0] if right.ndim == 3 else right.shape[left.ndim - 2])
    stack = [len(ends) - 1] * (left.ndim == right.ndim)
    result = left.new_zeros(*stack, left.shape[-2], right.shape[-1])
    for group, span in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
        if right.ndim == 3:
            torch.mm(left[span], right[group], out=result[span])
        elif left.ndim == 3:
            result[:, span] = left[group] @ right[:, span]
        else:
            torch.mm(left[:, span], right[span], out=result[group])
    return [result]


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
    ops.LINEAR: _linear,
    ops.MATMUL: _matmul,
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


def draw_seed() -> int:
    """From torch's CPU generator, which `torch.manual_seed` sets and no GPU is waited for."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))
