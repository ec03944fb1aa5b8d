"""Code that needs a tensor's values breaks the graph, and gives one device's results."""

import inspect
import types

import pytest
import torch
import torch.nn.functional as F
from transformers.utils import torch_compilable_check

import shardfuse as sf
from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.one_device import PAIR, as_on_one_device, filled, whole
from tests.frontend.pytorch.ranks import captures, drawn, on_ranks

exhaustive = pytest.mark.exhaustive
SIGNS = (  # rank 0 has the first three rows
    [-1, -1, 1, 4, 4, 4],
    [1, 1, -1, -4, -4, -4],
    [-1, -1, -1, 5, -1, 5],
    [-1] * 6,
    [4, 4, 4, -1, 1, -1],
    [-1, 3, -1, -1, -1, -1],
)


def branch(x):
    if x.sum() > 0:
        return x * 2
    return x.sin()


def assigned_through_a_mask(x):
    y = x.clone()
    y[x > 0] = x[x > 0].sqrt()
    return y


def routed(x):
    """As experts that loop over their tokens."""
    result = torch.zeros_like(x)
    for expert, chosen in enumerate((x[:, 0] > 0, x[:, 0] <= 0)):
        (rows,) = torch.where(chosen)
        result.index_add_(0, rows, x[rows] * (expert + 2))
    return result


def halved_until_small(x):
    while x.abs().max() > 2:
        x = x / 2
    return x


def checked(x):
    if not torch.isfinite(x).all():
        raise ValueError("not finite")
    return x.cos()


def products_around(x):
    scores = (x @ x.T).tanh()
    return scores @ x * scores.max().item()


def positives(x):
    return (x[:, 0] > 0).sum()


PROGRAMS = [
    branch,
    pytest.param(lambda x: x / x.abs().max().item() + (x > 0).sum().item(), id="item"),
    pytest.param(lambda x: x[x > 0].sqrt(), id="mask"),
    *(
        pytest.param(program, id=name, marks=exhaustive)
        for name, program in {
            "nonzero": lambda x: (x > 0).nonzero(),
            "mask of rows": lambda x: x[x[:, 0] > 0, 1:].exp(),
            "mask of columns": lambda x: x[:, x.sum(0) > 1] * 2,
            "equal counts": lambda x: x[x > 0] * x.cos()[x > 0],
            "masked_select": lambda x: x.masked_select(x[:, :1] > 0),
            "float": lambda x: x * float(x.detach().sum()) ** 2,
            "truth of a float": lambda x: x + 1 if x.relu().sum() else x - 1,
            "size": lambda x: x[: int(positives(x))].sum(0),
            "bound": lambda x: x[: positives(x)] * 2,
            "index": lambda x: x[x[:, 0].argmax()] * 2,
            "tolist": lambda x: x * sum(x[:, 0].tolist()),
            "equal": lambda x: x + torch.equal(x, -x.abs()) + torch.allclose(x, x.abs()),
            "bincount": lambda x: torch.bincount(x.abs().long().flatten()),
            "repeat_interleave": lambda x: x.repeat_interleave(x[:, 0].abs().long(), 0),
            "one_hot": lambda x: F.one_hot(x[:, 0].abs().long()),
            "product before": products_around,
            "assigned": assigned_through_a_mask,
            "routed": routed,
            "loop": halved_until_small,
            "checked": checked,
        }.items()
    ),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_function_follows_the_data(program):
    @as_on_one_device(breaks=True)
    def both(on):
        compiled, found = on.compile(program), []
        for signs in SIGNS:
            values = (drawn((6, 4))[0].sigmoid() + 0.5) * torch.tensor(signs)[:, None]
            found.append(result := compiled(x := on.shard(values.requires_grad_(), "x")))
            if result.requires_grad:
                result.backward(whole(result))
                found.append(x.grad)
        return found

    both()


@as_on_one_device(breaks=True, captures=1)
def test_numbers_that_are_read_need_no_new_capture(on):
    def scaled(x):
        top = x.max().item()
        return x / top, top, int((x > 0).sum())

    compiled = on.compile(scaled)
    return [compiled(on.shard(drawn((rows, 3), seed=rows)[0], "x")) for rows in (4, 6, 8)]


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        hidden = self.up(x)
        return self.down(hidden.relu() if hidden.mean() > 0 else hidden.tanh())


@as_on_one_device(breaks=True, captures=2)
def test_a_call_that_starts_over_updates_once(on):
    model = on.parallelize(filled(Gated().double()), {"up.*": sf.P("x")})
    for scale in (9, -9, 9):
        model(torch.full((3, 4), scale).double()).sum().backward()
    return model.calls, [weight.grad for weight in model.parameters()]


@on_ranks(2)
def test_the_plan_shows_each_break_and_runs_nothing_twice():
    model = sf.parallelize(Gated(), PAIR, {"up.*": sf.P("x")})
    plan = model.explain(torch.empty(3, 4, device="meta"))
    lines, first = inspect.getsourcelines(Gated.forward)
    (at,) = plan.breaks
    assert f"test_breaks.py:{first + len(lines) - 1}" in at.source
    assert at.source in str(plan) and "1 graph breaks" in str(plan) and at.source in plan.html()
    assert len(plan.library_calls) == 2 and plan.backward is not None
    assert sf.compile(checked).explain(torch.ones(3)).breaks[0].assumed == (True,)


def test_fullgraph_refuses_a_break():
    with pytest.raises(CaptureError, match=r"test_breaks.py:\d+.* needs a tensor's values"):
        sf.compile(branch, fullgraph=True)(torch.ones(3))


@on_ranks(2)
def test_a_branch_that_raises_does_so_only_when_it_is_taken():
    compiled, good = sf.compile(checked), sf.shard(torch.ones(4), PAIR, sf.P("x"))
    compiled.check(good)
    compiled(good)
    with pytest.raises(ValueError, match="not finite"):
        compiled(good / 0)
    count = captures(compiled)
    torch.testing.assert_close(compiled(good).full(), torch.ones(4).cos())
    assert captures(compiled) == count


@on_ranks(2)
def test_starting_over_favours_no_random_branch():
    def dropped(x):
        draw = torch.rand(())
        return (x, draw, True) if draw < 0.2 else (x + 1, draw, False)

    compiled, x = sf.compile(dropped), sf.shard(torch.ones(4), PAIR, sf.P("x"))
    results = [whole(compiled(x)) for _ in range(400)]
    assert all((draw < 0.2) == is_dropped for _, draw, is_dropped in results)
    # With a new draw at each start, it would be 24.
    assert 56 < sum(is_dropped for *_, is_dropped in results) < 104


@exhaustive
@as_on_one_device(ranks=1, breaks=True)
def test_more_breaks_than_a_capture_guesses(on):
    def layers(x):
        for _ in range(20):
            x = x.clamp(-1, 1) if x.isinf().any() else x.cumsum(0) / 2
        return x

    return on.compile(layers)(drawn((4,))[0])


@exhaustive
@as_on_one_device(ranks=1, op_by_op="have needed 12 captures")
def test_endless_paths_end_op_by_op(on):
    compiled = on.compile(lambda x, n: x + len(range(n.item())))
    return [compiled(torch.ones(2), torch.tensor(n)) for n in range(16)]


@on_ranks(2)
def test_one_rank_may_explain_or_capture_again_alone():
    state = types.SimpleNamespace(label="a")
    compiled = sf.compile(lambda x: (checked(x), state.label))
    x, is_first = sf.shard(torch.ones(4), PAIR, sf.P("x")), not Communicator.instance().rank()
    if is_first:
        compiled.explain(x)
    for state.label in "a", "b" if is_first else "a":
        torch.testing.assert_close(compiled(x)[0].full(), torch.ones(4).cos())


@exhaustive
@pytest.mark.filterwarnings("ignore:.* runs op by op")
def test_a_random_branch_that_cannot_be_captured_is_taken_as_often():
    compiled = sf.compile(lambda x: x.numpy().sum() if torch.rand(()) < 0.2 else 0)
    assert 56 < sum(compiled(torch.ones(1)) for _ in range(400)) < 104


def test_a_check_of_transformers_needs_no_break():
    def counted(x):
        count = (x > 0).sum()
        torch_compilable_check(count == x.shape[0], f"only {count} of {x.shape[0]} are positive")
        return x * 2

    compiled = sf.compile(counted, fullgraph=True)
    assert [compiled(torch.ones(n)).sum() for n in (2, 3)] == [4, 6] and captures(compiled) == 1
    with pytest.raises(sf.ShardfuseError, match="are positive"):
        compiled(-torch.ones(3))


def test_a_layer_that_is_never_dropped_needs_no_break():
    compiled = sf.compile(lambda x, chance: x if torch.rand([]) < chance else x * 2)
    assert not compiled.explain(torch.ones(2), 0.0).breaks
    assert compiled.explain(torch.ones(2), 0.1).breaks
