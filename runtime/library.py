"""The ops that go to torch's libraries: matrix products and attention."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from shardfuse.ir import ops
from shardfuse.ir.shapes import Attrs

# Takes the operands, the attrs, and how many of the leading results are wanted.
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
    return [torch.matmul(inputs[0], inputs[1])]


def _attention(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    query, key, value, *masks = inputs
    mask, causal = masks[0] if masks else None, attrs.causal
    scale = max(query.shape[-1], 1) ** -0.5 if attrs.scale is None else attrs.scale
    if causal and (mask is not None or wanted > 1):  # torch takes a mask or the flag, not both
        past = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        hidden = False if mask is None or mask.dtype is torch.bool else -math.inf
        mask, causal = past if mask is None else torch.where(past, mask, hidden), False
    if query.shape[:-1].numel() and value.numel():
        output = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale
        )
    else:
        output = query.new_zeros(*query.shape[:-1], value.shape[-1])
    if wanted == 1:
        return [output]
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    return [output, (scores if mask is None else scores + _additive(mask)).logsumexp(-1).float()]


def _additive(mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask


LIBRARY: dict[ops.Op, LibraryCall] = {
    ops.LINEAR: _linear,
    ops.MATMUL: _matmul,
    ops.ATTENTION: _attention,
}
