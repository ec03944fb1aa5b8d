"""Seven programs in plain single-device PyTorch, with their arguments' shapes and shardings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import shardfuse as sf

HEAD = 64


def tp_mlp(x, up, up_bias, down, down_bias, scale, shift):
    hidden = F.gelu(F.linear(x, up, up_bias), approximate="tanh")
    return F.layer_norm(x + F.linear(hidden, down, down_bias), x.shape[-1:], scale, shift)


def attend(x, query, key, value):
    heads = (F.linear(x, w).unflatten(-1, (-1, HEAD)).transpose(0, 1) for w in (query, key, value))
    mixed = F.scaled_dot_product_attention(*(h[None] for h in heads), is_causal=True)
    return mixed[0].transpose(0, 1).flatten(1)


def rms_norm(x, scale):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * scale


def sp_block(x, first_scale, query, key, value, out, second_scale, gate, up, down):
    x = x + F.linear(attend(rms_norm(x, first_scale), query, key, value), out)
    normal = rms_norm(x, second_scale)
    return x + F.linear(F.silu(F.linear(normal, gate)) * F.linear(normal, up), down)


def vocab_xent(logits, targets):
    return F.cross_entropy(logits, targets)


def adamw(parameter, gradient, first, second):
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient.square()
    return parameter * (1 - 1e-5) - 1e-3 * first / (second.sqrt() + 1e-8), first, second


def adamw_clip(parameter, gradient, first, second):
    clip = (1.0 / (gradient.square().sum().sqrt() + 1e-6)).clamp(max=1.0)
    return adamw(parameter, gradient * clip, first, second)


def sharded_layernorm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], scale, shift)


def tiny(a, b):
    return (a + b).sum()


@dataclass(frozen=True)
class Argument:
    shape: tuple[int, ...]
    axis: int | None = None  # the sharded one
    fill: str = "normal"  # or weight, positive, or index
    below: int = 0

    def whole(self, generator: torch.Generator) -> torch.Tensor:
        if self.fill == "index":
            return torch.randint(self.below, self.shape, generator=generator)
        if self.fill == "positive":
            return torch.rand(self.shape, generator=generator) + 0.5
        scale = self.shape[-1] ** -0.5 if self.fill == "weight" else 1
        return torch.randn(self.shape, generator=generator) * scale


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]
    arguments: list[Argument]
    result_axis: int | None = None  # the sharded one, as an expert would leave it
    flops: int = 0  # of its matrix products

    def wholes(self) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [argument.whole(generator) for argument in self.arguments]

    def sharded(self, wholes: list[torch.Tensor], mesh: sf.DeviceMesh) -> list[torch.Tensor]:
        specs = (sf.P() if a.axis is None else sf.P(*[None] * a.axis, "tp") for a in self.arguments)
        return [sf.shard(whole, mesh, spec) for whole, spec in zip(wholes, specs, strict=True)]

    def check(
        self, results: list[torch.Tensor], wholes: list[torch.Tensor], dtype=torch.float64
    ) -> None:
        """Against one process."""
        exact = self.function(*(x.to(dtype) if x.is_floating_point() else x for x in wholes))
        exact = list(exact) if isinstance(exact, tuple) else [exact]
        results = [result.cpu() for result in results]
        torch.testing.assert_close(results, exact, check_dtype=False, rtol=1e-5, atol=2e-5)


def workloads(scale: float = 1.0) -> dict[str, Workload]:
    """`scale` multiplies the number of tokens, rows or parameters."""

    def scaled(count: int) -> int:
        return max(round(count * scale / 2), 1) * 2

    def weight(rows: int, columns: int, axis: int) -> Argument:
        return Argument((rows, columns), axis, "weight")

    def mlp(tokens: int) -> Workload:
        first = [Argument((scaled(tokens), 768)), weight(3072, 768, 0), Argument((3072,), 0)]
        rest = [weight(768, 3072, 1), *[Argument((768,))] * 3]
        return Workload(tp_mlp, [*first, *rest], flops=4 * scaled(tokens) * 768 * 3072)

    norm, count, tokens = Argument((768,), fill="positive"), scaled(2**24), scaled(512)
    block = [
        Argument((tokens, 768), 0),
        norm,
        *[weight(768, 768, 0)] * 3,
        weight(768, 768, 1),
        norm,
    ]
    block += [*[weight(2048, 768, 0)] * 2, weight(768, 2048, 1)]
    logits = [Argument((tokens, 32768), 1), Argument((tokens,), fill="index", below=32768)]
    moments = [*[Argument((count,), 0)] * 3, Argument((count,), 0, "positive")]
    rows = [Argument((scaled(4096), 4096), 1), *[Argument((4096,), 0)] * 2]
    return {
        "tp_mlp_decode": mlp(8),
        "tp_mlp_prefill": mlp(1024),
        "sp_block": Workload(sp_block, block, 0, 2 * tokens * 768 * (4 * 768 + tokens + 3 * 2048)),
        "vocab_xent": Workload(vocab_xent, logits),
        "adamw_clip": Workload(adamw_clip, moments, 0),
        "sharded_layernorm": Workload(sharded_layernorm, rows, 1),
        "tiny": Workload(tiny, [Argument((scaled(64), 64), 0)] * 2),
    }
