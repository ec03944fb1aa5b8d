"""The library ops as their definitions state them. They share no code with the calls they judge."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate, evaluate_all
from shardfuse.ir.ops.attention_roles import operand_roles
from shardfuse.ir.ops.attrs import AttentionAttrs, ForeignAttrs, TopKAttrs
from shardfuse.ir.ops.dropout_hash import SHIFT, SPREAD, STIR

Tensor = torch.Tensor
# Bounds the memory of the scores.
_QUERIES_AT_ONCE = 256


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _linear(_: object, rows: Tensor, weight: Tensor, *bias: Tensor) -> list[Tensor]:
    stack = "s" * (weight.ndim - 2)
    product = torch.einsum(f"...k,{stack}nk->{stack}...n", _wide(rows), _wide(weight))
    for addend in bias:
        product = product + addend[(..., *[None] * (rows.ndim - 1), slice(None))]
    return [product]


def _grouped_mm(_: object, left: Tensor, right: Tensor, ends: Tensor) -> list[Tensor]:
    left, right, bounds = _wide(left), _wide(right), [0, *ends.tolist()]
    stack = [len(ends)] * (left.ndim == right.ndim)
    result = left.new_zeros(*stack, left.shape[-2], right.shape[-1])
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        if stack:
            result[group] = left[:, span] @ right[span]
        elif right.ndim == 3:
            result[span] = left[span] @ right[group]
        else:
            result[:, span] = left[group] @ right[:, span]
    return [result]


def _topk(attrs: TopKAttrs, tensor: Tensor) -> list[Tensor]:
    ordered = tensor.sort(dim=attrs.axis, descending=attrs.descending, stable=True)
    return [x.narrow(attrs.axis, 0, evaluate(attrs.count, {})) for x in ordered]


def _foreign(attrs: ForeignAttrs, *inputs: Tensor) -> Sequence[Tensor]:
    return attrs.call(inputs, evaluate_all(attrs.sizes, {}))


def _attention(attrs: AttentionAttrs, *inputs: Tensor) -> list[Tensor]:
    given = _by_role(attrs, inputs, is_backward=False)
    outputs, sums = [], []
    for _, weights, gains, logsumexp in _softmax_rows(attrs, given):
        outputs.append((weights * gains) @ given["value"])
        sums.append(logsumexp)
    return [torch.cat(outputs, -2), torch.cat(sums, -1)]


def _attention_backward(attrs: AttentionAttrs, *inputs: Tensor) -> list[Tensor]:
    """It ignores the forward's results, so that it judges them too."""
    given = _by_role(attrs, inputs, is_backward=True)
    query, key, value = given["query"], given["key"], given["value"]
    of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
    for rows, weights, gains, _ in _softmax_rows(attrs, given):
        gradient = given["gradient"][..., rows, :]
        of_weights = (gradient @ value.mT) * gains
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_query[..., rows, :] = of_scores @ key * _scale(attrs, query)
        of_key += of_scores.mT @ query[..., rows, :] * _scale(attrs, query)
        of_value += (weights * gains).mT @ gradient
    return [of_query, of_key, of_value]


def _by_role(
    attrs: AttentionAttrs, inputs: Sequence[Tensor], is_backward: bool
) -> dict[str, Tensor]:
    roles = operand_roles(len(inputs), is_backward, bool(attrs.dropout))
    return dict(zip(roles, map(_wide, inputs), strict=True))


def _scale(attrs: AttentionAttrs, query: Tensor) -> float:
    return 1 / math.sqrt(query.shape[-1] or 1) if attrs.scale is None else attrs.scale


def _softmax_rows(
    attrs: AttentionAttrs, given: dict[str, Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor | float, Tensor]]:
    """Some queries, their weights, dropout's factor for each weight, and their log-sum-exp."""
    query, key = given["query"], given["key"]
    queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
    for start in range(0, len(queries) or 1, _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        scores = query[..., rows, :] @ key.mT * _scale(attrs, query)
        if (mask := given.get("mask")) is not None:
            mask = mask.expand(*query.shape[:-1], len(keys))[..., rows, :]
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        if attrs.causal:
            scores = scores.where(keys <= queries[rows, None], -math.inf)
        logsumexp = scores.logsumexp(-1)
        weights = scores.softmax(-1).where(logsumexp[..., None] != -math.inf, 0)
        gains: Tensor | float = 1
        if attrs.dropout:
            is_kept = _is_kept(given["seed"], rows, keys, attrs.dropout)
            gains = is_kept.to(scores.dtype) / (1 - attrs.dropout) if attrs.dropout < 1 else 0
        yield rows, weights, gains, logsumexp


def _is_kept(seeds: Tensor, rows: slice, keys: Tensor, chance: float) -> Tensor:
    """The formula of dropout_hash.py."""
    if not seeds.ndim:
        raise ShardfuseError(
            "a GPU's attention kernel draws its own dropout, which no reference can repeat; "
            "check with dropout off, as after model.eval()"
        )

    def stirred(bits: Tensor) -> Tensor:
        return (bits ^ (bits >> SHIFT)) * STIR

    low, high = (half[..., rows, None].int() for half in (seeds, seeds >> 32))
    draws = stirred((stirred(keys.int() * SPREAD) ^ low) * (high | 1))
    return draws.long() + 2**31 >= min(math.ceil(chance * 2**32), 2**32 - 1)


# Each takes its attrs at known sizes, then its operands. The caller rounds the results.
DEFINITIONS: dict[ops.Op, Callable[..., Sequence[Any]]] = {
    ops.LINEAR: _linear,
    ops.MATMUL: lambda _, left, right: [_wide(left) @ _wide(right)],
    ops.GROUPED_MM: _grouped_mm,
    ops.ATTENTION: _attention,
    ops.ATTENTION_BACKWARD: _attention_backward,
    ops.SCANS[ops.SUM]: lambda attrs, x: [x.cumsum(attrs.axis)],
    ops.SCANS[ops.PROD]: lambda attrs, x: [x.cumprod(attrs.axis)],
    ops.SCANS[ops.MAX]: lambda attrs, x: [x.cummax(attrs.axis).values],
    ops.SCANS[ops.MIN]: lambda attrs, x: [x.cummin(attrs.axis).values],
    ops.TOPK: _topk,
    ops.TORCH: _foreign,
}
