"""Our own float32 routines. They are built and checked here on any processor."""

import math

import pytest
import torch
import torch.nn.functional as F

from shardfuse import FusionDefinition
from shardfuse.runtime.cpu import matrices


@pytest.fixture(autouse=True)
def routines_run(monkeypatch):
    """At any size. Each test must reach one."""
    bound, real = [], matrices._bound
    monkeypatch.setattr(matrices, "has_wide_vectors", lambda: True)
    monkeypatch.setattr(matrices, "is_mkl_slow", lambda: True)
    monkeypatch.setattr(matrices, "_MIN_WORK", 4)
    monkeypatch.setattr(matrices, "_bound", lambda *given: bound.append(given) or real(*given))
    threads = torch.get_num_threads()
    yield bound
    torch.set_num_threads(threads)
    assert bound


def executed(define, *inputs):
    with FusionDefinition() as fd:
        for output in define(fd.ops, *map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    return fd.execute(inputs)


def orders(matrix):
    return matrix, matrix.mT.contiguous().mT, torch.stack([matrix, matrix + 1], -1)[..., 0]


@pytest.mark.parametrize(
    ("count", "width", "depth"),
    [(1, 16, 1), (3, 70, 37), (11, 131, 64), (12, 192, 9), (13, 64, 1030), (1031, 83, 33)],
)
def test_a_product_takes_any_sizes_strides_and_threads(count, width, depth):
    """Small integers make every sum exact."""
    shapes = ([count, depth], [width, depth], [2 * width])
    rows, weight, bias = (torch.randint(-3, 4, shape).float() for shape in shapes)

    def both(ops, rows, weight, bias):
        return ops.linear(rows, weight, bias), ops.matmul(rows, ops.permute(weight, [1, 0]))

    for threads, left in zip((1, 3, 7), orders(rows), strict=True):
        torch.set_num_threads(threads)
        for right in orders(weight):
            added, plain = executed(both, left, right, bias[::2])
            assert torch.equal(plain, rows @ weight.t()) and torch.equal(added, plain + bias[::2])


def test_where_mkl_is_quick_only_a_few_rows_are_ours(routines_run, monkeypatch):
    monkeypatch.setattr(matrices, "is_mkl_slow", lambda: False)
    for count in (1, 8, 64):
        rows, weight = torch.randn(count, 20), torch.randn(32, 20)
        (found,) = executed(lambda ops, *given: [ops.linear(*given)], rows, weight)
        torch.testing.assert_close(found, F.linear(rows, weight))
    assert {sizes[0] for _, sizes, *_ in routines_run} == {8}


def test_rows_that_no_one_stride_reaches():
    rows, weight = torch.randn(5, 7, 20).transpose(0, 1), torch.randn(32, 20)
    (found,) = executed(lambda ops, *given: [ops.linear(*given)], rows, weight)
    torch.testing.assert_close(found, F.linear(rows, weight))


@pytest.mark.parametrize("count", [9, 200])
def test_threads_do_not_change_a_products_bits(count):
    given, found = (torch.randn(count, 333), torch.randn(200, 333)), []
    for threads in (1, 2, 9):
        torch.set_num_threads(threads)
        found += executed(lambda ops, *given: [ops.linear(*given)], *given)
    assert all(torch.equal(found[0], other) for other in found)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "depth", "value_depth"),
    [((2, 3), 130, 130, 16, 16), ((2,), 33, 200, 7, 35), ((), 200, 1, 64, 3)],
)
def test_attention(heads, queries, keys, depth, value_depth, causal):
    shapes = ((queries, depth), (keys, depth), (keys, value_depth))
    query, key, value = (torch.randn(rows, *heads, n).movedim(0, -2) for rows, n in shapes)
    scores = query.double() @ key.double().mT * 0.3
    if causal:
        scores = scores.where(torch.ones(queries, keys).tril() > 0, -math.inf)
    expected = [scores.softmax(-1) @ value.double(), scores.logsumexp(-1)]
    for key, value in zip(orders(key), orders(value), strict=True):  # noqa: B020
        found = executed(
            lambda ops, *x: ops.sdpfa_fwd(*x, is_causal=causal, scale=0.3)[:2], query, key, value
        )
        torch.testing.assert_close(found, [x.float() for x in expected])


def test_attention_keeps_a_nan_to_its_query():
    query, key, value = torch.randn(3, 40, 8)
    query[7, 3] = math.nan
    (found,) = executed(lambda ops, *x: ops.sdpfa_fwd(*x)[:1], query, key, value)
    assert found[7].isnan().all() and found.isnan().sum() == 8
