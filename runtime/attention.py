"""Attention on one device, through torch."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from shardfuse.ir.extent import evaluate
from shardfuse.ir.shapes import Attrs


def scale_of(attrs: Attrs, depth: int) -> float:
    return max(depth, 1) ** -0.5 if attrs.scale is None else attrs.scale


def diagonal_of(attrs: Attrs) -> int:
    """Under a causal mask, query n sees the keys up to n plus this."""
    return evaluate(attrs.count, {})


def attention(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    query, key, value, *masks = inputs
    mask, causal = masks[0] if masks else None, attrs.causal
    scale = scale_of(attrs, query.shape[-1])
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


def attention_backward(
    inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int
) -> Sequence[torch.Tensor]:
    """Runs the forward again, so that torch picks a matching pair of kernels on any device."""
    given, (gradient, *masks) = inputs[:3], inputs[3:]
    if not gradient.numel() or not given[2].numel():
        return [torch.zeros_like(x) for x in given[:wanted]]
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [(x.clone() if x.is_inference() else x).detach().requires_grad_() for x in given]
        masks = [mask.clone() if mask.is_inference() else mask.detach() for mask in masks]
        output = attention([*leaves, *masks], attrs, 1)
        return torch.autograd.grad(output, leaves[:wanted], [gradient])


def _additive(mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
