"""How ops with no rule are spelled in others: as torch does it, unless we know a better way."""

from __future__ import annotations

import math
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


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    if not source.numel() or mask.dtype is not torch.bool or source.dtype is not x.dtype:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    picked = source.reshape(-1).index_select(0, (_counted(mask) - 1).clamp(min=0))
    return torch.where(mask, picked.view(x.shape), x)


def _masked_scatter_backward(gradient: torch.Tensor, mask: torch.Tensor, shape: list[int]) -> Any:
    """torch's needs the number of elements that are set, which would break the graph."""
    gradient, mask = torch.broadcast_tensors(gradient, mask)
    slots = gradient.new_zeros(math.prod(shape) + 1)
    return slots.scatter_add(0, _counted(mask), gradient.where(mask, 0).reshape(-1))[1:].view(shape)


def _counted(mask: torch.Tensor) -> torch.Tensor:
    """For each element of the flattened mask, how many are set up to and with it."""
    return mask.reshape(-1).cumsum(0)


def _scatter_reduce(
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    """Kernels can only add into a tensor, so the other reductions stay torch's."""
    if reduce not in ("sum", "mean") or x.dtype is torch.bool:
        return NotImplemented
    hits = torch.zeros_like(x, dtype=torch.long).scatter_add(
        dim, index, torch.ones_like(index, dtype=torch.long)
    )
    total = (x if include_self else x.where(hits == 0, 0)).scatter_add(dim, index, source)
    if reduce == "sum":
        return total
    is_whole = not (x.is_floating_point() or x.is_complex())
    count = (hits + int(include_self)).clamp(min=1)
    return total.div(count, rounding_mode="floor" if is_whole else None).to(x.dtype)


def _index_reduce(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *how: Any, **named: Any
) -> Any:
    if not x.ndim or source.ndim != x.ndim:
        return NotImplemented
    spread = index.long().view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand_as(source)
    return x.scatter_reduce(dim, spread, source, *how, **named)


def _addbmm(
    x: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    rows, columns = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    return torch.addmm(x, rows, columns, beta=beta, alpha=alpha)


def _put(
    x: torch.Tensor, index: torch.Tensor, source: torch.Tensor, accumulate: bool = False
) -> Any:
    flat = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.view(x.shape)


def _rrelu(
    x: torch.Tensor,
    noise: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    slopes = torch.empty_like(x).uniform_(lower, upper, generator=generator)
    return x * noise.copy_(slopes.where(x <= 0, 1))


def _grouped_mm(rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> Any:
    return torch.nn.functional.grouped_mm(rows, weight, offs=offs)


def _grouped_mm_backward(
    rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor, gradient: torch.Tensor
) -> Any:
    """The weight's gradient has the weight's memory order, or an optimizer would copy it."""
    of_rows = _grouped_mm(gradient, weight.mT, offs)
    if weight.mT.is_contiguous():
        return of_rows, _grouped_mm(gradient.mT, rows, offs).mT
    return of_rows, _grouped_mm(rows.mT, gradient, offs)


_OWN: dict[str, Callable[..., Any]] = {
    "nll_loss_backward": _nll_loss_backward,
    "native_group_norm": _group_norm,
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_scatter_backward,
    "scatter_reduce": _scatter_reduce,
    "index_reduce": _index_reduce,
    "addbmm": _addbmm,
    "put": _put,
    "rrelu_with_noise": _rrelu,
    # transformers' experts call these under any capture, unless they are bfloat16.
    "transformers.grouped_mm_fallback": _grouped_mm,
    "transformers.grouped_mm_fallback_backward": _grouped_mm_backward,
}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return _OWN.get(name_of(op)) or decomposition_table.get(op)
