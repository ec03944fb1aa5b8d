"""Our own routines for products and attention. They are built and checked here on any processor."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse import FusionDefinition
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cpu import routines


@pytest.fixture(autouse=True)
def routines_run(monkeypatch):
    """At any size. Each test must reach one."""
    bound, real = [], routines.bound
    monkeypatch.setattr(routines, "processor", lambda: routines.Processor(True, True, True))
    monkeypatch.setattr(routines, "MIN_WORK", 4)
    monkeypatch.setattr(routines, "bound", lambda *given: bound.append(given) or real(*given))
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
    [
        *((1, 16, 1), (2, 7, 37), (3, 70, 37), (11, 131, 64), (12, 192, 9)),
        *((13, 64, 1030), (70, 130, 2101), (1031, 83, 33)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_takes_any_sizes_strides_and_threads(count, width, depth, dtype):
    """Small integers make every sum exact."""
    shapes = ([count, depth], [width, depth], [2 * width])
    rows, weight, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in shapes)
    exact = rows.double() @ weight.double().t()

    def both(ops, rows, weight, bias):
        return ops.linear(rows, weight, bias), ops.matmul(rows, ops.permute(weight, [1, 0]))

    for threads, left in zip((1, 3, 7), orders(rows), strict=True):
        torch.set_num_threads(threads)
        for right in orders(weight):
            added, plain = executed(both, left, right, bias[::2])
            assert torch.equal(plain, exact.to(dtype))
            assert torch.equal(added, (exact + bias[::2]).to(dtype))


def test_where_mkl_is_quick_only_a_few_rows_are_ours(routines_run, monkeypatch):
    monkeypatch.setattr(routines, "processor", lambda: routines.Processor(True, False, False))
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


@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.bfloat16, 2), (torch.float16, 9), (torch.bfloat16, 40)]
)
def test_parts_of_a_half_product_stay_in_float32(dtype, count):
    rows, weight = (torch.randint(-9, 10, [n, 666]).to(dtype) for n in (count, 70))

    def run(job):
        shards = (
            sf.shard(x, sf.DeviceMesh([0, 1], ["x"]), sf.P(None, "x")) for x in (rows, weight)
        )
        found = sf.compile(lambda *x: F.linear(*x))(*shards).full()
        assert torch.equal(found, F.linear(rows.double(), weight.double()).to(dtype))

    simulate(2, run)


def test_an_odd_depth_is_not_paired_with_what_lies_past_it():
    rows, weight = torch.full([2, 40, 8], math.nan, dtype=torch.bfloat16)
    rows[:, :7] = weight[:, :7] = 1
    for left, right in zip(orders(rows), orders(weight), strict=True):
        (found,) = executed(lambda ops, *x: [ops.linear(*x)], left[:, :7], right[:, :7])
        assert (found == 7).all()


def attention_and_gradients(attend, *given):
    heads = [x.detach().requires_grad_() for x in given[:3]]
    output = attend(*heads)
    return [output.detach(), *torch.autograd.grad(output, heads, given[3])]


@pytest.mark.parametrize(
    ("dtype", "causal", "group", "queries", "keys", "depth", "value_depth"),
    [
        (torch.float32, True, 2, 130, 130, 16, 16),
        (torch.float32, False, 1, 33, 200, 70, 135),
        (torch.bfloat16, True, 3, 70, 90, 64, 64),
        (torch.float16, True, 1, 200, 5, 7, 3),
    ],
)
def test_the_gradients_of_attention(
    dtype, causal, group, queries, keys, depth, value_depth, routines_run
):
    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=causal, enable_gqa=group > 1)

    sizes = [(queries, 2 * group, depth), (keys, 2, depth), (keys, 2, value_depth)]
    sizes.append((queries, 2 * group, value_depth))
    given = [torch.randn(2, *size, dtype=dtype).transpose(1, 2) for size in sizes]
    found = attention_and_gradients(sf.compile(attend), *given)
    assert {pointers for _, _, _, pointers, *_ in routines_run} == {5, 9}  # forward, backward
    expected = attention_and_gradients(attend, *(x.double() for x in given))
    for own, exact in zip(found, expected, strict=True):
        assert (own - exact).abs().max() <= max(torch.finfo(dtype).eps, 2e-6) * exact.abs().max()


def test_a_hidden_key_adds_nothing_to_a_gradient():
    """Its score would overflow."""

    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=True)

    given = list(torch.rand(4, 1, 1, 40, 8))
    given[1][..., -1, :] = 300
    found = attention_and_gradients(sf.compile(attend), *given)
    expected = attention_and_gradients(attend, *(x.double() for x in given))
    torch.testing.assert_close(found[1][..., :-1, :], expected[1][..., :-1, :].float())
    torch.testing.assert_close(found[3], expected[3].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_for_one_query(dtype, causal, monkeypatch):
    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=causal, enable_gqa=True)

    monkeypatch.setattr(routines, "MIN_WORK", 1 << 19)
    compiled = sf.compile(attend)
    for keys in (2, 37):
        sizes = [(1, 6, 20), (keys, 2, 20), (keys, 2, 35)]
        given = [torch.randn(3, *size, dtype=dtype).transpose(1, 2) for size in sizes]
        given[0][1, 4, 0, 3] = math.nan
        expected = attend(*(x.double() for x in given)).to(dtype)
        torch.testing.assert_close(compiled(*given), expected, equal_nan=True)


@pytest.mark.parametrize("ends", [[5, 5, 40, 41], [0, 0, 17, 30]])
def test_a_grouped_product_takes_any_groups_and_strides(ends):
    rows, stack, other = (
        torch.randint(-3, 4, shape).float() for shape in ([41, 19], [4, 19, 33], [41, 33])
    )
    spans, offsets = list(map(slice, [0, *ends], ends)), torch.tensor(ends)
    by_rows = torch.cat([rows[span] @ weight for span, weight in zip(spans, stack, strict=True)])
    by_depth = torch.stack([rows[span].T @ other[span] for span in spans])

    def both(ops, rows, stack, other, offsets):
        turned = ops.permute(rows, [1, 0])
        return ops.grouped_mm(rows, stack, offsets), ops.grouped_mm(turned, other, offsets)

    for given in zip(*map(orders, (rows, stack, other)), strict=True):
        first, second = executed(both, *given, offsets.int())
        assert torch.equal(first[: ends[-1]], by_rows) and not first[ends[-1] :].any()
        assert torch.equal(second, by_depth)
