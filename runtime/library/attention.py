"""Attention on one device: operands of any rank, and any causal diagonal, as kernels' tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate, evaluate_all
from shardfuse.ir.ops.attention_roles import DROWNED, HEADS, LAST_AXES, SAVED, operand_roles
from shardfuse.ir.ops.attrs import AttentionAttrs
from shardfuse.runtime.library import attention_kernels as kernels
from shardfuse.runtime.library.attention_tile import Tile, finite, widened
from shardfuse.runtime.seeds import derived, on_host

Tensors = Sequence[torch.Tensor]


def scale_of(attrs: AttentionAttrs, depth: int) -> float:
    return max(depth, 1) ** -0.5 if attrs.scale is None else attrs.scale


def attention(
    inputs: Tensors, attrs: AttentionAttrs, wanted: int, is_block: bool = False
) -> Tensors:
    query, _, value, *_ = inputs
    made = _Operands(inputs, attrs, False, is_block).forward(wanted)
    shapes = (*query.shape[:-1], value.shape[-1]), *[query.shape[:-1]] * 2
    return list(map(torch.reshape, made[:wanted], shapes))


def attention_backward(
    inputs: Tensors, attrs: AttentionAttrs, wanted: int, is_block: bool = False
) -> Tensors:
    made = _Operands(inputs, attrs, True, is_block).backward()
    return [gradient.reshape(x.shape) for gradient, x in zip(made[:wanted], inputs, strict=False)]


class _Operands:
    """By role, each with one axis for the batch and one for the heads."""

    def __init__(
        self, inputs: Tensors, attrs: AttentionAttrs, is_backward: bool, is_block: bool
    ) -> None:
        roles = operand_roles(len(inputs), is_backward, bool(attrs.dropout))
        given = dict(zip(roles, inputs, strict=True))
        self._attrs, self._seed = attrs, 0
        if attrs.dropout and not given["seed"].ndim:
            self._seed = on_host(given.pop("seed"))
        # Widened, or each block's results would be rounded.
        if is_block and not kernels.is_on_gpu(inputs[0]):
            given = {role: widened(x) if x.is_floating_point() else x for role, x in given.items()}
        self._may_drown = "mask" in given and given["mask"].is_floating_point()
        if "mask" in given:
            given["mask"] = _additive(given["mask"], given["query"])
        self._given = _flattened(given, may_fold=not attrs.causal and not attrs.dropout)

    def forward(self, wanted: int) -> Tensors:
        """The output and the log-sum-exp; or, to be merged with others, also the latter's count."""
        query, value, tiles = self._given["query"], self._given["value"], list(self._tiles())
        if len(tiles) == 1 and tiles[0][2].query is query:
            made = _forward(tile := tiles[0][2], needs_sums=wanted > 1)
            return [*made, _ties(tile, made[1])] if wanted > 2 else made
        output = widened(query.new_zeros(*query.shape[:-1], value.shape[-1]))
        sums = output.new_full(query.shape[:-1], -math.inf)
        counts = torch.zeros_like(sums)
        for rows, _, tile in tiles:
            own, own_sums = _forward(tile, needs_sums=True)
            peak = torch.maximum(sums[:, :, rows], own_sums)
            old, new = ((x - finite(peak)).exp() for x in (sums[:, :, rows], own_sums))
            old, new = (
                old * counts[:, :, rows],
                new * _ties(tile, own_sums) if self._may_drown else new,
            )
            sums[:, :, rows], counts[:, :, rows] = peak, (total := old + new)
            old, new = ((x / total.clamp(min=1))[..., None] for x in (old, new))
            output[:, :, rows] = output[:, :, rows] * old + own * new
        return (output, sums, counts) if wanted > 2 else (output, sums + counts.log())

    def backward(self) -> Tensors:
        given, heads, totals = self._given, [self._given[role] for role in HEADS], None
        output, sums = map(given.__getitem__, SAVED) if "output" in given else self.forward(2)
        of_queries = given["gradient"], output, finite(sums)
        for rows, keys, tile in self._tiles():
            parts = (_part(x, 2, rows) for x in of_queries)
            shares = kernels.kernel_for(tile, is_training=True).backward(tile, *parts)
            if tile.query is heads[0] and tile.key is heads[1]:
                return shares
            totals = totals or [widened(x.new_zeros(x.shape)) for x in heads]
            for total, span, share in zip(totals, (rows, keys, keys), shares, strict=True):
                total[:, :, span] += share
        return totals or list(map(torch.zeros_like, heads))

    def _tiles(self) -> Iterator[tuple[slice, slice, Tile]]:
        attrs, given = self._attrs, self._given
        query, key, value = (given[role] for role in HEADS)
        if not query.shape[:-1].numel():
            return
        first_key, first_query = evaluate_all((attrs.first_key, attrs.first_query), {})
        scale, bias = scale_of(attrs, query.shape[-1]), given.get("mask")
        diagonal = evaluate(attrs.diagonal, {}) if attrs.causal else key.shape[2]
        for rows, keys, is_causal in _rectangles(query.shape[2], key.shape[2], diagonal):
            heads = _part(query, 2, rows), _part(key, 2, keys), _part(value, 2, keys)
            own_bias = None if bias is None else _part(_part(bias, 2, rows), 3, keys)
            apart, seed = attrs.skipped + 1, given.get("seed")
            start = first_key + apart * keys.start
            own = derived(self._seed, first_query + apart * rows.start, start)
            seeds = own if seed is None else _part(seed, 2, rows)
            tile = Tile(*heads, own_bias, is_causal, scale, attrs.dropout, seeds, start, apart)
            yield rows, keys, tile


def _forward(tile: Tile, needs_sums: bool) -> Tensors:
    """A query that sees no key has a log-sum-exp of -inf, where torch's kernels give 0."""
    output, *sums = kernels.kernel_for(tile, is_training=needs_sums).forward(tile, needs_sums)
    if tile.bias is None or not needs_sums:
        return [output, *sums]
    sees_any, first_seen = (tile.bias != -math.inf).max(-1)
    if tile.is_causal:
        sees_any = sees_any & (first_seen <= torch.arange(output.shape[2], device=output.device))
    return [output, sums[0].masked_fill(~sees_any, -math.inf)]


def _ties(tile: Tile, sums: torch.Tensor) -> torch.Tensor:
    """How many times each log-sum-exp counts. Under a mask such as finfo.min, it is just that
    mask, and has lost the number of keys that share it."""
    assert tile.bias is not None
    bias = tile.bias.expand(-1, -1, -1, count := tile.key.shape[2])
    if tile.is_causal:  # by running totals, so that one row of a mask stays one row
        peaks = bias.cummax(-1).values.contiguous()
        at_peak = (bias == peaks).cumsum(-1)
        so_far = at_peak - at_peak.gather(-1, torch.searchsorted(peaks, peaks)) + 1
        ties = so_far.expand(-1, -1, count, -1).diagonal(0, -2, -1)
    else:
        ties = (bias == bias.amax(-1, keepdim=True)).sum(-1)
    return torch.where(sums + DROWNED == sums, ties, 1).to(sums.dtype)


def _rectangles(queries: int, keys: int, diagonal: int) -> Iterator[tuple[slice, slice, bool]]:
    """What query n sees, the keys up to n + diagonal, as whole rectangles and one causal square.

    a a s . .
    a a s s .
    a a s s s
    a a b b b
    """
    top = max(-diagonal, 0)
    left = keys if diagonal >= max(keys - 1, 0) else max(diagonal, 0)
    side = min(queries - top, keys - left)
    for first, last, first_key, last_key, is_causal in (
        (top, queries, 0, left, False),
        (top, top + side, left, left + side, True),
        (top + side, queries, left, left + side, False),
    ):
        if first < last and first_key < last_key:
            yield slice(first, last), slice(first_key, last_key), is_causal


def _part(tensor: torch.Tensor, axis: int, span: slice) -> torch.Tensor:
    """An axis of size 1 broadcasts."""
    length = span.stop - span.start
    return tensor if tensor.shape[axis] in (1, length) else tensor.narrow(axis, span.start, length)


def _flattened(given: dict[str, torch.Tensor], may_fold: bool) -> dict[str, torch.Tensor]:
    """Grouped heads come as two axes, of which the keys lack the second."""
    query, key = given["query"], given["key"]
    is_grouped, rank = query.shape[:-2] != key.shape[:-2], query.ndim - 2
    # With one query a head, a group's heads serve as the queries, and each key is read once.
    folds = is_grouped and may_fold and query.shape[-2] == 1
    batch = query.shape[: max(rank - 1 - is_grouped, 0)]
    heads = query.shape[len(batch) : rank - folds]

    def flattened(role: str, tensor: torch.Tensor) -> torch.Tensor:
        if folds:
            tensor = tensor.flatten(rank - 1, rank)
        own_batch, own_heads = tensor.shape[: len(batch)], tensor.shape[len(batch) : rank - folds]
        last = tensor.shape[-len(LAST_AXES[role]) :]
        if role == "mask":  # a run of axes broadcasts as a whole, or not at all
            own_batch = own_batch if own_batch.numel() == 1 else batch
            own_heads = own_heads if own_heads.numel() == 1 else heads
            tensor = tensor.expand(*own_batch, *own_heads, *last)
        tensor = tensor.reshape(own_batch.numel(), own_heads.numel(), *last)
        return tensor if tensor.stride(-1) == 1 or role not in HEADS else tensor.contiguous()

    return {role: flattened(role, tensor) for role, tensor in given.items()}


def _additive(mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    if mask.dtype is torch.bool:
        return mask.new_full(mask.shape, -math.inf, dtype=query.dtype).masked_fill_(mask, 0)
    if mask.dtype is query.dtype:
        return mask
    if not kernels.is_on_gpu(query):  # whose kernels take only the query's type
        return mask.to(torch.promote_types(query.dtype, torch.float32))
    return mask.where(mask.isinf(), mask.clamp(min=torch.finfo(query.dtype).min)).to(query.dtype)


ATTENTION_CALLS: dict[ops.Op, Callable[..., Tensors]] = {
    ops.ATTENTION: attention,
    ops.ATTENTION_BACKWARD: attention_backward,
    ops.ATTENTION_BLOCK: partial(attention, is_block=True),
    ops.ATTENTION_BLOCK_BACKWARD: partial(attention_backward, is_block=True),
}
