"""What torch raises on one device, every rank raises, and the job goes on."""

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice.host.host_ir import Verdict
from tests.frontend.pytorch.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*has no generated kernel")
MESH = sf.DeviceMesh([0, 1], names=["x"])
TABLE = torch.arange(12.0).view(4, 3)
INDICES, CHANCES = [0, 1, 2, 1], [0.0, 1.0, 0.0, 1.0]


def asserted(x):
    torch._assert_async((x >= 0).all(), "it is negative")
    return x + 1


def case(function, good, last, message, slow=False):
    """`last` replaces the last element, which only the second rank has."""
    return pytest.param(function, good, last, message, marks=[pytest.mark.exhaustive] * slow)


CASES = {
    "embedding": case(lambda i: F.embedding(i, TABLE).sum(), INDICES, 4, "out of range"),
    "one_hot": case(lambda i: F.one_hot(i, 3), INDICES, 3, "out of range"),
    "division": case(lambda x: F.pad(7 // x, (1, 2)), [1, 2, -3, 4], 0, "ZeroDivisionError"),
    "assertion": case(asserted, INDICES, -1, "it is negative"),
    "bernoulli": case(torch.bernoulli, CHANCES, 1.5, "between 0 and 1"),
    "cholesky": case(lambda x: torch.linalg.cholesky(x.view(2, 2)), [4.0, 0, 0, 4], -1, "positive"),
    "inv": case(lambda x: x.view(2, 2).inverse(), [4.0, 0, 0, 4], 0, "singular", True),
    "remainder": case(lambda x: 7 % x, [1, 2, -3, 4], 0, "ZeroDivisionError", True),
    "index": case(lambda i: TABLE[i], INDICES, -5, "out of range", True),
    "index_add": case(lambda i: TABLE.index_add(0, i, TABLE), INDICES, -1, "out of range", True),
    "loss": case(lambda i: F.cross_entropy(TABLE, i), INDICES, 3, "out of range", True),
    "bce": case(lambda p: F.binary_cross_entropy(p, p), CHANCES, -0.5, "between 0 and 1", True),
    "multinomial": case(lambda p: p.multinomial(1), [0.0, 1, 0, 0], -1, "probability", True),
}


@pytest.mark.parametrize(("function", "good", "last", "message"), CASES.values(), ids=CASES)
@on_ranks(2)
def test_a_bad_element_on_one_rank(function, good, last, message):
    compiled, good = sf.compile(function), torch.tensor(good)
    bad = torch.cat([good[:-1], good.new_tensor([last])])
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(bad)
    for _ in range(2):
        with pytest.raises(expected.type, match=message):
            compiled(sf.shard(bad, MESH, P("x")))
        torch.testing.assert_close(compiled(sf.shard(good, MESH, P("x"))).full(), function(good))


@on_ranks(3)
def test_a_rank_outside_the_mesh_raises_too():
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        sf.compile(torch.linalg.cholesky)(sf.shard(-torch.eye(2), MESH, P()))


def add_if_positive(total, x):
    torch._assert_async((x >= 0).all())
    total += x


def add_rows(total, x):
    total += TABLE[x, 0].long()


@pytest.mark.parametrize("function", [add_if_positive, add_rows])
@on_ranks(2)
def test_no_rank_updates_an_argument_after_the_error(function):
    total = sf.shard(torch.zeros(4, dtype=torch.long), MESH, P("x"))
    with pytest.raises(sf.ShardfuseError):
        sf.compile(function)(total, sf.shard(torch.tensor([1, 1, 1, -9]), MESH, P("x")))
    assert not total.full().any()


def test_an_assertion_is_made_in_its_own_pass():
    class Guarded(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return asserted(x)

        @staticmethod
        def backward(context, gradient):
            return asserted(gradient)

    x, compiled = torch.ones(4, requires_grad=True), sf.compile(lambda x: Guarded.apply(x))
    compiled(x).backward(torch.ones(4))
    assert x.grad.eq(2).all()
    result = compiled(x)
    with pytest.raises(RuntimeError, match="it is negative"):
        result.backward(-torch.ones(4))


@on_ranks(2)
def test_ranks_ask_one_another_only_if_an_op_may_fail():
    def verdicts(function):
        plan = sf.compile(function).explain(sf.shard(torch.arange(16), MESH, P("x")))
        return sum(isinstance(step, Verdict) for step in plan._program.steps)

    assert not verdicts(lambda x: (x.flip(0)[::2] // 3, x / x, x.topk(2)))
    assert verdicts(lambda x: x[x] // x) == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: x**-1, lambda x: 1 - x.bool(), lambda x: x.float().uniform_(2, 1)],
)
def test_arguments_that_torch_refuses(function):
    for run in (function, sf.compile(function)):
        with pytest.raises(RuntimeError):
            run(torch.ones(2, dtype=torch.long))
