"""CUDA's attention ops on CPU tensors, each with the demands and the quirks of the real one.

torch's own shape functions check every call, and decide the shapes of the results.
"""

import math
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_map_only

from shardfuse.frontend.pytorch.lowering.rules import RULES
from shardfuse.runtime.library import attention_kernels

aten = torch.ops.aten
KERNELS = ("flash", "efficient", "cudnn")


def _scores(kernel, query, key, bias, causal, scale):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.double() @ key.double().mT * scale + (0 if bias is None else bias.double())
    if causal:
        rows, columns = scores.shape[-2:]
        diagonal = columns - rows if kernel == "flash" else 0
        scores = scores.where(torch.ones(rows, columns).tril(diagonal) > 0, -math.inf)
    return scores


def _kept(shape, chance, seed):
    """By local position."""
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    return (draws >= chance).double() / (1 - chance)


def _check(kernel, given):
    query, key, bias = given["query"], given["key"], given.get("attn_bias")
    assert kernel != "efficient" or query.shape[1] == key.shape[1]
    for name in ("query", "key", "value", "out", "grad_out", "grad_out_", "attn_bias"):
        if (tensor := given.get(name)) is not None:
            *steps, last = tensor.stride()
            assert tensor.ndim == 4 and tensor.dtype is query.dtype and last == 1, name
            assert not any(n % 8 for n in (*steps, tensor.storage_offset())), name
            assert name == "attn_bias" or not tensor.shape[-1] % 8, name
    assert bias is None or bias.shape == (*query.shape[:-1], key.shape[-2])


def _forward(kernel, given, shapes):
    query, key, value = (given[name] for name in ("query", "key", "value"))
    scores = _scores(kernel, query, key, given.get("attn_bias"), given["is_causal"], given["scale"])
    sums = scores.logsumexp(-1)
    weights = torch._safe_softmax(scores, -1)
    if given["dropout_p"]:
        weights = weights * _kept(scores.shape, given["dropout_p"], torch.initial_seed())
    output = weights @ value.double().repeat_interleave(query.shape[1] // key.shape[1], 1)
    made = tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), list(shapes))
    made[0].copy_(output)
    if made[1] is not None and made[1].numel():
        made[1].flatten(2)[..., : query.shape[2]] = sums.nan_to_num(neginf=0)
    return tuple(made)


def _backward(kernel, given, shapes):
    query, key, value = (given[name] for name in ("query", "key", "value"))
    gradient, sums = given.get("grad_out", given.get("grad_out_")).double(), given["logsumexp"]
    rows = query.shape[2]
    last = {"flash": (rows,), "efficient": (math.ceil(rows / 32) * 32,), "cudnn": (rows, 1)}[kernel]
    assert sums.shape == (*query.shape[:2], *last) and sums.is_contiguous()
    assert sums.dtype is torch.float32
    scores = _scores(kernel, query, key, given.get("attn_bias"), given["is_causal"], given["scale"])
    weights, kept = (scores - sums.flatten(2)[..., :rows, None]).exp(), 1
    if given["dropout_p"]:
        seed, offset = given["philox_seed"], given["philox_offset"]
        seed, offset = seed.view(torch.int64) if kernel == "flash" else (seed, offset)
        assert offset == 0
        kept = _kept(scores.shape, given["dropout_p"], int(seed))
    groups = key.shape[1], query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(groups[1], 1) for x in (key, value))
    mean = (gradient * given["out"]).sum(-1, keepdim=True)
    of_scores = weights * (gradient @ value.mT * kept - mean) * given["scale"]
    shared = (of_scores.mT @ query.double(), (weights * kept).mT @ gradient)
    made = [of_scores @ key, *(x.unflatten(1, groups).sum(2) for x in shared)]
    return (*(x.to(query.dtype) for x in made), *shapes[3:])


def choose(query, key, value, bias, dropout, causal, enable_gqa):
    """The first kernel that is switched on, and takes these operands."""
    flags, is_half = torch.backends.cuda, query.itemsize == 2
    if flags.cudnn_sdp_enabled() and is_half:
        return SDPBackend.CUDNN_ATTENTION.value
    if flags.flash_sdp_enabled() and is_half and bias is None and key.shape == value.shape:
        return SDPBackend.FLASH_ATTENTION.value
    if flags.mem_efficient_sdp_enabled() and query.itemsize <= 4 and not enable_gqa:
        return SDPBackend.EFFICIENT_ATTENTION.value
    return SDPBackend.MATH.value


@contextmanager
def as_on_a_gpu():
    """Yields the calls: each op's name, and its arguments by name."""
    calls, rule = [], RULES["attention"]

    def stand_in(name, op):
        kernel, _, is_backward = name.partition("_")

        def run(*arguments, **named):
            given = {a.name: a.default_value for a in op._schema.arguments}
            given |= dict(zip(given, arguments, strict=False)) | named
            calls.append((name, given))
            _check(kernel, given)
            meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (arguments, named))
            return (_backward if is_backward else _forward)(kernel, given, op(*meta[0], **meta[1]))

        return run

    def on_a_gpu(at, *given):
        return rule(at, *given[:-1], True)

    attention_kernels._torchs_choice.cache_clear()
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch, "_fused_sdp_choice", choose),
        mock.patch.object(attention_kernels, "is_on_gpu", lambda tensor: True),
        mock.patch.dict(RULES, attention=on_a_gpu, attention_backward=on_a_gpu),
    ):
        for kernel in KERNELS:
            for suffix in ("", "_backward"):
                op = getattr(aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
                library.impl(op, stand_in(kernel + suffix, op), "CPU")
        yield calls
