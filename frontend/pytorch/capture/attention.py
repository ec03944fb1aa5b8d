"""Keeps attention one op in a capture, whichever kernel torch would have chosen for the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shardfuse.frontend.pytorch.capture.masks import Masks
from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.torch_private import safe_softmax
from shardfuse.frontend.pytorch.torch_symbolic import statically_known_true

# A backward runs the forward of a checkpoint again.
_CALL_ATTENTION = (F.multi_head_attention_forward, torch.autograd.grad)


class WholeAttention(TorchFunctionMode):
    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self._masks = masks

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            return _attention(self._masks, *args, **kwargs or {})
        if function in _CALL_ATTENTION:
            with self:
                return _unannounced(function)(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _unannounced(function: Any) -> Any:
    """A copy that does not hand itself to the mode, which would then be off inside it."""
    names = function.__globals__ | {"has_torch_function": lambda operands: False}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _attention(
    masks: Masks,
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
        key, value = (_repeated(x, query.size(-3) // x.size(-3)) for x in (key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    query, key, value = (x.expand(*batch, -1, -1) for x in (query, key, value))
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(query.dtype)
    is_learned = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    if not is_learned and (scale is None or scale > 0) and 0 <= dropout_p <= 1:
        if attn_mask is not None:
            attn_mask, hides_later = _reduced(masks, attn_mask, query.size(-2), key.size(-2))
            is_causal = is_causal or hides_later
        options = (bool(is_causal), None if scale is None else float(scale), float(dropout_p))
        seed = _seed(query.device) if dropout_p else None
        return _Attention.apply(query, key, value, attn_mask, seed, *options, query.is_cuda)[0]
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(
            scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf
        )
    if attn_mask is not None:
        is_mask = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_mask else scores + attn_mask
    return F.dropout(safe_softmax(scores, -1), dropout_p).to(value.dtype) @ value


def _repeated(heads: torch.Tensor, count: int) -> torch.Tensor:
    """In the form that the plan knows, and then spares the copy."""
    spread = heads.unsqueeze(-3)
    return spread.expand(*spread.shape[:-3], count, -1, -1).flatten(-4, -3)


def _reduced(
    masks: Masks, mask: torch.Tensor, queries: int, keys: int
) -> tuple[torch.Tensor | None, bool]:
    """What is left of the mask, and whether a causal flag must stand for the rest."""
    torch.broadcast_shapes(mask.shape[-2:], (queries, keys))  # raises, as torch's attention would
    if (parts := masks.parts(RECORDING.get().value(mask), queries, keys)) is None:
        return mask, False
    if not parts.hides_keys:
        return None, parts.is_causal
    if mask.ndim > 1 and not statically_known_true(mask.size(-2) == 1):
        row = mask.narrow(-2, mask.size(-2) - 1, 1)
        mask = row.maximum(row)  # computed by itself; for a view, every row would be stored
    return mask, parts.is_causal


def _seed(device: torch.device) -> torch.Tensor:
    seed = torch.empty((), dtype=torch.int64, device=device)
    RECORDING.get().define("seed", (), {}, [seed])
    return seed


def _like_a_kernels(shape: Sequence[int], model: torch.Tensor) -> torch.Tensor:
    """A tensor with its heads inside its positions in memory."""
    *batch, rows, columns = shape
    stored = model.new_empty(*batch[:-1], rows, *batch[-1:], columns)
    made = stored.transpose(-2, -3) if batch else stored
    return torch.empty_strided(made.shape, made.stride(), dtype=made.dtype, device=made.device)


class _Attention(torch.autograd.Function):
    """Takes the query, key, value, mask and seed, then options. Also returns the log-sum-exp."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        query, _, value, *_ = arguments
        wide = torch.promote_types(query.dtype, torch.float32)
        output = _like_a_kernels((*query.shape[:-1], value.shape[-1]), query)
        made = output, query.new_empty(query.shape[:-1], dtype=wide)
        RECORDING.get().define("attention", arguments, {}, made)
        return made

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        context.mark_non_differentiable(output[1])
        context.save_for_backward(*inputs[:3], *output, *inputs[3:5])
        context.options = inputs[5:]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        saved = context.saved_tensors
        made = _Backward.apply(*saved[:3], gradients[0], *saved[3:], *context.options)
        return *made, *[None] * (2 + len(context.options))


class _Backward(torch.autograd.Function):
    """As a Function, it is handed plain tensors under torch.func too."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        made = tuple(_like_a_kernels(x.shape, x) for x in arguments[:3])
        RECORDING.get().define("attention_backward", arguments, {}, made)
        return made

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        pass
