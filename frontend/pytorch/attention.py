"""Keeps attention one op in a capture, whichever kernel torch would have chosen for the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shardfuse.frontend.pytorch.trace import RECORDING


class WholeAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            return _attention(*args, **kwargs or {})
        run_inside = getattr(torch.overrides, "redispatch_function", None)  # new in torch 2.12
        if function is F.multi_head_attention_forward and run_inside is not None:
            with self:
                return run_inside(function, types, args, kwargs or {})
        return function(*args, **kwargs or {})


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if torch.is_autocast_enabled(query.device.type) and query.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (x.to(dtype) for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    query, key, value = (x.expand(*batch, -1, -1) for x in (query, key, value))
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(query.dtype)
    is_learned = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    if not dropout_p and not is_learned and (scale is None or scale > 0):
        scale = None if scale is None else float(scale)
        return _Attention.apply(query, key, value, attn_mask, bool(is_causal), scale)
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(
            scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf
        )
    if attn_mask is not None:
        is_mask = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_mask else scores + attn_mask
    return F.dropout(torch._safe_softmax(scores, -1), dropout_p).to(value.dtype) @ value


def _recorded(name: str, arguments: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[Any]:
    """Tensors with their heads inside their positions in memory, as torch's kernels leave them."""
    recording, results = RECORDING.get(), []
    assert recording is not None
    for *batch, rows, columns in shapes:
        stored = arguments[0].new_empty(*batch[:-1], rows, *batch[-1:], columns)
        made = stored.transpose(-2, -3) if batch else stored
        results.append(torch.empty_strided(made.shape, made.stride(), **_kind_of(made)))
    recording.define(name, arguments, {}, results)
    return results


def _kind_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": tensor.device}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        query, _, value, *_ = arguments
        return _recorded("attention", arguments, [(*query.shape[:-1], value.shape[-1])])[0]

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        context.save_for_backward(*inputs[:4])
        context.options = inputs[4:]

    @staticmethod
    def backward(context: Any, *gradient: Any) -> Any:
        gradients = _Backward.apply(*gradient, *context.saved_tensors, *context.options)
        return *gradients, None, None, None


class _Backward(torch.autograd.Function):
    """As a Function, it is handed plain tensors under torch.func too."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return tuple(_recorded("attention_backward", arguments, [x.shape for x in arguments[1:4]]))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        pass
