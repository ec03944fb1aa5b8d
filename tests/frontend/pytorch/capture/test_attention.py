"""What reaches attention's kernels from PyTorch code: dropout, grouped heads and masks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.library.calls import LIBRARY
from tests.frontend.pytorch.ranks import captures, drawn, on_ranks
from tests.stand_in_kernels import as_on_a_gpu

aten, attend = torch.ops.aten, F.scaled_dot_product_attention
SPECS = {"whole": P(), "batch": P("x"), "heads": P(None, "x"), "ring": P(None, None, "x")}


@pytest.fixture
def calls(monkeypatch):
    """Each library call of attention: its op, the shapes of its operands, and its attrs."""
    made = []

    def noted(op, call):
        def run(inputs, attrs, wanted):
            made.append((op, [tuple(x.shape) for x in inputs], attrs))
            return call(inputs, attrs, wanted)

        return run

    for op, call in LIBRARY.items():
        if "attention" in op.name:
            monkeypatch.setitem(LIBRARY, op, noted(op, call))
    return made


def with_dropout(spec, gradient_spec, dtype, causal):
    """With the identity as values, the output shows which weights were kept."""
    mesh, count = sf.DeviceMesh(range(2), ["x"]), 16
    query, key, gradient = drawn([2, 4, count, count], [2, 2, count, count], [2, 4, count, count])
    wholes = [x.to(dtype) for x in (query / 2, key, torch.eye(count).repeat(2, 2, 1, 1))]
    shards = [sf.shard(x.requires_grad_(), mesh, spec) for x in wholes]
    compiled = sf.compile(lambda *x: attend(*x, dropout_p=0.25, is_causal=causal, enable_gqa=True))
    output = compiled(*shards)
    found = torch.autograd.grad(output, shards, sf.shard(gradient.to(dtype), mesh, gradient_spec))
    query, key, value = leaves = [x.detach().double().requires_grad_() for x in wholes]
    weights = attend(query, key, value.detach(), is_causal=causal, enable_gqa=True)
    is_kept = output.full() != 0
    expected = (weights * is_kept / 0.75) @ value.repeat_interleave(2, 1)
    torch.testing.assert_close(
        [x.full().double() for x in (output, *found)],
        [expected, *torch.autograd.grad(expected, leaves, gradient)],
        **dict.fromkeys(("atol", "rtol"), 1e-2 if dtype is torch.float16 else 1e-5),
    )
    assert 0.68 < is_kept[weights != 0].float().mean() < 0.82
    blocks = (
        is_kept[..., 8:, :8].flatten(0, 1).tolist() + is_kept[:, :, :8, :8].flatten(0, 1).tolist()
    )
    assert len(set(map(str, blocks))) == len(blocks)
    assert not torch.equal(compiled(*shards).full() != 0, is_kept)
    return is_kept


def test_dropout_on_the_cpu_is_the_same_under_any_sharding():
    masks = []
    for spec in SPECS.values():
        torch.manual_seed(0)
        masks += simulate(2, lambda _, spec=spec: with_dropout(spec, spec, torch.float32, True))
    assert all(torch.equal(mask, masks[0]) for mask in masks)


@pytest.mark.parametrize(
    ("forward", "backward", "dtype", "causal", "kernel"),
    [
        ("heads", "batch", torch.float16, True, "flash"),
        ("whole", "ring", torch.float32, False, "efficient"),
        ("ring", "heads", torch.float16, True, "flash"),
        ("ring", "whole", torch.float64, False, None),
    ],
)
def test_a_kernels_own_dropout_is_the_same_in_the_backward(
    forward, backward, dtype, causal, kernel
):
    with as_on_a_gpu() as called:
        simulate(2, lambda _: with_dropout(SPECS[forward], SPECS[backward], dtype, causal))
    assert {name.removesuffix("_backward") for name, _ in called} == {kernel} - {None}


def test_dropout_outlasts_a_thread_that_switches_cudnn_on(monkeypatch):
    cudnn = SDPBackend.CUDNN_ATTENTION.value
    monkeypatch.setattr("tests.stand_in_kernels.choose", lambda *_, **__: cudnn)
    with as_on_a_gpu() as called:
        simulate(2, lambda _: with_dropout(SPECS["heads"], SPECS["heads"], torch.float16, True))
    assert not called


def repeated(heads):
    batch, count, length, size = heads.shape
    return heads[:, :, None].expand(batch, count, 3, length, size).reshape(batch, -1, length, size)


@pytest.mark.parametrize(
    ("spec", "key_heads", "held"),
    [("heads", 4, (2, 1)), ("ring", 2, (2, 1)), ("heads", 3, None), ("batch", 1, (1, 1))],
)
def test_grouped_keys_are_not_copied_and_the_forward_runs_once(spec, key_heads, held, calls):
    *wholes, gradient = drawn(*([2, key_heads * n, 6, 4] for n in (3, 1, 1, 3)))
    expected = attend(*(x.requires_grad_() for x in wholes), is_causal=True, enable_gqa=True)
    expected = [expected, *torch.autograd.grad(expected, wholes, gradient)]

    def run(_):
        mesh = sf.DeviceMesh(range(2), ["x"])
        shards = [sf.shard(x, mesh, SPECS[spec]) for x in wholes]
        output = sf.compile(
            lambda q, k, v: attend(q, repeated(k.neg().neg()), repeated(v), is_causal=True)
        )(*shards)
        found = torch.autograd.grad(output, shards, sf.shard(gradient, mesh, SPECS[spec]))
        torch.testing.assert_close([x.full() for x in (output, *found)], expected)

    simulate(2, run)
    backward = [shapes for op, shapes, _ in calls if "backward" in op.name]
    assert len(calls) == 2 * len(backward) and {len(shapes) for shapes in backward} == {6}
    assert held is None or {shapes[1][1:3] for _, shapes, _ in calls} == {held}


def lower(count):
    return torch.arange(count)[:, None] >= torch.arange(count)


def additive(count, low):
    return torch.full((count, count), low, dtype=torch.float64).triu(1)


def padded(count, kept):
    return lower(count) & kept.bool()[:, None, None, :]


def packed(count, positions):
    documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return (lower(count) & (documents[:, :, None] == documents[:, None, :]))[:, None]


def window(count, width):
    return lower(count) & (torch.arange(count)[:, None] - width < torch.arange(count))


ONES, PADS = torch.ones(2, 6, dtype=torch.int64), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
FLAG, ROW, WHOLE = (True, 0), (True, 1), (False, 6)


@pytest.mark.parametrize(
    ("make", "given", "form"),
    [
        (lambda n, _: torch.ones(n, n).tril().bool(), None, FLAG),
        (lambda n, _: torch.zeros(n, n).masked_fill(~lower(n), -math.inf), None, FLAG),
        (additive, torch.finfo(torch.float32).min, FLAG),
        (additive, -4.0, WHOLE),
        (lambda n, _: torch.ones(n, n).tril(1).bool(), None, WHOLE),
        (lambda n, _: torch.ones(n, n).tril(-1).bool(), None, WHOLE),
        (lambda n, _: lower(n).T, None, WHOLE),
        (lambda n, _: lower(n).double(), None, WHOLE),
        (lambda n, _: lower(n) | (torch.arange(n) == 3), None, WHOLE),
        (window, 6, FLAG),
        (window, 5, WHOLE),
        (padded, ONES, FLAG),
        (padded, PADS, ROW),
        (lambda n, kept: torch.where(padded(n, kept), 0.0, -1e38), PADS, WHOLE),
        (lambda n, kept: lower(n) & kept.bool()[:, None, :, None], PADS, WHOLE),
        (lambda n, kept: kept.bool()[:, None, None].expand(-1, -1, n, -1), PADS, (False, 1)),
        (packed, ONES.cumsum(1) + 4, FLAG),
        (packed, ONES.cumsum(1) % 4, WHOLE),
    ],
)
def test_a_mask_that_is_provably_causal_becomes_the_flag(make, given, form, calls):
    def masked(x, given):
        return attend(x, x, x, make(x.shape[-2], given))

    (x,) = drawn([2, 3, 6, 4])
    torch.testing.assert_close(sf.compile(masked)(x, given), masked(x, given))
    ((_, shapes, attrs),) = calls
    assert (attrs.causal, shapes[3][-2] if shapes[3:] else 0) == form


def test_what_was_assumed_of_a_mask_is_tested_at_each_call():
    def masked(x, kept):
        return attend(x, x, x, padded(x.shape[-2], kept) & window(x.shape[-2], 8))

    compiled, kept = sf.compile(masked), ONES.clone()
    (x,) = drawn([2, 3, 12, 4])
    for first in (1, 1, 1, 0, 0, 1):
        kept.data[0, 1] = first
        torch.testing.assert_close(compiled(x[:, :, :6], kept), masked(x[:, :, :6], kept))
    assert captures(compiled) == 2
    longer = ONES.repeat(1, 2)
    torch.testing.assert_close(compiled(x, longer), masked(x, longer))


@pytest.mark.parametrize("named", [{"use_cache": False}, {"attention_mask": ONES}])
def test_a_llama_passes_the_flag_and_its_own_key_heads(named, calls):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 1}
    model = LlamaModel(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)).double()
    with torch.no_grad():
        expected = model(PADS, **named).last_hidden_state
        found = sf.compile(model)(PADS, **named).last_hidden_state
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    ((_, shapes, attrs),) = calls
    assert attrs.causal and shapes == [(2, 2, 2, 6, 4), (2, 2, 1, 6, 4), (2, 2, 1, 6, 4)]


def test_multihead_attention_runs_on_shards(calls, monkeypatch):
    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)  # as in torch 2.11
    layer = nn.MultiheadAttention(8, 2, batch_first=True, dtype=torch.float64)
    (x,) = drawn([4, 5, 8])

    def loss(x):
        return layer(x, x, x, need_weights=False)[0].square().sum()

    expected = torch.autograd.grad(loss(x.requires_grad_()), x)

    @on_ranks(2)
    def run():
        shard = sf.shard(x, sf.DeviceMesh(range(2), ["x"]), P("x"))
        (found,) = torch.autograd.grad(sf.compile(loss)(shard), shard)
        torch.testing.assert_close((found.full(),), expected)

    run()
    assert [shapes[0][0] for _, shapes, _ in calls] == [2] * 4


BY_NAME = {
    "flash": lambda *x, **named: aten._scaled_dot_product_flash_attention(*x, **named),
    "efficient": lambda *x, **named: aten._scaled_dot_product_efficient_attention(
        *x, None, True, **named
    ),
    "cudnn": lambda *x, **named: aten._scaled_dot_product_cudnn_attention(*x, None, True, **named),
}


@pytest.mark.parametrize("kernel", BY_NAME)
@on_ranks(2)
def test_cudas_ops_called_by_name_run_on_shards(kernel):
    query, key, gradient = drawn(*[[1, 2, 8, 8]] * 3, dtype=torch.float32)
    wholes = [x.requires_grad_() for x in (query, key, torch.eye(8).repeat(1, 2, 1, 1))]
    mesh = sf.DeviceMesh(range(2), ["x"])
    shards = [sf.shard(x, mesh, SPECS["heads"]) for x in wholes]

    @sf.compile
    def compiled(query, key, value):
        assert query.shape == key.shape
        return BY_NAME[kernel](query, key, value, dropout_p=0.5, is_causal=True)[0]

    assert not compiled.explain(*shards).collectives
    output = compiled(*shards)
    found = torch.autograd.grad(output, shards, sf.shard(gradient, mesh, SPECS["heads"]))
    weights = attend(query, key, wholes[2].detach(), is_causal=True)
    expected = (weights * (output.full() != 0) * 2) @ wholes[2]
    torch.testing.assert_close(
        [x.full() for x in (output, *found)],
        [expected, *torch.autograd.grad(expected, wholes, gradient)],
    )


def test_attention_inside_a_checkpoint():
    def loss(x):
        return (
            checkpoint(lambda y: attend(y, y * 2, y, lower(5)), x, use_reentrant=False)
            .square()
            .sum()
        )

    (x,) = drawn([2, 2, 5, 4])
    found = [torch.autograd.grad(f(x.requires_grad_()), x) for f in (loss, sf.compile(loss))]
    torch.testing.assert_close(*found)
