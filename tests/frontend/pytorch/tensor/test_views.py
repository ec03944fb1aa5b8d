"""A view of a ShardedTensor is a view: each program here gives what it gives on one device."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, ShardedTensor, ShardfuseError, Split
from shardfuse.frontend.pytorch.placed import after_update, memory_of, placed
from shardfuse.launch.communicator import Communicator
from tests.frontend.pytorch.ranks import drawn, on_ranks

exhaustive = pytest.mark.exhaustive
PAIR, LAST = sf.DeviceMesh([0, 1], ["tp"]), sf.DeviceMesh([3, 1, 2], ["tp"])
GRID = sf.DeviceMesh([[0, 1], [2, 3]], ("dp", "tp"))
# For a tensor of [6, 4]. On LAST, the second leaves a shard empty, and rank 0 is outside.
CUTS = [
    (LAST, P(None, "tp")),
    (GRID, P(Split("dp", parts=3), "tp", stored="dp")),
    (LAST, P("tp")),
    (GRID, P(("dp", "tp"), stored="dp")),
    (GRID, P("dp", "tp")),
    (GRID, P(Split("tp", block=4))),
    (GRID, P()),
    (LAST, P()),
]
VIEWS = {
    "row": lambda x: x[-2],
    "columns": lambda x: x[:, 1:3],
    "steps": lambda x: x[1::2, ::3],
    "flat": lambda x: x.view(-1)[3:7],
    "transposed": lambda x: x.T[1:].unsqueeze(0).permute(2, 0, 1),
    "reshaped": lambda x: x.reshape(3, 8)[1:, 2],
    "split": lambda x: x.split([2, 4])[1],
    "unbound": lambda x: x.unbind(1)[2],
    "diagonal": lambda x: x.diagonal(-1),
    "expanded": lambda x: x[:1].expand(3, 2, 4)[1, 1],
    "unfolded": lambda x: x.unfold(0, 3, 2)[1],
    "strided": lambda x: x[2].as_strided((2, 2), (5, 1), 1),
    "bits": lambda x: x.view(torch.int32)[2:, 1::2],
    "data": lambda x: x.data.narrow(0, 1, 4).detach(),
    "nothing": lambda x: x[2:2].view(4, 0),
}


def whole(value):
    if isinstance(value, list | tuple):
        return list(map(whole, value))
    if not isinstance(value, torch.Tensor):
        return value
    return (value.full() if isinstance(value, ShardedTensor) else value).detach().clone()


def assert_as_on_one_device(program, mesh=PAIR, spec=P("tp"), shape=(6, 4)):  # noqa: B008
    (x,) = drawn(shape)
    assert_close(whole(program(sf.shard(x, mesh, spec))), whole(program(x.clone())))


@pytest.mark.parametrize(
    "cut", [CUTS[0], *(pytest.param(x, marks=exhaustive) for x in CUTS[1:])], ids=str
)
@on_ranks(4)
def test_views_see_updates_and_are_written_through(cut):
    def program(x):
        views, seen = [take(x) for take in VIEWS.values()], []
        x.mul_(2)
        seen += whole(views)
        for view in views:
            view.add_(1)
        return x, views, seen, [(v.stride(), v.storage_offset(), v._version) for v in views]

    assert_as_on_one_device(program, *cut)


def random_view(x, draw):
    axis = draw.randrange(x.ndim) if x.ndim else 0
    size = x.shape[axis] if x.ndim else 0
    start = draw.randrange(size + 1)
    choices = [lambda: x.unsqueeze(axis), x.squeeze, x.flatten, x.contiguous, x.clone, x.detach]
    choices += [lambda: x.reshape(x.shape[::-1]), lambda: x * 2, lambda: x.expand(2, *x.shape)]
    if size:
        part = (*[slice(None)] * axis, slice(start, draw.randint(start, size), draw.randint(1, 2)))
        choices += [lambda: x[part], lambda: x.select(axis, start - 1)] * 3
        choices += [lambda: x.transpose(axis, -1), lambda: x.chunk(3, axis)[-1]] * 2
        choices += [lambda: x.unflatten(axis, (2 - size % 2, -1)), lambda: x.unbind(axis)[0]]
    return draw.choice(choices + [lambda: x.diagonal(1)] * (x.ndim > 1))()


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=exhaustive) for n in range(2, 34))])
@on_ranks(4)
def test_drawn_views_and_updates(seed):
    def program(x):
        draw, tensors = random.Random(seed), [x]
        for step in range(30):
            chosen = draw.choice(tensors)
            if draw.random() < 0.7 or 0 in chosen.stride():
                tensors.append(random_view(chosen, draw))
            else:
                chosen.add_(step)
        return tensors

    assert_as_on_one_device(program, *CUTS[seed % len(CUTS)])


def assign(x):
    x[0] = 1
    x[:, 2] = torch.arange(6.0)
    x.data[torch.tensor([1, 4])] = 0
    x[2:4] = x[4:] * 2
    x[1], x[5] = x[5].clone(), x[1].clone()


def into(x):
    torch.mul(x[:2], 3, out=x[4:])
    torch.aminmax(x[3:].clone(), dim=0, out=(x.view(2, 12).t()[:4, 0], x[1]))


def over_lists(x):
    torch._foreach_add_([x, x[1:], x.view(3, 8)[1], x.view(3, 8)[2]], 1)
    torch._foreach_mul_([x[0], x[5]], [x[5], x[0]])


def reshape_in_place(x):
    view = x[1:].t_().unsqueeze_(0)
    x.neg_()
    return view[0, 1].zero_(), view


def rebind(x):
    old, new = x[1], x * 2
    x.data = new
    new[1].zero_()
    x[2].fill_(3)
    return old, new


def copied_together(x):
    twin, row = copy.deepcopy([x, x[4]])
    row.zero_()
    return twin.add_(1), row


def conjugate(x):
    numbers = torch.view_as_complex(x.view(6, 2, 2))
    conjugates = numbers.conj()
    conjugates.imag.add_(1)
    numbers.mul_(2j)
    return conjugates


def copies_where_torch_does(x):
    turned = x.t() * 2
    for made in (turned.contiguous(), turned.t().contiguous(), x.t().flatten(), x.reshape(-1)):
        made.add_(1)
    return turned


def in_inference_mode(x):
    row = x[4]
    with torch.inference_mode():
        other, made = x.detach().narrow(0, 3, 2), x * 2
        other.add_(1)
        part = made.reshape(-1)[5:]
        made.add_(row[0])
    x.mul_(2)
    return row, other, part, made[1], x._version


PROGRAMS = [
    *(assign, into, over_lists, reshape_in_place, rebind, copied_together, conjugate),
    *(copies_where_torch_does, in_inference_mode),
]


@pytest.mark.filterwarnings("ignore:.*has no generated kernel")
@pytest.mark.parametrize("program", PROGRAMS)
@on_ranks(2)
def test_updates(program):
    assert_as_on_one_device(lambda x: (program(x), x))


@exhaustive
@pytest.mark.filterwarnings("ignore:.*has no generated kernel")
@pytest.mark.parametrize("cut", CUTS[:2], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
@on_ranks(4)
def test_updates_under_other_specs(program, cut):
    assert_as_on_one_device(lambda x: (program(x), x), *cut)


@pytest.mark.parametrize(
    "name", [n if n == "flat" else pytest.param(n, marks=exhaustive) for n in list(VIEWS)[:10]]
)
@on_ranks(2)
def test_gradients_through_an_update_of_a_view(name):
    def program(x):
        y = x.requires_grad_() * 2
        earlier = y[1:4]
        view = y[3:] if name in ("split", "unbound") else VIEWS[name](y)
        view.mul_(VIEWS[name](x).sum())
        (y.square().sum() + earlier.sum()).backward()
        return y, x.grad

    assert_as_on_one_device(program)


@pytest.mark.parametrize("function", [torch.sin, sf.compile(torch.sin)], ids=["eager", "compiled"])
@on_ranks(2)
def test_a_backward_refuses_what_has_changed_through_a_view(function):
    x = sf.shard(torch.ones(6, 4, requires_grad=True), PAIR, P("tp"))
    y = function(x.t())
    x.detach()[1].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones_like(y))


@on_ranks(2)
def test_a_repeated_call_reads_a_view_as_it_is_now():
    x, double = sf.shard(torch.zeros(6, 4), PAIR, P("tp")), sf.compile(lambda row: row * 2)
    row = x[4]
    for step in range(4):
        x.fill_(step)
        assert double(row).tolist() == [2 * step] * 4


@on_ranks(2)
def test_a_view_of_the_shard_costs_no_copy():
    x = sf.shard(torch.ones(12, 4), PAIR, P(Split("tp", parts=3)))
    if Communicator.instance().rank() == 0:  # alone, so nothing may be sent
        views = [x.t(), x[:, 1], x.view(3, 4, 4), x.flatten(), x.expand(2, 12, 4), *x.split(4)]
        x.local.zero_()
        assert not any(view.local.any() for view in views)
        assert [views[n].spec for n in (2, -1)] == [P(None, "tp"), P("tp")]


@on_ranks(3)
def test_what_a_compiled_function_is_told():
    x, other = (sf.shard(torch.zeros(1, 4), PAIR, P("tp")) for _ in range(2))
    first, second, row = x.view(2, 2)[0], x.view(2, 2)[1], x[0]
    assert len({*map(memory_of, (x, first, row, x.data, x.local))}) == 1
    assert memory_of(x) != memory_of(other) != memory_of(other.reshard(P("tp")))
    for number, local in enumerate([placed(first).local, placed(second).local], 1):
        local.fill_(number)
    after_update(first, second)
    assert [x.tolist(), row.tolist(), x._version] == [[[1, 1, 2, 2]], [1, 1, 2, 2], 2]


@on_ranks(2)
def test_what_is_refused():
    x = sf.shard(torch.ones(6, 4), PAIR, P("tp"))
    for fail, message in (
        (lambda: x.t().view(-1), "view size is not compatible"),
        (lambda: x[:1].expand(6, 4).add_(1), "more than one element"),
        (lambda: x[1:].add_(x[:-1]), "some elements of the input"),
        (lambda: x[0].local.zero_(), "inference tensor"),
    ):
        with pytest.raises(RuntimeError, match=message):
            fail()
    row = x[0]
    x.add_(1)
    assert "not read since" in repr(row) and row.tolist() == [2] * 4
    x.local.zero_()
    with pytest.raises(ShardfuseError, match="take the view again"):
        row.full()
