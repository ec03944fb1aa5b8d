import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, ShardfuseError
from shardfuse.ir import ops
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.ranks import captures, drawn, kinds, on_ranks

GRID = sf.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
PAIR = sf.DeviceMesh([0, 1], names=["tp"])


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


def here(lines_on=0):
    return f"test_compile.py:{inspect.currentframe().f_back.f_lineno + lines_on}"


@on_ranks(4)
def test_an_mlp_on_a_grid_for_any_batch():
    up, down = drawn((10, 4), (4, 10))
    weights = sf.shard(up, GRID, P("tp")), sf.shard(down, GRID, P(None, "tp"))
    compiled = sf.compile(mlp)
    for shape in ((4, 3, 4), (6, 5, 4), (3, 2, 4)):
        (whole,) = drawn(shape)
        y = compiled(x := sf.shard(whole, GRID, P("dp")), *weights)
        assert y.spec == P("dp")
        assert_close(y.full(), mlp(whole, up, down))
    (collective,) = compiled.explain(x, *weights).collectives
    assert (collective.kind, collective.mesh_axes) == ("all_reduce", ("tp",))
    assert f"test_compile.py:{mlp.__code__.co_firstlineno + 1}" in collective.cause
    assert captures(compiled) == 1


def test_new_sizes_and_new_floats_compile_nothing(monkeypatch):
    @sf.compile
    def step(x, rate):
        return x - (1 - rate**2) * x.mean(0) / x.shape[1], x.shape[0] + 1, rate / 2

    for rate in (0.5, 0.25):
        step(torch.ones(2, 3), rate)
    monkeypatch.setattr("shardfuse.runtime.cpu.backend.cached_file", None)
    for rows, rate in ((5, 0.125), (7, 3.0), (4, 1.0)):
        (x,) = drawn((rows, rows + 2), dtype=torch.float32)
        assert_close(step(x, rate), step.__wrapped__(x, rate))
    assert captures(step) == 2
    monkeypatch.undo()
    assert_close(step(x, -3.0), step.__wrapped__(x, -3.0))  # torch has no symbolic power of this


def test_a_branch_on_a_size_is_captured_again():
    compiled = sf.compile(lambda x: x + 1 if x.shape[0] > 3 else x - 1)
    assert [compiled(torch.zeros(n))[0] for n in (2, 5, 3, 9, 1)] == [-1, 1, -1, 1, -1]
    assert captures(compiled) == 3


def test_a_branch_on_data_names_its_line():
    def choose(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ShardfuseError, match=f"{here(-2)} needs a tensor's values"):
        sf.compile(choose, fullgraph=True)(torch.ones(3))


def test_torchs_promotion_holds():
    def mix(half, whole, zero_d):
        return half + half, half * 2.5, half * zero_d, whole / 2, whole + 1.5, (whole > 1).sum()

    given = (
        torch.tensor([1.5, 257]).bfloat16(),
        torch.tensor([1, 2]).int(),
        torch.tensor(3.0).double(),
    )
    assert_close(sf.compile(mix)(*given), mix(*given), rtol=0, atol=0)


@on_ranks(2)
def test_results_come_back_in_the_kind_that_went_in():
    (whole,) = drawn((4, 6))

    def both(x):
        return {"rows": sf.constrain(x * 2, P("tp"), PAIR), "sum": x.sum(1), "name": "text"}

    plain, sharded = (sf.compile(both)(x) for x in (whole, sf.shard(whole, PAIR, P(None, "tp"))))
    assert type(plain["rows"]) is torch.Tensor and plain["name"] == "text"
    assert_close([plain["rows"], sharded["sum"].full()], [whole * 2, whole.sum(1)])
    assert (sharded["rows"].spec, sharded["sum"].spec) == (P("tp"), P())
    chosen = sf.compile(both, out_specs={"sum": P("tp")})(whole)
    assert (chosen["rows"].spec, chosen["sum"].spec) == (P("tp"), P("tp"))
    assert sf.constrain(whole, P("tp")) is whole
    with pytest.raises(ShardfuseError, match="does not have the structure"):
        sf.compile(both, out_specs=[P()])(whole)


@on_ranks(4)
def test_stages_on_two_meshes():
    first, second = (sf.DeviceMesh(ranks, names=["tp"]) for ranks in ([0, 1], [3, 2]))
    x, a, b = (t.requires_grad_() for t in drawn((3, 4), (6, 4), (2, 6)))
    weights = sf.shard(a, first, P("tp")), sf.shard(b, second, P(None, "tp"))

    def stages(x, a, b):
        return F.linear(sf.constrain(F.linear(x, a).tanh(), P(None, "tp"), second), b)

    y = sf.compile(stages, out_specs=P("tp"))(x, *weights)
    assert y.mesh == second
    found = torch.autograd.grad(y.full().square().sum(), [x, *weights])
    expected = torch.autograd.grad(stages(x, a, b).square().sum(), [x, a, b])
    assert_close([found[0], found[1].full(), found[2].full()], list(expected))


@on_ranks(2)
def test_updates_in_place_and_through_views():
    def update(x, total):
        row, y = x[1], x.clone()
        y.t()[1:3].mul_(2)
        y.view(-1).split(7)[1].add_(torch.tensor(1.0))
        x[:, ::2] = y[:, :2] - row[:2]
        torch.add(total, x.sum(), out=total)
        return row.clone(), y

    (whole,), total, own = drawn((5, 4)), torch.zeros(()).double(), torch.zeros(()).double()
    x = sf.shard(whole, PAIR, P("tp"))
    results = sf.compile(update)(x, own)
    assert_close([r.full() for r in results], list(update(whole, total)))
    assert_close([x.full(), own], [whole, total])


def test_results_share_no_memory():
    x = torch.ones(3)
    same, copied, twice, again = sf.compile(lambda x: (x, x.clone(), y := x * 2, y.clone()))(x)
    copied += 1
    twice += 1
    assert same is x and [t[0] for t in (x, copied, twice, again)] == [1, 2, 3, 2]


def test_objects_are_opened_and_updated():
    @dataclasses.dataclass
    class History:
        rows: torch.Tensor
        label: str = "new"

    @sf.compile
    def extend(history, row):
        history.rows, history.label = torch.cat([history.rows, row]), "used"
        return history

    history = History(torch.zeros(2, 2))
    for step in range(1, 4):
        assert extend(history, torch.full([1, 2], float(step))) is history
    assert history.rows[:, 0].tolist() == [0, 0, 1, 2, 3] and history.label == "used"
    assert captures(extend) == 2


def test_a_module_that_the_function_closes_over_stays_live():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(1.0))
    compiled, x = sf.compile(lambda x: net(x)), torch.ones(2, 3)
    assert not compiled(x).any()
    net.eval()
    with torch.no_grad():
        net[0].weight.mul_(2)
    assert_close(compiled(x), net(x))
    compiled(x).sum().backward()
    assert_close(net[0].bias.grad, torch.full([3], 2.0))


@on_ranks(2)
def test_an_unknown_op_runs_through_torch_on_whole_operands(recwarn):
    (whole,) = drawn((3, 3))
    compiled, x = (
        sf.compile(lambda x: torch.linalg.matrix_exp(x) + 1),
        sf.shard(whole, PAIR, P("tp")),
    )
    assert_close(compiled(x).full(), torch.linalg.matrix_exp(whole) + 1)
    plan = compiled.explain(x)
    assert [call.op for call in plan.library_calls] == ["aten.linalg_matrix_exp"]
    assert kinds(plan) == {"all_gather": 1}


def test_an_unknown_op_warns_once():
    with pytest.warns(UserWarning, match=f"median.* at .*{here(2)} has no generated") as warned:
        for shift in (1, 2):
            assert sf.compile(lambda x, n: x.median() + n)(torch.arange(3), shift) == 1 + shift
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:aten.randint")
@on_ranks(2)
def test_random_numbers_agree_between_ranks():
    x = sf.shard(torch.ones(2, 64), PAIR, P(None, "tp"))
    noisy = sf.compile(lambda x: (F.dropout(x), torch.randint(1 << 30, [4])), out_specs=P())
    for drawn_here in noisy(x):
        own = drawn_here.local
        copies = sf.from_local(own[None], PAIR, P("tp"), (2, *own.shape)).full()
        assert torch.equal(copies[0], copies[1]) and len(own.unique()) > 1


def scaled_sums(x, scale):
    scaled = x * scale
    sums = scaled.cumsum(1)
    return sums.exp()


@on_ranks(2)
def test_check_finds_copies_that_differ():

    (whole,), rank = drawn((4, 3)), Communicator.instance().rank()
    compiled, x = sf.compile(scaled_sums), sf.shard(whole, PAIR, P("tp"))
    compiled.check(x, torch.ones(3))
    with pytest.raises(ShardfuseError, match=r"input 1.* differs between rank 0 and rank 1"):
        compiled.check(x, torch.ones(3) + rank)


def test_check_names_the_first_value_that_differs(monkeypatch):
    planted = {ops.SCANS[ops.SUM]: lambda given, *_: [given[0].cumsum(1) + (len(given[0]) < 4)]}
    monkeypatch.setattr("shardfuse.multidevice.host.binding.LIBRARY", planted)
    line = scaled_sums.__code__.co_firstlineno + 2

    @on_ranks(2)
    def check():
        with pytest.raises(ShardfuseError, match=f"cumsum at .*test_compile.py:{line} differs"):
            sf.compile(scaled_sums).check(sf.shard(torch.ones(4, 3), PAIR, P("tp")), torch.ones(3))

    check()


@pytest.mark.parametrize("options", [{"overlap": "always"}, {"microbatches": 0}], ids=str)
def test_bad_options(options):
    with pytest.raises(ShardfuseError, match="give"):
        sf.compile(mlp, **options)


@on_ranks(2)
def test_a_repeated_call_notices_what_has_changed():
    def compute(a, b):
        return a @ b.t(), a * 2

    compiled, (first, second) = sf.compile(compute), drawn((4, 4), (4, 4), dtype=torch.float32)
    a, b = (sf.shard(whole, PAIR, P("tp")) for whole in (first, second))
    by_columns = sf.shard(second, PAIR, P(None, "tp"))
    strided = sf.from_local(b.local.t().contiguous().t(), PAIR, P("tp"), (4, 4))
    for other, whole in ((by_columns, second), (strided, second), (second, second), (a, first)):
        for _ in range(3):
            compiled(a, b)
        assert_close([x.full() for x in compiled(a, other)], list(compute(first, whole)))
    assert compiled(a, b.detach().requires_grad_())[0].requires_grad


def test_fake_tensors_are_planned_and_never_run():
    with FakeTensorMode():
        x = torch.ones(3)
    compiled = sf.compile(torch.sin)
    assert len(compiled.explain(x).kernels) == 1
    with pytest.raises(sf.ShardfuseError, match="fake tensors hold no values"):
        compiled(x)


@on_ranks(2)
def test_autograd_sees_that_a_compiled_function_updated_a_sharded_tensor():
    x, y = (sf.shard(torch.ones(4), sf.DeviceMesh(range(2), ["x"]), P("x")) for _ in range(2))
    product = x.requires_grad_() * y
    sf.compile(lambda y: y.add_(1))(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward(y)
