"""Keeps attention one op in a capture, whichever kernel torch would have chosen for the device.

Its mode also sees `linear`, `one_hot`, `embedding_bag` and `as_strided` as the user calls them,
which ATen's ops do not show.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shardfuse.frontend.pytorch.capture.checkpoints import is_saved_by_policy
from shardfuse.frontend.pytorch.capture.embedding_bags import embedding_bag
from shardfuse.frontend.pytorch.capture.masks import Masks
from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.torch_private import is_in_functorch_transform, safe_softmax
from shardfuse.frontend.pytorch.torch_symbolic import statically_known_true
from shardfuse.ir.ops.attention_roles import DROWNED

# A backward runs the forward of a checkpoint again.
_CALL_ATTENTION = (F.multi_head_attention_forward, torch.autograd.grad)
# The ops that a policy of selective checkpointing knows attention by.
_ON_CPU = (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,)
_ON_GPU = (
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
)


class WholeAttention(TorchFunctionMode):
    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self._masks = masks

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            return _attention(self._masks, *args, **kwargs or {})
        if function is F.linear and is_in_functorch_transform() and args and args[0].ndim > 2:
            return _flat_linear(*args, **kwargs or {})
        if function is F.one_hot and not is_in_functorch_transform():
            return _one_hot(*args, **kwargs or {})
        if (
            function is F.embedding_bag
            and (bags := embedding_bag(*args, **kwargs)) is not NotImplemented
        ):
            return bags
        if (name := getattr(function, "__name__", "")).startswith("as_strided"):
            RECORDING.get().require_known_memory(name, args[0] if args else kwargs["input"])
        if function in _CALL_ATTENTION:
            with self:
                return unannounced(function)(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _flat_linear(rows: torch.Tensor, *others: Any, **named: Any) -> torch.Tensor:
    """Under torch.func, torch 2.11 fails where `linear` flattens an operand of symbolic sizes."""
    flat = F.linear(rows.flatten(0, -2), *others, **named)
    return flat.view(*rows.shape[:-1], *flat.shape[1:])


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """As one op, which checks the classes as it goes. torch's spelling would reduce them first."""
    if input.dtype is not torch.int64 or num_classes < 1:
        return F.one_hot(input, num_classes)
    made = input.new_empty(*input.shape, num_classes)
    RECORDING.get().define("one_hot", [input], {}, [made])
    return made


def unannounced(function: Any) -> Any:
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
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    # torch takes its plain form for these.
    is_plain = {query.ndim, key.ndim} != {4} or query.shape[:1] != key.shape[:1]
    if query.is_cuda:
        is_plain = is_plain or query.dtype is torch.float64
    else:
        is_plain = is_plain or dropout_p > 0 or query.size(-1) != value.size(-1)
    if enable_gqa:
        key, value = (_repeated(x, query.size(-3) // x.size(-3)) for x in (key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    query, key, value = (x.expand(*batch, -1, -1) for x in (query, key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        attn_mask = attn_mask.to(wide)  # as a half, float32's lowest number would be -inf
    is_learned = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    if not is_learned and (scale is None or scale > 0) and 0 <= dropout_p <= 1:
        if attn_mask is not None:
            attn_mask, hides_later = _reduced(masks, attn_mask, query.size(-2), key.size(-2))
            is_causal = is_causal or hides_later
        options = (bool(is_causal), None if scale is None else float(scale), float(dropout_p))
        seed = _seed(query.device) if dropout_p else None
        output = _Attention.apply(query, key, value, attn_mask, seed, *options, query.is_cuda)[0]
        if attn_mask is None or attn_mask.dtype is torch.bool or is_causal:
            return output
        is_off = is_plain and output.requires_grad and key.size(-2) > 0
        return _shared_among_ties(output, attn_mask.to(wide), key.size(-2)) if is_off else output
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(
            scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf
        )
    if attn_mask is not None:
        is_mask = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_mask else scores + attn_mask
    return F.dropout(safe_softmax(scores, -1), dropout_p).to(value.dtype) @ value


def _shared_among_ties(output: torch.Tensor, mask: torch.Tensor, keys: int) -> Any:
    """The same output, with the gradients of torch's plain form.

    Where a row's mask drowns its scores, its log-sum-exp loses the number of keys too. A fused
    backward, torch's as well as ours, then gives each key a weight of 1.
    """
    rows = mask.expand(*mask.shape[:-1], keys)
    peak = rows.amax(-1, keepdim=True)
    ties = (rows == peak).sum(-1, keepdim=True).where(peak + DROWNED == peak, 1)
    return _Divided.apply(output, ties)


class _Divided(torch.autograd.Function):
    """Divides only the gradient."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[0].clone()

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Any) -> None:
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0] / context.saved_tensors[0], None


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
    *batch, rows, columns = range(len(shape))
    order = *batch[:-1], rows, *batch[-1:], columns
    return torch.empty_permuted(shape, order, dtype=model.dtype, device=model.device)


class _Attention(torch.autograd.Function):
    """Takes the query, key, value, mask and seed, then options. Also returns the log-sum-exp."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        query, key, value, _, seed, *_ = arguments
        wide = torch.promote_types(query.dtype, torch.float32)
        output = _like_a_kernels((*query.shape[:-1], value.shape[-1]), query)
        made = output, query.new_empty(query.shape[:-1], dtype=wide)
        kernels = _ON_GPU if query.is_cuda else _ON_CPU
        is_kept = any(is_saved_by_policy(kernel, query, key, value) for kernel in kernels)
        # A GPU's kernels draw by shard, and a backward might shard it otherwise.
        is_kept = is_kept or (query.is_cuda and seed is not None)
        RECORDING.get().define("attention", arguments, {}, made, is_kept)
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
