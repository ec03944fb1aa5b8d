"""torch's fused attention kernels, each by its own rules, and the choice among them."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardfuse.runtime.library.attention_tile import AttentionKernel, Stepwise, Tile
from shardfuse.runtime.seeds import seeded
from shardfuse.runtime.torch_private import cpu_flash_attention, fused_sdp_choice

aten = torch.ops.aten
Tensors = Sequence[torch.Tensor]
_FLASH, _EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
_CUDNN, _MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH
_SWITCHES = threading.Lock()  # torch keeps them for the whole process
# In elements: of head sizes and strides, of a bias' rows, and of efficient's log-sum-exp.
_ALIGNMENT, _BIAS_ALIGNMENT, _SUMS_ALIGNMENT = 8, 16, 32


class CpuFlash:
    def forward(self, tile: Tile, needs_sums: bool) -> Tensors:
        made: Tensors = cpu_flash_attention(
            *_heads(tile), 0.0, tile.is_causal, attn_mask=tile.bias, scale=tile.scale
        )
        return made[: 1 + needs_sums]

    def backward(self, tile: Tile, gradient: Any, output: Any, sums: Any) -> Any:
        given = (gradient, *_heads(tile), output.to(gradient.dtype).contiguous(), sums)
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *given, 0.0, tile.is_causal, attn_mask=tile.bias, scale=tile.scale
        )


class Flash:
    """It takes no bias. Its causal mask ends at the last key, which a square tile cannot tell."""

    def forward(self, tile: Tile, needs_sums: bool) -> Tensors:
        made: Tensors = aten._scaled_dot_product_flash_attention(
            *_heads(tile), tile.dropout, tile.is_causal, scale=tile.scale
        )
        return made[: 1 + needs_sums]

    def backward(self, tile: Tile, gradient: Any, output: Any, sums: Any) -> Any:
        state = gradient.new_zeros(2, dtype=torch.int64)  # the generator's seed, and its offset
        if tile.dropout:
            state.narrow(0, 0, 1).fill_(tile.seed)
        lengths = (None, None, tile.query.shape[-2], tile.key.shape[-2])
        given = (gradient, *_heads(tile), output, sums.contiguous(), *lengths)
        seeds = (state.view(torch.uint64), state.new_empty((), dtype=torch.uint64))
        return aten._scaled_dot_product_flash_attention_backward(
            *given, tile.dropout, tile.is_causal, *seeds, scale=tile.scale
        )


class Efficient:
    def forward(self, tile: Tile, needs_sums: bool) -> Tensors:
        given = (*_heads(tile), _whole_bias(tile), needs_sums, tile.dropout, tile.is_causal)
        output, sums, *_ = aten._scaled_dot_product_efficient_attention(*given, scale=tile.scale)
        return [output, sums.narrow(-1, 0, output.shape[-2])] if needs_sums else [output]

    def backward(self, tile: Tile, gradient: Any, output: Any, sums: Any) -> Any:
        sums = F.pad(sums, (0, -sums.shape[-1] % _SUMS_ALIGNMENT), value=math.inf).contiguous()
        # In halves it takes the output's rows to hold all heads, as its forward leaves them.
        output = output.transpose(1, 2).contiguous().transpose(1, 2)
        seeds = (torch.tensor(n, device="cpu") for n in (tile.seed if tile.dropout else 0, 0))
        given = (gradient, *_heads(tile), _whole_bias(tile), output, sums, *seeds, tile.dropout)
        return aten._scaled_dot_product_efficient_attention_backward(
            *given, [True, True, True, False], tile.is_causal, scale=tile.scale
        )[:3]


class Cudnn:
    def forward(self, tile: Tile, needs_sums: bool) -> Tensors:
        given = (*_heads(tile), _whole_bias(tile), needs_sums, 0.0, tile.is_causal)
        output, sums, *_ = aten._scaled_dot_product_cudnn_attention(*given, scale=tile.scale)
        return [output, sums.reshape(output.shape[:-1])] if needs_sums else [output]

    def backward(self, tile: Tile, gradient: Any, output: Any, sums: Any) -> Any:
        unused = sums.new_empty((), dtype=torch.int64)
        lengths = (None, None, tile.query.shape[-2], tile.key.shape[-2])
        given = (gradient, *_heads(tile), output, sums.contiguous().unsqueeze(-1), unused, unused)
        return aten._scaled_dot_product_cudnn_attention_backward(
            *given, _whole_bias(tile), *lengths, 0.0, tile.is_causal, scale=tile.scale
        )


@dataclass(frozen=True)
class OnGpu:
    """What CUDA's kernels share: they load 16 bytes at a time, and draw from torch's generator."""

    kernel: AttentionKernel

    def forward(self, tile: Tile, needs_sums: bool) -> Tensors:
        with seeded(int(tile.seed), tile.query.device) if tile.dropout else nullcontext():
            output, *sums = self.kernel.forward(self._aligned(tile), needs_sums)
        return [output.narrow(-1, 0, tile.value.shape[-1]), *sums]

    def backward(self, tile: Tile, gradient: Any, output: Any, sums: Any) -> Tensors:
        gradient, output = _aligned(gradient), _aligned(output.to(gradient.dtype))
        made = self.kernel.backward(self._aligned(tile), gradient, output, sums)
        return [x.narrow(-1, 0, n.shape[-1]) for x, n in zip(made, _heads(tile), strict=True)]

    @staticmethod
    def _aligned(tile: Tile) -> Tile:
        query, key, value = map(_aligned, _heads(tile))
        return replace(tile, query=query, key=key, value=value)


@dataclass(frozen=True)
class Ungrouped:
    """For a kernel that needs a key head for each query head."""

    kernel: AttentionKernel

    def forward(self, tile: Tile, needs_sums: bool) -> Tensors:
        return self.kernel.forward(self._repeated(tile), needs_sums)

    def backward(self, tile: Tile, gradient: Any, output: Any, sums: Any) -> Tensors:
        of_query, *others = self.kernel.backward(self._repeated(tile), gradient, output, sums)
        groups = tile.key.shape[1], tile.query.shape[1] // tile.key.shape[1]
        return [of_query, *(x.unflatten(1, groups).sum(2) for x in others)]

    @staticmethod
    def _repeated(tile: Tile) -> Tile:
        count = tile.query.shape[1] // tile.key.shape[1]
        key, value = (x.repeat_interleave(count, 1) for x in (tile.key, tile.value))
        return replace(tile, key=key, value=value)


GPU_KERNELS = {_FLASH: OnGpu(Flash()), _EFFICIENT: OnGpu(Efficient()), _CUDNN: OnGpu(Cudnn())}


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def kernel_for(tile: Tile, is_training: bool) -> AttentionKernel:
    is_grouped = tile.query.shape[1] != tile.key.shape[1]
    # Only the stepwise kernel takes a seed for each query.
    is_usual = isinstance(tile.seed, int) and tile.dropout < 1 and tile.query.shape[-1]
    choose = _gpu_kernel if is_on_gpu(tile.query) else _cpu_kernel
    if is_usual and (kernel := choose(tile, is_training, is_grouped)):
        return kernel
    if not is_grouped:
        return Stepwise()
    return Ungrouped((is_usual and choose(tile, is_training, False)) or Stepwise())


def _cpu_kernel(tile: Tile, is_training: bool, is_grouped: bool) -> AttentionKernel | None:
    is_fit = not tile.dropout and tile.query.shape[-1] == tile.value.shape[-1]
    return CpuFlash() if is_fit and torch.backends.cuda.flash_sdp_enabled() else None


class _SdpaParams(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    device: torch.device
    has_bias: bool
    dropout: float
    is_causal: bool
    is_training: bool
    allowed: tuple[SDPBackend, ...]


def _gpu_kernel(tile: Tile, is_training: bool, is_grouped: bool) -> AttentionKernel | None:
    query, has_bias, flags = tile.query, tile.bias is not None, torch.backends.cuda
    # cuDNN builds a plan for each new shape, and a growing cache has one for each token.
    suits_cudnn = query.shape[-2] >= tile.key.shape[-2] and not (has_bias and tile.is_causal)
    is_allowed = {
        _FLASH: flags.flash_sdp_enabled(),
        _EFFICIENT: flags.mem_efficient_sdp_enabled(),
        _CUDNN: flags.cudnn_sdp_enabled() and suits_cudnn,
    }
    allowed = tuple(filter(is_allowed.get, is_allowed))
    if tile.dropout:  # the backward must draw the same mask, whatever is switched on by then
        allowed, is_training = (_FLASH, _EFFICIENT), True
    shapes = tuple(
        (batch, heads if is_grouped else query.shape[1], length, size + -size % _ALIGNMENT)
        for batch, heads, length, size in (x.shape for x in _heads(tile))
    )
    options = (has_bias, tile.dropout, tile.is_causal, is_training, allowed)
    return GPU_KERNELS.get(_torchs_choice(_SdpaParams(shapes, query.dtype, query.device, *options)))


@lru_cache(maxsize=256)
def _torchs_choice(params: _SdpaParams) -> SDPBackend:
    def probe(shape: Sequence[int], requires_grad: bool = False) -> torch.Tensor:
        row = torch.empty(shape[-1], dtype=params.dtype, device=params.device)
        return row.expand(shape).requires_grad_(requires_grad)

    allowed = sdpa_kernel([*params.allowed, _MATH], set_priority=bool(params.dropout))
    with torch.inference_mode(False), torch.enable_grad(), _SWITCHES, allowed:
        query, key, value = (probe(shape, params.is_training) for shape in params.shapes)
        bias = probe((*query.shape[:-1], key.shape[-2])) if params.has_bias else None
        given = (query, key, value, bias, params.dropout, params.is_causal)
        choice = SDPBackend(fused_sdp_choice(*given, enable_gqa=query.size(1) != key.size(1)))
    # Another thread may have switched cuDNN on meanwhile, and we give that no dropout.
    return choice if choice in params.allowed else _MATH


def _heads(tile: Tile) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return tile.query, tile.key, tile.value


def _aligned(tensor: torch.Tensor, alignment: int = _ALIGNMENT) -> torch.Tensor:
    """With zeros added to its rows, which change no product."""
    if missing := -tensor.shape[-1] % alignment:
        return F.pad(tensor, (0, missing)).contiguous()
    *steps, last = tensor.stride()
    if last == 1 and not any(n % alignment for n in (*steps, tensor.storage_offset())):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _whole_bias(tile: Tile) -> torch.Tensor | None:
    if tile.bias is None:
        return None
    count = tile.key.shape[-2]
    rows = _aligned(tile.bias.expand(-1, -1, -1, count), _BIAS_ALIGNMENT).narrow(-1, 0, count)
    return rows.expand(*tile.query.shape[:-1], count)
