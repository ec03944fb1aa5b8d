"""The edges of integers, of masks and of memory, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse import P
from tests.frontend.pytorch.ranks import drawn, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*has no generated kernel")
LOWEST, SLOW = torch.finfo(torch.float32).min, pytest.mark.exhaustive


def assert_as_eager(function, *given):
    expected = function(*given)
    torch.testing.assert_close(
        sf.compile(function)(*given), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    "dtype", [torch.int64, *(pytest.param(x, marks=SLOW) for x in (torch.int8, torch.uint8))]
)
def test_integers_at_their_limits(dtype):
    def everything(a, b):
        divisor = b.where((b != 0) & (b != -1), 3)  # torch's own would end the process
        return a // divisor, a % divisor, a << b, a >> b, a * b, a**b, a < b, -a, a.abs(), a + 300

    limits = torch.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max, 2**53 + 1, 2**53, -7, -1, 0, 1, 2, 64]
    values = torch.tensor(edges).to(dtype)
    assert_as_eager(everything, *torch.cartesian_prod(values, values).T.contiguous())


def test_floats_that_are_floored_or_cast():
    def everything(a, b):
        return a // b, a.int(), a.long(), a.to(torch.uint8), torch.full_like(a, 3e9).int()

    values = [0.0, 0.1, -1.0, 2.5, 3e9 + 1, math.inf, -math.inf, math.nan]
    given = torch.tensor(values, dtype=torch.float64)
    assert_as_eager(everything, *torch.cartesian_prod(given, given).T.contiguous())


@pytest.mark.parametrize(
    ("heads", "hidden", "is_causal"),
    [
        ((1, 2), LOWEST, False),
        pytest.param((2,), LOWEST, False, marks=SLOW),  # torch takes its plain form
        pytest.param((1, 2), -1e9, True, marks=SLOW),
        pytest.param((1, 2), -math.inf, False, marks=SLOW),
    ],
)
@on_ranks(3)
def test_wholly_masked_rows_over_uneven_shards(heads, hidden, is_causal):
    mesh, spec = sf.DeviceMesh(range(3), names=["x"]), P(*[None] * len(heads), "x")
    is_seen = torch.ones(7, 7, dtype=torch.bool).tril() & (torch.arange(7) > 2)
    mask = torch.zeros(7, 7).masked_fill(~is_seen, hidden)

    def attend(*given):
        return F.scaled_dot_product_attention(*given, is_causal=is_causal)

    def results(function, given):
        output = function(*given, mask)
        return output, *torch.autograd.grad(output.square().sum(), given)

    wholes = [x.requires_grad_() for x in drawn(*[(*heads, 7, 4)] * 3, dtype=torch.float32)]
    found = results(sf.compile(attend), [sf.shard(x, mesh, spec) for x in wholes])
    torch.testing.assert_close([x.full() for x in found], list(results(attend, wholes)))


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 3), (torch.bfloat16, 4)])
def test_wholly_masked_rows_on_one_device(dtype, depth):
    """With values of another depth there is no fused kernel, and a half cannot hold the mask."""
    given = drawn((1, 2, 5, 4), (1, 2, 5, 4), (1, 2, 5, depth), dtype=dtype)
    given.append(torch.full((5, 5), LOWEST))
    attend = F.scaled_dot_product_attention
    torch.testing.assert_close(sf.compile(attend)(*given), attend(*given))


def new_tensors(x):
    y = x * 2
    same = x.sum(1), x.clone(), torch.cat([x]), F.pad(x, (0, 0)), y, y.clone(), y.amax(1)
    return *same, y.repeat(1, 3), x.sum(), y.sum()


def assert_own_memory(*tensors):
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors)
    assert all(len(x.untyped_storage()) == x.nbytes and x.is_contiguous() for x in tensors)


@pytest.mark.parametrize("out_specs", [None, pytest.param(P(), marks=SLOW)])
@on_ranks(2)
def test_results_share_no_memory(out_specs):
    whole = torch.arange(4.0).view(4, 1)
    x = sf.shard(whole, sf.DeviceMesh([0, 1], names=["x"]), P("x"))
    found = sf.compile(new_tensors, out_specs=out_specs)(x)
    torch.testing.assert_close([y.full() for y in found], list(new_tensors(whole)))
    assert_own_memory(*(y.local for y in (x, *found)))


def test_a_definitions_outputs_share_no_memory():
    x = torch.randn(4, 1)
    with sf.FusionDefinition() as fd:
        negated = fd.ops.neg(given := fd.from_pytorch(x))
        padded = fd.ops.reshape(fd.ops.pad(given, [0, 0]), [4])
        for output in (fd.ops.sum(given, [1]), padded, negated, fd.ops.set(negated)):
            fd.add_output(output)
    assert_own_memory(x, *fd.execute([x]))


def test_a_clone_of_a_saved_tensor_may_be_updated():
    x = torch.randn(4, requires_grad=True)
    sf.compile(lambda x: x.cumsum(0).exp().clone())(x).mul_(0.5).sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(x.cumsum(0).exp().sum() / 2, x))


@pytest.mark.filterwarnings("ignore:.*runs op by op")
@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:], lambda x: x[:, ::2]])
@pytest.mark.parametrize("step", [lambda x: x, torch.neg, lambda x: x.clone().flatten()])
def test_as_strided_is_eagers_or_refused(view, step):
    def window(x):
        return step(x).as_strided((2, 2), (1, 2))

    x = view(torch.arange(16.0).view(4, 4))
    try:
        found = sf.compile(window)(x)
    except sf.ShardfuseError as error:
        assert "contiguous_format" in str(error)
    else:
        assert torch.equal(found, window(x))


def test_as_strided_of_a_row_major_copy_is_compiled():
    def window(x):
        return x.clone(memory_format=torch.contiguous_format).as_strided((2, 2), (1, 2), 3)

    x = torch.arange(16.0).view(4, 4).t()
    assert sf.compile(window).explain(x).library_calls
    assert_as_eager(window, x)
