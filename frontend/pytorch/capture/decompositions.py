"""How ops with no rule are spelled in others: as torch does it, unless we know a better way."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

import torch

from shardfuse.frontend.pytorch.torch_private import decomposition_table

_MEAN = 1  # as torch numbers reductions


def _nll_loss_backward(
    gradient: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> Any:
    """torch's scatters into zeros as large as the logits. This fuses into the next kernel."""
    if scores.ndim != 2:
        arguments = (gradient, scores, target, weight, reduction, ignore_index, total_weight)
        return decomposition_table[torch.ops.aten.nll_loss_backward.default](*arguments)
    by_row = gradient / total_weight if reduction == _MEAN else gradient
    by_row = by_row.unsqueeze(1) if by_row.ndim else by_row
    classes, target = torch.arange(scores.shape[1], device=scores.device), target.unsqueeze(1)
    is_target = (classes == target) & (target != ignore_index)
    return torch.where(is_target, -by_row if weight is None else -by_row * weight, 0)


DECOMPOSITIONS: ChainMap[Any, Any] = ChainMap(
    {torch.ops.aten.nll_loss_backward.default: _nll_loss_backward}, decomposition_table
)
