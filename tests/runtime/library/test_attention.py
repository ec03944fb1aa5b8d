"""The library calls for attention, by every kernel, against the formula."""

import math
import random
from contextlib import ExitStack

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardfuse.ir import ops
from shardfuse.ir.ops.attrs import AttentionAttrs
from shardfuse.runtime.library.calls import LIBRARY
from tests.frontend.pytorch.ranks import drawn
from tests.stand_in_kernels import KERNELS, as_on_a_gpu

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "cpu": SDPBackend.FLASH_ATTENTION,
    "stepwise": SDPBackend.MATH,
}


def exact(query, key, value, gradient, mask, diagonal):
    heads = [x.double().requires_grad_() for x in (query, key, value)]
    scores = heads[0] @ heads[1].mT * query.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if diagonal is not None:
        scores = scores.where(torch.ones(scores.shape[-2:]).tril(diagonal) > 0, -math.inf)
    output = torch._safe_softmax(scores, -1) @ heads[2]
    return [output, scores.logsumexp(-1), *torch.autograd.grad(output, heads, gradient.double())]


def random_case(choose, dtype):
    batch = choose.choice([(), (3,), (2, 3), (2, 1, 3), (2, 2, 3), (0, 2), (2, 2, 2, 2)])
    shared = (*batch[:-1], 1) if len(batch) > 1 and choose.random() < 0.5 else batch
    queries, keys = (choose.choice([1, 1, 5, 9, 9, 0, 131]) for _ in range(2))
    depth = choose.choice([8, 5])
    width = choose.choice([depth, depth, 3])
    shapes = (*batch, queries, depth), (*shared, keys, depth), (*shared, width, keys)
    scores = [choose.choice([1, n]) for n in (*batch, queries, keys)]
    query, key, value, gradient, bias = drawn(
        *shapes, (*batch, queries, width), scores, dtype=dtype
    )
    mask = choose.choice([None, None, bias, bias > -0.3])
    return query, key, value.mT, gradient, mask, choose.choice([None, None, 0, 0, -3, 2, 200, -200])


@pytest.mark.parametrize("kernel", BACKENDS)
def test_any_rank_size_mask_and_diagonal(kernel):
    choose, is_fused = random.Random(kernel), kernel in KERNELS
    dtype, tolerance = (torch.float16, 8e-3) if is_fused else (torch.float64, 1e-12)
    with ExitStack() as stack:
        calls = stack.enter_context(as_on_a_gpu()) if is_fused else []
        stack.enter_context(sdpa_kernel(BACKENDS[kernel]))
        for _ in range(120):
            *heads, gradient, mask, diagonal = case = random_case(choose, dtype)
            masks = [] if mask is None else [mask]
            attrs = AttentionAttrs(causal=diagonal is not None, diagonal=diagonal or 0)
            forward = LIBRARY[ops.ATTENTION_BLOCK]([*heads, *masks], attrs, 2)
            saved = forward if choose.random() < 0.8 else []
            found = LIBRARY[ops.ATTENTION_BACKWARD]([*heads, gradient, *saved, *masks], attrs, 3)
            alone = LIBRARY[ops.ATTENTION]([*heads, *masks], attrs, 1)
            expected = exact(*case)
            torch.testing.assert_close(
                [x.double() for x in (*forward, *found, *alone)],
                [*expected, expected[0]],
                atol=tolerance,
                rtol=tolerance,
            )
    assert {name for name, _ in calls} == ({kernel, f"{kernel}_backward"} if is_fused else set())


def test_a_growing_cache_is_kept_from_cudnn_and_its_keys_are_read_once():
    query, key = drawn([1, 2, 4, 1, 8], [1, 2, 1, 30, 8], dtype=torch.float16)
    with as_on_a_gpu() as calls:
        LIBRARY[ops.ATTENTION]([query, key, key], AttentionAttrs(), 1)
    ((name, given),) = calls
    assert name == "flash" and given["query"].shape == (1, 2, 4, 8)
    assert given["key"].data_ptr() == key.data_ptr()


def test_dropped_weights_are_as_many_as_asked_and_independent():
    count, chance = 512, 0.3
    zeros, seeds = (
        torch.zeros(2, count, 1),
        torch.randint(2**63 - 1, (2, count), generator=torch.Generator().manual_seed(0)),
    )
    inputs = [zeros, zeros, torch.eye(count).expand(2, -1, -1), seeds]
    (output,) = LIBRARY[ops.ATTENTION](inputs, AttentionAttrs(dropout=chance), 1)
    assert output.unique().tolist() == pytest.approx([0, 1 / count / (1 - chance)])
    centred = ((output == 0).flatten(0, 1).double() - chance) / (chance * (1 - chance)) ** 0.5
    assert centred.mean().abs() < 5 / centred.numel() ** 0.5
    for lines in (centred, centred.T):  # no two queries, and no two keys, go together
        products = (lines @ lines.T).fill_diagonal_(0) / lines.shape[1] ** 0.5
        assert products.abs().max() < 6.5 and 0.97 < products.std() < 1.03
