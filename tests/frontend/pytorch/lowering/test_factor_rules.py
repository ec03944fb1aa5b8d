"""Ops that treat each entry of a batch by itself leave it sharded, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse.errors import OptionError, ShardfuseError
from tests.frontend.pytorch.one_device import whole
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks

TRIO = sf.DeviceMesh(range(3), ["x"])  # 4 rows leave the last rank none
EYE = 4 * torch.eye(3, dtype=torch.float64)
linalg = torch.linalg


def definite(x):
    return x @ x.mT + EYE


# With the shape of one entry of the batch.
IN_KERNELS = {
    "hypot": (lambda x: torch.fmax(torch.hypot(x, x.cos()), 3 * x), [3]),
    "fmin": (lambda x: torch.fmin(x.where(x > 0, torch.nan), x.flip(1).sin()), [3]),
    "diagonal": (lambda x: x.diagonal(1, -2, -1).exp(), [3, 5]),
    "lower diagonal": (lambda x: x.diagonal(-2, 3, 1).exp(), [3, 2, 5]),
    "unfold": (lambda x: x.unfold(1, 3, 2).exp(), [8, 2]),
    "scatter mean": (lambda x: x.scatter_reduce(1, (x > 0).long(), x.cos(), "mean"), [5]),
    "bags": (
        lambda x: F.embedding_bag((x > 0).long(), EYE, None, mode="sum", per_sample_weights=x),
        [5],
    ),
    "group norm": (lambda x: F.group_norm(x, 2, EYE.flatten()[:6] + 1, EYE.flatten()[3:]), [6, 3]),
}
THROUGH_TORCH = {
    "digamma": (lambda x: torch.digamma(x.exp()), [3]),
    "replicate": (lambda x: F.pad(x, (1, 2), mode="replicate"), [2, 3]),
    "cummax": (lambda x: x.cummax(1).values, [5]),
    "scatter max": (lambda x: x.scatter_reduce(1, (x > 0).long(), x.cos(), "amax"), [5]),
    "median": (lambda x: x.median(-1).values + x.kthvalue(2).values, [2, 5]),
    "fft": (lambda x: torch.fft.irfft2(torch.fft.rfft2(x).square()), [3, 4]),
    "pool": (lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), [2, 4, 4]),
    "pool without a batch": (lambda x: F.adaptive_avg_pool2d(x, 3), [4, 5]),
    "3-d pool": (lambda x: F.max_pool3d(x, 2) + F.avg_pool3d(x, 2), [1, 2, 4, 4]),
    "matrix_exp": (linalg.matrix_exp, [3, 3]),
}
# torch reads these ops' status on the host, so each rank's few bytes of it are gathered.
CHECKED = {
    "inv": (lambda x: linalg.inv(x + EYE), [3, 3]),
    "cholesky": (lambda x: linalg.cholesky(definite(x)), [3, 3]),
    "solve": (lambda x: linalg.solve(x + EYE, x[..., :2]), [3, 3]),
    "det": (lambda x: linalg.slogdet(x + EYE)[1], [3, 3]),
    "eigh": (lambda x: linalg.eigh(definite(x))[0], [3, 3]),
    "svd": (lambda x: linalg.svd(x, full_matrices=False)[1], [3, 2]),
    "qr": (lambda x: linalg.qr(x)[1].square(), [3, 2]),
}
CASES = IN_KERNELS | THROUGH_TORCH | CHECKED
QUICK = ("hypot", "diagonal", "unfold", "group norm", "cummax", "fft", "solve")


def checked_plan(function, sharded, *replicated):
    """Of both passes, once they have given one device's values."""

    def both(*given):
        result = function(*given)
        return result, torch.autograd.grad(result, given, result.detach())

    plain = [x.clone().requires_grad_() for x in (sharded, *replicated)]
    given = [sf.shard(x, TRIO, sf.P(None if n else "x")) for n, x in enumerate(plain)]
    compiled = sf.compile(both, fullgraph=True)
    torch.testing.assert_close(whole(compiled(*given)), whole(both(*plain)))
    return compiled.explain(*given)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in QUICK)) for x in CASES]
)
@on_ranks(3)
def test_the_batch_stays_sharded(name):
    function, shape = CASES[name]
    plan = checked_plan(function, *drawn([4, *shape]))
    assert all(name in CHECKED and x.nbytes <= 6 * 4 for x in plan.collectives), plan
    assert bool(plan.library_calls) == (name not in IN_KERNELS), plan


@on_ranks(3)
def test_a_matrix_that_a_shard_would_take_for_vectors():
    """With two of the matrices, `solve` would see the right-hand side as one vector for each."""
    checked_plan(lambda a, b: linalg.solve(a + EYE[:2, :2], b), *drawn([4, 2, 2], [2, 2]))


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
@on_ranks(3)
def test_a_convolution_only_adds_up_its_weights_gradients(convolve):
    plan = checked_plan(convolve, *drawn([4, 2, 5, 5], [2, 2, 3, 3], [2]))
    assert set(kinds(plan)) == {"all_reduce"}


@on_ranks(3)
def test_the_gradient_of_a_half_weight_is_rounded_once():
    """The parts are 257 and -256, and bfloat16 cannot hold the first."""
    x = torch.tensor([256, 1, -256, 0], dtype=torch.bfloat16).view(4, 1, 1)
    weight = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    sf.compile(lambda x, w: F.conv1d(x, w).sum())(sf.shard(x, TRIO, sf.P("x")), weight).backward()
    assert weight.grad.item() == 1


@pytest.mark.parametrize("rows", [2, 4])
@on_ranks(3)
def test_an_index_with_fewer_rows(rows):
    index = torch.tensor([[[0, 2]], [[1, 1]]]).repeat(rows // 2, 1, 1)
    checked_plan(lambda x: x.gather(2, index), *drawn([4, 2, 3]))


@torch.library.custom_op("factors::mixed", mutates_args=())
def mixed(x: torch.Tensor, gain: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor:
    return (x if gain is None else x * gain).cumsum(0) @ weight


mixed.register_fake(lambda x, gain, weight: x.new_empty(x.shape[0], weight.shape[1]))


@pytest.mark.parametrize(
    ("specs", "collectives"),
    [
        ((sf.P(), sf.P(None, "x")), set()),
        ((sf.P(None, "x"), sf.P("x")), {"all_reduce"}),
        ((sf.P("x"), sf.P()), {"all_gather"}),
    ],
)
@on_ranks(3)
def test_a_users_op(specs, collectives):
    sf.register_factors(mixed, "_k, k, kn -> _n")
    plain = drawn([5, 4], [4, 7])
    given = [sf.shard(x, TRIO, spec) for x, spec in zip(plain, specs, strict=True)]
    compiled = sf.compile(lambda x, weight: mixed(x, None, weight), fullgraph=True)
    torch.testing.assert_close(compiled(*given).full(), mixed(plain[0], None, plain[1]))
    assert set(kinds(compiled.explain(*given))) - {"all_to_all"} <= collectives


@pytest.mark.parametrize(
    ("op", "rule", "complaint"),
    [
        (torch.relu, "a->a", "no op of torch.library"),
        ("factors::absent", "a->a", "no op of torch.library"),
        ("factors::mixed", "mk,kn->mn", "each of its 3 tensors"),
        (torch.ops.factors.mixed, "kk,k,kn->_n", "no factor rule"),
        (torch.ops.factors.mixed.default, "_k,k,kn->mn", "a letter that no operand has"),
    ],
)
def test_a_bad_rule(op, rule, complaint):
    with pytest.raises(OptionError, match=complaint):
        sf.register_factors(op, rule)


def test_a_rule_that_pairs_axes_of_other_sizes():
    sf.register_factors(mixed, "kn,k,kn->kn")
    with pytest.raises(ShardfuseError, match="the axes that its factor rule pairs"):
        sf.compile(mixed)(torch.ones(5, 4), None, torch.ones(4, 7))


@pytest.mark.parametrize("bounds", [(-1, 2), ()])
@pytest.mark.filterwarnings("ignore:aten.histc")
@on_ranks(3)
def test_a_histogram_with_fixed_bins_is_counted_on_shards(bounds):
    (x,), compiled = drawn([4, 5]), sf.compile(lambda x: torch.histc(x, 6, *bounds))
    shard = sf.shard(x, TRIO, sf.P("x"))
    torch.testing.assert_close(whole(compiled(shard)), torch.histc(x, 6, *bounds))
    assert list(kinds(compiled.explain(shard))) == ["all_reduce" if bounds else "all_gather"]
