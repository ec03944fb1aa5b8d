"""Attention on one device, through torch."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate
from shardfuse.ir.shapes import Attrs

# On the CPU, and on a GPU.
_QUERIES_AT_ONCE = (128, 1024)


def scale_of(attrs: Attrs, depth: int) -> float:
    return max(depth, 1) ** -0.5 if attrs.scale is None else attrs.scale


def diagonal_of(attrs: Attrs) -> int:
    """Under a causal mask, query n sees the keys up to n plus this."""
    return evaluate(attrs.count, {})


def attention(inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int) -> Sequence[torch.Tensor]:
    query, key, value, *masks = inputs
    mask, causal = masks[0] if masks else None, attrs.causal
    scale = scale_of(attrs, query.shape[-1])
    if causal and mask is not None:  # torch takes a mask or the flag, not both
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
    logsumexp = query.new_full(query.shape[:-1], -math.inf, dtype=torch.float32)
    for rows, _, scores in _scores(_widened(query), _widened(key), masks, attrs):
        logsumexp[..., rows] = scores.logsumexp(-1)
    return [output, logsumexp]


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


def attention_block(
    inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int
) -> Sequence[torch.Tensor]:
    """The output and the log-sum-exp, widened, for keys that are only some of a query's."""
    query, key, value = map(_widened, inputs[:3])
    output = query.new_zeros(*query.shape[:-1], value.shape[-1])
    logsumexp = query.new_full(query.shape[:-1], -math.inf)
    for rows, keys, scores in _scores(query, key, inputs[3:], attrs):
        logsumexp[..., rows] = sums = scores.logsumexp(-1)
        output[..., rows, :] = _weights(scores, sums) @ value[..., keys, :]
    return [output, logsumexp][:wanted]


def attention_block_backward(
    inputs: Sequence[torch.Tensor], attrs: Attrs, wanted: int
) -> Sequence[torch.Tensor]:
    """These keys' share of each gradient. The output and the log-sum-exp are of all keys."""
    query, key, value, gradient, output, logsumexp = map(_widened, inputs[:6])
    of_query, of_key, of_value = (x.new_zeros(x.shape) for x in (query, key, value))
    mean, scale = (gradient * output).sum(-1, keepdim=True), scale_of(attrs, query.shape[-1])
    for rows, keys, scores in _scores(query, key, inputs[6:], attrs):
        weights, arriving = _weights(scores, logsumexp[..., rows]), gradient[..., rows, :]
        of_value[..., keys, :] += weights.mT @ arriving
        of_scores = (arriving @ value[..., keys, :].mT).sub_(mean[..., rows, :])
        of_scores.mul_(weights).mul_(scale)
        of_query[..., rows, :] = of_scores @ key[..., keys, :]
        of_key[..., keys, :] += of_scores.mT @ query[..., rows, :]
    return [of_query, of_key, of_value][:wanted]


def _scores(
    query: torch.Tensor, key: torch.Tensor, masks: Sequence[torch.Tensor], attrs: Attrs
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """Some queries at a time, which bounds their memory, against the keys that they see."""
    (queries, depth), count, diagonal = query.shape[-2:], key.shape[-2], diagonal_of(attrs)
    step = _QUERIES_AT_ONCE[query.is_cuda]
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        rows, seen = slice(start, stop), min(stop + diagonal, count) if attrs.causal else count
        if seen <= 0:
            continue
        scores = (query[..., rows, :] @ key[..., :seen, :].mT).mul_(scale_of(attrs, depth))
        for mask in (mask.expand(*mask.shape[:-2], queries, count) for mask in masks):
            scores += _additive(mask[..., rows, :seen])
        if attrs.causal and seen > start + diagonal + 1:
            is_later = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
            scores.masked_fill_(is_later.triu_(start + diagonal + 1), -math.inf)
        yield rows, slice(seen), scores


def _weights(scores: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
    return scores.sub_(logsumexp.masked_fill(logsumexp == -math.inf, 0)[..., None]).exp_()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


ATTENTION_CALLS = {
    ops.ATTENTION: attention,
    ops.ATTENTION_BACKWARD: attention_backward,
    ops.ATTENTION_BLOCK: attention_block,
    ops.ATTENTION_BLOCK_BACKWARD: attention_block_backward,
}
