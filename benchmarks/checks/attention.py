"""Attention through each of torch's kernels, forward and backward, against its formula."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardfuse as sf
from benchmarks.checks import random_tensors, whole_job
from benchmarks.checks.comparing import (
    assert_as_exact_as_eager,
    for_each,
    whole,
    widened,
    with_gradients,
)
from benchmarks.checks.observing import never_waiting, ops_run_by

BATCH, HEADS = 2, 4
DROPOUT = 0.25


@dataclass(frozen=True)
class Case:
    """The lengths are a GPU's, where they span several of a kernel's blocks."""

    queries: int = 512
    keys: int = 512
    key_heads: int = HEADS
    size: int = 64
    is_causal: bool = False
    mask: str | None = None
    dtype: torch.dtype = torch.bfloat16

    def operands(self, device):
        """The query, key and value by name, the mask, and a gradient for the output."""
        queries, keys = self.queries, self.keys
        if device.type == "cpu":
            queries, keys = queries // 8 + 1, keys // 8 + 1
        of_queries = BATCH, HEADS, queries, self.size
        of_keys = BATCH, self.key_heads, keys, self.size
        shapes = (of_queries, of_keys, of_keys, of_queries, (1, HEADS, queries, keys))
        query, key, value, gradient, bias = random_tensors(device, self.dtype, *shapes)
        lengths = torch.tensor([keys, keys // 3], device=device).view(BATCH, 1, 1, 1)
        masks = {
            None: None,
            "padding": torch.arange(keys, device=device) < lengths,
            "bias": bias,
            "scattered": bias[0, 0] > -1,
        }
        return {"query": query, "key": key, "value": value}, masks[self.mask], gradient

    def attend(self, query, key, value, mask, dropout=0.0):
        options = {"is_causal": self.is_causal, "enable_gqa": self.key_heads != HEADS}
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, **options)

    def weights(self, query, key, mask):
        scores = query @ self._for_each_head(key).mT / math.sqrt(self.size)
        if self.is_causal:
            scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        return scores.softmax(-1)

    def formula(self, query, key, value, mask, factors=1.0):
        weights = self.weights(query, key, mask) * factors
        return weights.to(value.dtype) @ self._for_each_head(value)

    def _for_each_head(self, tensor):
        return tensor.repeat_interleave(HEADS // self.key_heads, 1)


CASES = {
    "plain": Case(),
    "causal": Case(is_causal=True),
    "grouped": Case(key_heads=2, is_causal=True),
    "odd sizes": Case(203, 203, size=36, is_causal=True),
    "fewer queries": Case(queries=200, is_causal=True),
    "fewer keys": Case(keys=200, is_causal=True),
    "one query": Case(1, 333, key_heads=2),
    "padding": Case(keys=333, key_heads=2, mask="padding"),
    "bias": Case(203, 333, mask="bias"),
    "scattered": Case(mask="scattered"),
    "float16": Case(is_causal=True, dtype=torch.float16),
    "float32": Case(is_causal=True, dtype=torch.float32),
}
# Each kernel, and the cases that it must be the one to run.
KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, {"plain", "causal", "grouped", "odd sizes", "float16"}),
    "efficient": (
        SDPBackend.EFFICIENT_ATTENTION,
        {"plain", "causal", "padding", "bias", "float32"},
    ),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, {"plain", "causal"}),
}


def _sharded(inputs):
    """On several ranks, the keys go round a ring."""
    return {name: sf.shard(x, whole_job(), sf.P(None, None, "x")) for name, x in inputs.items()}


def _values(device, case):
    """Returns the error, and the ops that a warm call runs."""
    inputs, mask, gradient = case.operands(device)
    compiled = partial(sf.compile(case.attend), mask=mask)
    run = partial(with_gradients, compiled, _sharded(inputs), gradient)
    formula = partial(case.formula, mask=mask)
    eager, exact = (with_gradients(formula, x, gradient) for x in (inputs, widened(inputs)))
    return assert_as_exact_as_eager(run(), eager, exact, case.dtype), ops_run_by(run)


def kernel(name, device):
    backend, needed = KERNELS[name]
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        results = for_each(CASES, partial(_values, device))
    forward = f"_scaled_dot_product_{name}_attention"
    served = {
        case for case, (_, ops) in results.items() if {forward, f"{forward}_backward"} <= {*ops}
    }
    if device.type == "cuda":
        assert needed <= served, f"the values are right, but it did not run {needed - served}"
    worst = max(error for error, _ in results.values())
    return f"{len(CASES)} cases within {worst:.1e}; this kernel ran {len(served)}"


def ring(device):
    cases = {name: CASES[name] for name in ("plain", "grouped", "odd sizes", "padding")}
    worst = max(error for error, _ in for_each(cases, partial(_values, device)).values())
    return f"{len(cases)} cases within {worst:.1e}"


def dropout(device):
    cases = {name: CASES[name] for name in ("plain", "grouped", "padding")}
    worst = max(for_each(cases, partial(_dropout, device)).values())
    return f"{len(cases)} cases drop {DROPOUT:.0%}; with those masks, within {worst:.1e}"


def _dropout(device, case):
    """Reads the mask off the output, and holds the output and the gradients to that same mask."""
    inputs, mask, gradient = case.operands(device)
    compiled = sf.compile(partial(case.attend, dropout=DROPOUT))

    def run(seed, value):
        torch.manual_seed(seed)
        given = _sharded(inputs | {"value": value})
        return with_gradients(partial(compiled, mask=mask), given, gradient)

    def kept(seed):
        """Columns of the identity, as values, give the weights themselves."""
        value = inputs["value"]
        keys = value.shape[-2]
        identity = torch.eye(keys, keys + -keys % case.size, dtype=value.dtype, device=device)
        windows = (x.expand_as(value).contiguous() for x in identity.split(case.size, 1))
        return torch.cat([run(seed, x)["output"] != 0 for x in windows], -1)[..., :keys]

    first, second = kept(0), kept(1)
    seen = case.weights(inputs["query"].float(), inputs["key"].float(), mask) > 0
    _assert_share("weights are dropped", ~first[seen], DROPOUT)
    by_chance = DROPOUT**2 + (1 - DROPOUT) ** 2
    _assert_share("draws of two seeds agree", (first == second)[seen], by_chance)
    for axis, length in enumerate(first.shape):
        for shift in {1, length // 2}:  # neighbours, and the same place on another rank
            count = length - shift
            agree = first.narrow(axis, shift, count) == first.narrow(axis, 0, count)
            agree = agree[seen.narrow(axis, shift, count) & seen.narrow(axis, 0, count)]
            _assert_share(f"draws {shift} apart on axis {axis} agree", agree, by_chance)
    formula = partial(case.formula, mask=mask, factors=first / (1 - DROPOUT))
    eager, exact = (with_gradients(formula, x, gradient) for x in (inputs, widened(inputs)))
    return assert_as_exact_as_eager(run(0, inputs["value"]), eager, exact, case.dtype)


def _assert_share(what, events, expected):
    share = events.float().mean().item()
    deviation = math.sqrt(expected * (1 - expected) / len(events))
    assert abs(share - expected) < 6 * deviation, f"{share:.3f} of {what}, not {expected:.3f}"


def without_waiting(device):
    """With random numbers, and at a length that it has not seen."""
    case = CASES["grouped"]
    inputs, _, _ = case.operands(device)

    @sf.compile
    def loss(*heads):
        return F.dropout(case.attend(*heads, None, DROPOUT), DROPOUT).float().square().mean()

    def step(leaves):
        whole(loss(*leaves)).backward()

    def leaves_of(length):
        shards = _sharded({name: x[:, :, :length] for name, x in inputs.items()})
        return [x.requires_grad_() for x in shards.values()]

    *warming, new = map(leaves_of, (32, 48, 48, 64))
    for leaves in warming:
        step(leaves)
    with never_waiting(device):
        step(warming[-1])
        step(new)
    assert all(whole(x.grad).isfinite().all() for x in new)
    return "two warm steps with dropout"
