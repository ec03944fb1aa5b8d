import copy
import io

import pytest
import torch
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, ShardfuseError, Split
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.ranks import drawn, on_ranks
from tests.programs import shard

GRID = sf.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
PAIR = sf.DeviceMesh([0, 1], names=["tp"])


@pytest.mark.parametrize(
    ("spec", "held"),
    [
        (P(), [range(12)] * 4),
        (P("tp"), [range(6), range(6, 12)] * 2),
        (P(("tp", "dp")), [range(3), range(6, 9), range(3, 6), range(9, 12)]),
        (P(Split("dp", parts=3)), [[0, 1, 4, 5, 8, 9]] * 2 + [[2, 3, 6, 7, 10, 11]] * 2),
        (P(Split("tp", block=8)), [range(8), range(8, 12)] * 2),
        (P("dp", stored="dp"), [range(6)] * 2 + [range(6, 12)] * 2),
    ],
    ids=str,
)
@on_ranks(4)
def test_a_spec_says_who_holds_what(spec, held):
    whole, own = torch.arange(12), list(held[Communicator.instance().rank()])
    x = sf.shard(whole, GRID, spec)
    assert (x.local.tolist(), x.shape, x.dtype, x.mesh) == (own, (12,), torch.int64, GRID)
    assert x.spec == spec == sf.compile(lambda x: x + 1, out_specs=spec)(x).spec
    assert torch.equal(x.full(), whole) and x.tolist() == whole.tolist()
    again = sf.from_local(x.local, GRID, spec, [12])
    assert again.local.data_ptr() == x.local.data_ptr()
    assert torch.equal(again.reshard(P(("dp", "tp"))).full(), whole)


@on_ranks(3)
def test_a_rank_outside_the_mesh_holds_nothing():
    (whole,) = drawn((5, 3))
    x = sf.shard(whole, sf.DeviceMesh([2, 0], names=["tp"]), P("tp"))
    moved = x.reshard(P(), sf.DeviceMesh([1]))
    rank = Communicator.instance().rank()
    assert (x.local.numel(), moved.local.numel()) == [(6, 0), (0, 15), (9, 0)][rank]
    assert_close(
        [(x * 2).full(), moved.t().full(), x.sum().item()],
        [whole * 2, whole.t(), whole.sum().item()],
    )


@on_ranks(2)
def test_eager_ops_give_one_devices_result():
    whole, other = drawn((5, 4), (4,))
    x = sf.shard(whole, PAIR, P("tp"))
    for compute in (
        lambda x: (x * x).clamp(max=1).float(),
        lambda x: torch.linalg.vector_norm(x),
        lambda x: x.softmax(0) @ other,
        lambda x: x[1:4].t() + other[:3],
    ):
        assert_close(compute(x).full(), compute(whole))
    twin = copy.deepcopy(x).mul_(2).add_(other)
    torch._foreach_add_([x], [twin], alpha=3)
    assert_close(x.full(), whole * 7 + 3 * other)
    assert (
        "ShardedTensor([5, 4], P('tp')" in repr(x) and f"{x.max():.3f}" == f"{x.full().max():.3f}"
    )
    with pytest.raises(ShardfuseError, match="full_state_dict"):
        torch.save(x, io.BytesIO())


@on_ranks(2)
def test_gradients_flow_through_conversions():
    whole, weights = drawn((4, 3), (4, 3))
    local = whole.chunk(2)[Communicator.instance().rank()].clone().requires_grad_()
    (
        sf.from_local(local, PAIR, P("tp"), (4, 3)).reshard(P(None, "tp")).full() * weights
    ).sum().backward()
    assert_close(local.grad, weights.chunk(2)[Communicator.instance().rank()])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: P("tp", "tp"), "uses a mesh axis twice"),
        (lambda: P("tp", stored="dp"), "not sharded over 'dp'"),
        (lambda: Split("tp", parts=0), "1 or more"),
        (lambda: sf.shard(torch.ones(4), PAIR, P("pt")), r"no axis 'pt'; use one of \('tp',\)"),
        (lambda: sf.shard(torch.ones(4), PAIR, P(None, "tp")), "more entries than"),
        (lambda: sf.shard(torch.ones(4), PAIR, P(Split("tp", parts=3))), "not 3 equal parts"),
        (lambda: sf.shard(torch.ones(4), GRID, P()), "names rank 3"),
        (lambda: sf.from_local(torch.ones(4), PAIR, P("tp"), [5]), r"hold \[3\], \[2\]"),
    ],
)
@on_ranks(2)
def test_bad_shardings(make, message):
    with pytest.raises(ShardfuseError, match=message):
        make()


@on_ranks(2)
def test_a_definition_takes_and_returns_sharded_tensors():
    with sf.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, 3])
        fd.add_output(fd.ops.mul(x, y))
    shard(y, PAIR, 1)
    a, b = drawn((5, 3), (5, 3), dtype=torch.float32)
    given = [sf.shard(a, PAIR, P("tp")), sf.shard(b, PAIR, P(None, "tp"))]
    (product,) = fd.execute(given)
    assert_close(product.full(), a * b)
    assert [c.kind for c in fd.explain(given).collectives] == ["all_to_all"]
    fd.check(given)
    with pytest.raises(ShardfuseError, match="reshard it"):
        fd.execute(given[::-1])


@on_ranks(2)
def test_one_rank_may_read_a_replicated_value_alone():
    total = sf.shard(torch.ones(5), PAIR, P("tp")).sum()
    if Communicator.instance().rank() == 0:
        assert (total.item(), total.full(), f"{total:.1f}") == (5, 5, "5.0")
    assert sf.shard(torch.ones(3), PAIR, P("tp")).sum().item() == 3


@on_ranks(2)
def test_an_integer_division_by_a_zero_on_one_rank_raises_on_all():
    x = sf.shard(torch.tensor([1, 0]), sf.DeviceMesh([0, 1], ["x"]), sf.P("x"))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x % x


def test_a_probability_of_one_half_that_torch_leaves_out():
    drawn_here = sf.compile(lambda x: x.clone().bernoulli_(0.5))(torch.zeros(256))
    assert 64 < drawn_here.sum() < 192
