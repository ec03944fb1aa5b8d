"""How ops with no rule are spelled in others: as torch does it, unless we know a better way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import name_of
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


def _group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    batch: int,
    channels: int,
    points: int,
    groups: int,
    eps: float,
) -> Any:
    """torch's goes through `as_strided` on a CPU."""
    wide = torch.promote_types(x.dtype, torch.float32)
    grouped = x.to(wide).reshape(batch, groups, channels // groups, points)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    result = (grouped - mean) * scale
    result = result if weight is None else result * weight.view(groups, -1, 1)
    result = result if bias is None else result + bias.view(groups, -1, 1)
    statistics = (each.view(batch, groups).to(x.dtype) for each in (mean, scale))
    return result.reshape(x.shape).to(x.dtype), *statistics


def _grouped_mm(rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
    return torch.nn.functional.grouped_mm(rows, weight, offs=offs)


def _grouped_mm_backward(
    rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor, gradient: torch.Tensor
) -> Any:
    return _grouped_mm(gradient, weight.mT, offs), _grouped_mm(rows.mT, gradient, offs)


_OWN: dict[str, Callable[..., Any]] = {
    "nll_loss_backward": _nll_loss_backward,
    "native_group_norm": _group_norm,
    # transformers' experts call these under any capture, unless they are bfloat16.
    "transformers.grouped_mm_fallback": _grouped_mm,
    "transformers.grouped_mm_fallback_backward": _grouped_mm_backward,
}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return _OWN.get(name_of(op)) or decomposition_table.get(op)
