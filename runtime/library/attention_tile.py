"""A rectangle of attention's scores, in the form that kernels take, and the kernel for any such."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from shardfuse.ir.ops.dropout_hash import SHIFT, SPREAD, STIR

# On the CPU, and on a GPU.
_QUERIES_AT_ONCE = (128, 1024)


@dataclass(frozen=True)
class Tile:
    """Tensors are [batch, heads, positions, size]. Several query heads may share a key head."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None  # added to the scores; its axes of size 1 broadcast
    is_causal: bool  # only if it is square
    scale: float
    dropout: float
    # For the tile, so that the kernel draws as it likes; or for each query, to go with `first_key`.
    seed: int | torch.Tensor
    first_key: int
    key_step: int = 1  # from one key's position to the next one's


class AttentionKernel(Protocol):
    def forward(self, tile: Tile, needs_sums: bool) -> Sequence[torch.Tensor]:
        """The output, which is 0 for a query that sees no key; and if needed, the log-sum-exp."""

    def backward(
        self, tile: Tile, gradient: torch.Tensor, output: torch.Tensor, sums: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """These keys' share of each gradient. The output and the finite `sums` are of all keys."""


class Stepwise:
    """Plain products, for some queries at a time, which bounds the memory of their scores."""

    def forward(self, tile: Tile, needs_sums: bool) -> Sequence[torch.Tensor]:
        query, key, value = map(widened, (tile.query, tile.key, tile.value))
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        sums = query.new_empty(query.shape[:-1])
        for rows, keys, scores, is_dropped in _steps(tile, query, key):
            peak = finite(scores.amax(-1, keepdim=True))
            total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
            sums[..., rows] = (total.log() + peak)[..., 0]
            weights = scores.div_(total.clamp_(min=1))  # it is 0 for a query that sees no key
            if is_dropped is not None:
                weights.masked_fill_(is_dropped, 0)
            output[..., rows, :] = weights @ value[..., keys, :]
        return [output.mul_(_gain(tile)), sums][: 1 + needs_sums]

    def backward(
        self, tile: Tile, gradient: torch.Tensor, output: torch.Tensor, sums: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        query, key, value, gradient = map(widened, (tile.query, tile.key, tile.value, gradient))
        of_query, of_key, of_value = (x.new_zeros(x.shape) for x in (query, key, value))
        mean = (gradient * output).sum(-1, keepdim=True)
        for rows, keys, scores, is_dropped in _steps(tile, query, key):
            weights = scores.sub_(sums[..., rows, None]).exp_()
            arriving = gradient[..., rows, :] * _gain(tile)
            of_scores = arriving @ value[..., keys, :].mT
            if is_dropped is not None:
                of_scores.masked_fill_(is_dropped, 0)
            of_scores.sub_(mean[..., rows, :]).mul_(weights).mul_(tile.scale)
            of_query[..., rows, :] = of_scores @ key[..., keys, :]
            of_key[..., keys, :] += of_scores.mT @ query[..., rows, :]
            if is_dropped is not None:
                weights.masked_fill_(is_dropped, 0)
            of_value[..., keys, :] += weights.mT @ arriving
        return of_query, of_key, of_value


def _steps(
    tile: Tile, query: torch.Tensor, key: torch.Tensor
) -> Iterator[tuple[slice, slice, torch.Tensor, torch.Tensor | None]]:
    """Some queries, the keys that they see, their scores, and which of those are dropped."""
    queries, count, step = query.shape[-2], key.shape[-2], _QUERIES_AT_ONCE[query.is_cuda]
    seeds = _query_seeds(tile) if tile.dropout else None
    for start in range(0, queries, step):
        rows = slice(start, stop := min(start + step, queries))
        keys = slice(stop if tile.is_causal else count)
        scores = (query[..., rows, :] @ key[..., keys, :].mT).mul_(tile.scale)
        if tile.bias is not None:
            scores += tile.bias.expand(-1, -1, queries, count)[..., rows, keys]
        if tile.is_causal:
            is_later = scores.new_ones(stop - start, stop - start, dtype=torch.bool).triu_(1)
            scores[..., rows].masked_fill_(is_later, -math.inf)
        is_dropped = None if seeds is None else _dropped(tile, seeds[..., rows, None], keys.stop)
        yield rows, keys, scores, is_dropped


def _query_seeds(tile: Tile) -> torch.Tensor:
    if isinstance(tile.seed, torch.Tensor):
        return tile.seed
    generator = torch.Generator().manual_seed(tile.seed)
    drawn = torch.randint(2**63 - 1, tile.query.shape[:-1], generator=generator, device="cpu")
    return drawn.to(tile.query.device, non_blocking=True)


def _dropped(tile: Tile, seeds: torch.Tensor, count: int) -> torch.Tensor:
    def stirred(bits: torch.Tensor) -> torch.Tensor:
        return bits.bitwise_xor_(bits >> SHIFT).mul_(STIR)

    keys = (tile.first_key + tile.key_step * torch.arange(count, device=seeds.device)).int()
    draws = stirred((stirred(keys * SPREAD) ^ seeds.int()).mul_((seeds >> 32).int() | 1))
    return draws < min(math.ceil(tile.dropout * 2**32), 2**32 - 1) - 2**31


def _gain(tile: Tile) -> float:
    return 1 / (1 - tile.dropout) if tile.dropout < 1 else 0


def finite(sums: torch.Tensor) -> torch.Tensor:
    """A log-sum-exp that can be taken from the scores of a query that sees no key."""
    return sums.masked_fill(sums == -math.inf, 0)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
