"""A sharded product of halves is rounded once, and what is gathered travels as halves."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from shardfuse.multidevice.scheduling import half_gathers
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import kinds
from tests.schedules import backward_plan

P, exhaustive = sf.P, pytest.mark.exhaustive
BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32
MESH = sf.DeviceMesh(range(4), ["x"])
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(half_gathers, "LARGEST_WHOLE_BYTES", 0)


def integers(*shapes, dtype=BFLOAT16):
    """Their products' sums are exact in float32, and too long for a half."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-30, 31, shape, generator=generator).to(dtype) for shape in shapes]


def once_rounded(function, *wholes):
    widened = (x.double() if x.is_floating_point() else x for x in wholes)
    return function(*widened).to(wholes[0].dtype)


def run(function, wholes, specs, mesh=MESH, **options):
    """Returns the whole result, and the kind, the type and the bytes of each of rank 0's posts."""

    def on_rank(job):
        posts, post = [], job.post

        def noted(collective, send, receive):
            posts.append((collective.kind, receive.dtype, max(send.nbytes, receive.nbytes)))
            return post(collective, send, receive)

        shards = [sf.shard(x, mesh, spec) for x, spec in zip(wholes, specs, strict=True)]
        job.post = noted
        result = sf.compile(function, **options)(*shards)
        job.post = post
        return result.full(), posts

    return simulate(mesh.size, on_rank)[0]


def carried(posts):
    return {(kind, dtype) for kind, dtype, _ in posts}


def grouped(left, right, ends):
    """torch has no grouped product of doubles."""
    if left.dtype is torch.float64:
        left, right = left.float(), right.float()
    return F.grouped_mm(left, right, offs=ends)


ROW_PARALLEL = P(None, "x"), P(None, "x"), P()
SPLIT = {("reduce_scatter", FLOAT32), ("all_gather", BFLOAT16)}


@pytest.mark.parametrize("dtype", [BFLOAT16, pytest.param(torch.float16, marks=exhaustive)])
def test_a_few_rows_are_one_all_reduce_and_round_after_the_bias(dtype):
    wholes = integers([3, 250], [24, 250], [24], dtype=dtype)
    found, posts = run(F.linear, wholes, ROW_PARALLEL)
    assert_equal(found, once_rounded(F.linear, *wholes))
    assert posts == [("all_reduce", FLOAT32, 3 * 24 * 4)]


def test_a_large_sum_is_gathered_as_halves():
    wholes = integers([1024, 64], [512, 64], [512])
    found, posts = run(F.linear, wholes, ROW_PARALLEL)
    assert_equal(found, once_rounded(F.linear, *wholes))
    assert posts == [("reduce_scatter", FLOAT32, 2 << 20), ("all_gather", BFLOAT16, 1 << 20)]


def test_the_choice_follows_the_size():
    def on_rank(job):
        compiled, found = sf.compile(F.linear), []
        for rows in (2, 1024, 3, 2048):
            wholes = (torch.empty(n, 64, dtype=BFLOAT16, device="meta") for n in (rows, 512))
            found += kinds(compiled.explain(*(sf.shard(x, MESH, P(None, "x")) for x in wholes)))
        return found

    assert simulate(4, on_rank)[0] == ["all_reduce", "reduce_scatter", "all_gather"] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"overlap": 3}, SPLIT),
        ({"overlap": "ring"}, {("send_recv", FLOAT32), ("all_gather", BFLOAT16)}),
        pytest.param({"microbatches": 2}, SPLIT, marks=exhaustive),
    ],
)
def test_chunks_and_rings(any_size_pays, options, expected):
    wholes = integers([101, 64], [24, 64], [24])
    found, posts = run(F.linear, wholes, ROW_PARALLEL, **options)
    assert_equal(found, once_rounded(F.linear, *wholes))
    assert carried(posts) == expected


def test_batched_and_grouped_products(any_size_pays):
    wholes = integers([2, 5, 64], [2, 64, 8])
    found, posts = run(torch.matmul, wholes, (P(None, None, "x"), P(None, "x")))
    assert_equal(found, once_rounded(torch.matmul, *wholes))
    assert carried(posts) == SPLIT
    wholes = *integers([9, 64], [3, 64, 8]), torch.tensor([2, 2, 9]).int()
    found, posts = run(grouped, wholes, (P(None, "x"), P(None, "x"), P()))
    assert_equal(found, once_rounded(grouped, *wholes))
    assert carried(posts) == SPLIT


@exhaustive
def test_experts_whose_contracted_axis_is_sharded(any_size_pays):
    mesh = sf.DeviceMesh([[0, 1], [2, 3]], ["ep", "tp"])
    wholes = *integers([9, 64], [4, 64, 8]), torch.tensor([2, 2, 3, 9]).int()
    found, posts = run(grouped, wholes, (P("ep", "tp"), P("ep", "tp"), P()), mesh)
    assert_equal(found, once_rounded(grouped, *wholes))
    assert carried(posts) > SPLIT


@exhaustive
@pytest.mark.parametrize("specs", [(P("a", "b"), P(None, "b")), (P(None, ("a", "b")),) * 2])
def test_beside_and_over_two_mesh_axes(any_size_pays, specs):
    wholes, mesh = integers([37, 64], [24, 64], [24]), sf.DeviceMesh([[0, 1], [2, 3]], ["a", "b"])
    found, posts = run(F.linear, wholes, (*specs, P()), mesh)
    assert_equal(found, once_rounded(F.linear, *wholes))
    assert carried(posts) == SPLIT


@pytest.mark.parametrize(
    ("partial_dtype", "expected"), [(FLOAT32, SPLIT), (BFLOAT16, {("all_reduce", BFLOAT16)})]
)
def test_two_products_that_are_added_share_their_collectives(
    any_size_pays, partial_dtype, expected
):
    def both(x, first, second):
        return F.linear(x, first) + F.linear(x, second)

    wholes = integers([32, 64], [24, 64], [24, 64])
    found, posts = run(both, wholes, [P(None, "x")] * 3, partial_dtype=partial_dtype)
    assert carried(posts) == expected and len(posts) == len(expected)
    assert torch.equal(found, once_rounded(both, *wholes)) == (partial_dtype is FLOAT32)


@pytest.mark.parametrize("options", [{}, pytest.param({"overlap": "ring"}, marks=exhaustive)])
@pytest.mark.parametrize("dtype", [BFLOAT16, pytest.param(torch.float16, marks=exhaustive)])
def test_partial_dtype_rounds_each_ranks_part(dtype, options):
    x, weight = integers([8, 64], [24, 64], dtype=dtype)
    mesh, specs = sf.DeviceMesh([0, 1], ["x"]), ROW_PARALLEL[:2]
    found, posts = run(F.linear, (x, weight), specs, mesh, partial_dtype=BFLOAT16, **options)
    shares = zip(x.float().chunk(2, 1), weight.float().chunk(2, 1), strict=True)
    assert_equal(found, sum(F.linear(*share).bfloat16() for share in shares).to(dtype))
    assert {dtype for _, dtype in carried(posts)} == {BFLOAT16}


def test_partial_dtype_leaves_reductions_and_float32_products_alone():
    wholes = integers([8, 64], [24, 64], dtype=FLOAT32)
    for function, given in ((F.linear, wholes), (lambda x: x.sum(1), integers([8, 64]))):
        found, posts = run(function, given, ROW_PARALLEL[: len(given)], partial_dtype=BFLOAT16)
        assert_equal(found, once_rounded(function, *given))
        assert carried(posts) == {("all_reduce", FLOAT32)}


class Weighted(nn.Linear):
    def forward(self, x, gradient):
        return (super().forward(x).float() * gradient).sum()


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ({"weight": P("x")}, {}),
        ({}, {"in_specs": P("x"), "microbatches": 2}),
        pytest.param({}, {"in_specs": P("x")}, marks=exhaustive),
        pytest.param({"weight": P("x")}, {"in_specs": P("x")}, marks=exhaustive),
    ],
)
def test_gradients_are_rounded_once(any_size_pays, plan, options):
    x, weight, gradient = integers([64, 16], [48, 16], [64, 48])
    model = Weighted(16, 48, bias=False)
    model.weight = nn.Parameter(weight)

    def on_rank(job):
        parallel, own = sf.parallelize(model, MESH, plan, **options), x.clone().requires_grad_()
        parallel(own, gradient.float()).backward()
        assert_equal(own.grad, once_rounded(torch.mm, gradient, weight))
        assert_equal(parallel.weight.grad.full(), once_rounded(torch.mm, gradient.t(), x))

    simulate(4, on_rank)


def test_parallelize_takes_partial_dtype_for_the_backward_too():
    model, (x,) = nn.Linear(16, 48, bias=False).bfloat16(), integers([64, 16])

    def on_rank(job):
        parallel = sf.parallelize(model, MESH, {"weight": P("x")}, partial_dtype=BFLOAT16)
        (result := parallel(x.clone().requires_grad_())).backward(torch.ones_like(result))
        return [(c.kind, c.nbytes) for c in backward_plan(result).collectives]

    assert simulate(4, on_rank)[0] == [("all_reduce", 64 * 16 * 2)]


def test_gradients_travel_while_later_ones_are_computed(any_size_pays):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4))).bfloat16()

    def on_rank(job):
        parallel = sf.parallelize(model, MESH, {}, in_specs=P("x"))
        (result := parallel(*integers([16, 8]))).backward(torch.ones_like(result))
        return backward_plan(result)

    plan = simulate(4, on_rank)[0]
    steps = [getattr(step, "kind", None) or getattr(step, "op", "kernel") for step in plan.steps]
    before_last_product = steps[: len(steps) - steps[::-1].index("linear")]
    assert before_last_product.count("reduce_scatter") == 3, plan
    assert before_last_product.count("all_gather") == 2, plan
