"""An embedding bag, as an embedding and a reduction. Autograd then finds its backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardfuse.runtime.torch_private import assert_async


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    norm_type: float = 2,
    **others: Any,
) -> Any:
    """NotImplemented for what is left to torch: rare options, empty tensors and bad arguments."""
    is_ragged, scales = offsets is not None, per_sample_weights
    is_left = (
        any(x is not None and x is not False for x in others.values())
        or mode not in (("sum", "mean") if is_ragged else ("sum", "mean", "max"))
        or (input.ndim, weight.ndim) != (2 - is_ragged, 2)
        or not input.numel()
        or (
            offsets is not None
            and (offsets.ndim != 1 or offsets.shape[0] <= int(include_last_offset))
        )
        or (
            scales is not None
            and (mode, scales.shape, scales.dtype) != ("sum", input.shape, weight.dtype)
        )
    )
    if is_left:
        return NotImplemented
    rows = F.embedding(input, weight, padding_idx)
    wide = torch.promote_types(weight.dtype, torch.float32)
    counts = torch.ones_like(input, dtype=torch.bool)
    counts = (counts if padding_idx is None else input != padding_idx % len(weight)).unsqueeze(-1)
    if mode == "max":
        return rows.where(counts, -torch.inf).max(1).values.where(counts.any(1), 0)
    rows = rows.to(wide) if scales is None else rows.to(wide) * scales.unsqueeze(-1)
    bags = None if offsets is None else _bags(offsets, input.shape[0])

    def total(x: Tensor) -> Tensor:
        if offsets is None or bags is None:
            return x.sum(1)
        sums = x.new_zeros(offsets.shape[0], x.shape[1]).index_add(0, bags, x)
        return sums[:-1] if include_last_offset else sums

    result = total(rows.where(counts, 0))
    if mode == "mean":
        result = result / total(counts.to(wide)).clamp(min=1)
    return result.to(weight.dtype)


def _bags(offsets: Tensor, length: int) -> Tensor:
    """The bag of each index."""
    is_sorted = (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] <= length)
    assert_async(is_sorted, "embedding_bag: offsets must rise from 0 to at most the input's length")
    places = offsets.long().clamp(0, length)
    starts = places.new_zeros(length + 1).index_add(0, places, torch.ones_like(places))
    return starts[:-1].cumsum(0).sub(1).clamp(min=0)
