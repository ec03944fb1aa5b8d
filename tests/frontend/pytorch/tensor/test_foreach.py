"""Ops over lists run once, on the local tensors, and give plain torch's results."""

import math
import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, ShardedTensor, Split
from shardfuse.frontend.pytorch.tensor import foreach
from shardfuse.launch.communicator import Communicator
from tests.frontend.pytorch.ranks import drawn, on_ranks

exhaustive = pytest.mark.exhaustive
GRID, LAST = sf.DeviceMesh([[0, 1], [2, 3]], ("dp", "tp")), sf.DeviceMesh([3, 2], ("tp",))
# Even, uneven, with empty shards, strided, replicated, on part of the job, 0-d, and plain.
CUTS = [
    ((4, 6), GRID, P("dp", "tp")),
    ((5, 3), GRID, P(None, "tp")),
    ((1, 3), GRID, P(("dp", "tp"))),
    ((12,), GRID, P(Split("tp", parts=3))),
    ((3,), GRID, P()),
    ((3, 2), LAST, P("tp")),
    ((), GRID, P()),
    ((2, 2), None, None),
]


def wholes(seed=0, dtype=torch.float64, cuts=CUTS):
    return [x.to(dtype) for x in drawn(*(shape for shape, *_ in cuts), seed=seed)]


def sharded(tensors, cuts=CUTS):
    pairs = zip(tensors, cuts, strict=True)
    return [sf.shard(x, mesh, spec) if mesh else x.clone() for x, (_, mesh, spec) in pairs]


def full(tensors):
    return [x.full() if isinstance(x, ShardedTensor) else x for x in tensors]


@pytest.fixture
def dispatches(monkeypatch):
    """A function that gives, and forgets, this rank's count of each op."""
    original, seen = ShardedTensor.__torch_dispatch__, {}

    def counting(cls, op, *rest, **named):
        seen.setdefault(threading.get_ident(), Counter())[op.overloadpacket.__name__] += 1
        return original(op, *rest, **named)

    monkeypatch.setattr(ShardedTensor, "__torch_dispatch__", classmethod(counting))
    return lambda: seen.pop(threading.get_ident(), Counter())


def stepped(make, place, steps=3):
    parameters = list(map(nn.Parameter, place(wholes())))
    optimizer = make(parameters)
    for step in range(1, steps + 1):
        for parameter, gradient in zip(parameters, place(wholes(step)), strict=True):
            parameter.grad = gradient
        optimizer.step()
    return parameters, optimizer


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        (AdamW, {"foreach": True}, 8),
        (AdamW, {"fused": True}, 1),
        (Adam, {"fused": True, "amsgrad": True, "lr": torch.tensor(0.1)}, 1),
        (SGD, {"fused": True, "momentum": 0.9, "nesterov": True}, 1),
        (SGD, {"fused": True}, 1),
        (SGD, {"foreach": True, "momentum": 0.9, "weight_decay": 0.1}, 4),
        (Adagrad, {"fused": True, "lr_decay": 0.1}, 1),
        (Adagrad, {"foreach": True}, 5),
        (torch.optim.RMSprop, {"foreach": True, "centered": True, "maximize": True}, 8),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
@on_ranks(4)
def test_a_step_is_plain_torchs_in_a_fixed_number_of_dispatches(kind, options, count, dispatches):
    expected, alone = stepped(lambda given: kind(given, **options), list)
    parameters, optimizer = stepped(lambda given: kind(given, **options), sharded)
    assert_close(full(parameters), expected)
    for own, other in zip(optimizer.state.values(), alone.state.values(), strict=True):
        assert_close(full(own.values()), list(other.values()))
    dispatches()
    optimizer.step()
    assert dispatches().total() == count


def test_optimizers_choose_lists_by_themselves_on_a_gpu(monkeypatch):
    from torch.optim.optimizer import _default_to_fused_or_foreach as choose

    parameter = nn.Parameter(sf.shard(torch.ones(2), sf.DeviceMesh([0]), P()))
    monkeypatch.setitem(
        choose.__globals__, "_get_foreach_kernels_supported_devices", lambda: ["cpu"]
    )
    assert choose([parameter], differentiable=False) == (False, True)


@on_ranks(4)
def test_a_fused_step_takes_strided_tensors_and_state_that_is_sharded_otherwise():
    x, gradient, momentum = drawn((4, 6), (4, 6), (4, 6))
    expected = nn.Parameter(x.clone())
    local = sf.shard(x, GRID, P("dp")).local.T.contiguous().T
    parameter = nn.Parameter(sf.from_local(local, GRID, P("dp"), x.shape))
    expected.grad, parameter.grad = gradient, sf.shard(gradient, GRID, P(None, "tp"))
    buffers = momentum.clone(), momentum.clone()
    for own, buffer in zip((expected, parameter), buffers, strict=True):
        optimizer = SGD([own], 0.1, momentum=0.5, fused=True)
        optimizer.state[own]["momentum_buffer"] = buffer
        optimizer.step()
    assert_close([parameter.full(), buffers[1]], [expected, buffers[0]])
    assert not torch.equal(buffers[1], momentum)


FACTORS = [0.5 * n for n in range(len(CUTS))]
CALLS = {
    "add": lambda a, b: torch._foreach_add(a, b, alpha=2),
    "addcmul_": lambda a, b: torch._foreach_addcmul_(a, b, b, torch.tensor(FACTORS)),
    "addcdiv": lambda a, b: torch._foreach_addcdiv(a, b, a, FACTORS),
    "mul_": lambda a, b: torch._foreach_mul_(a, a[5].sum()),
    "pow": lambda a, b: torch._foreach_pow(2, a),
    "lerp_": lambda a, b: torch._foreach_lerp_(a, b, 0.25),
    "copy_": lambda a, b: torch._foreach_copy_(a, b),
    "zero_": lambda a, b: torch._foreach_zero_(a),
    "maximum": lambda a, b: torch._foreach_maximum(a, b),
    "max": lambda a, b: torch._foreach_max(a),
}


@pytest.mark.parametrize(
    "name", [n if n == "addcmul_" else pytest.param(n, marks=exhaustive) for n in CALLS]
)
@on_ranks(4)
def test_rows_of_any_layouts(name):
    others = [((4, 6), GRID, P("tp")), *CUTS[1:4], ((3,), None, None), *CUTS[5:7]]
    others.append(((2, 2), GRID, P("dp")))
    plain, given = wholes(), sharded(wholes())
    expected = CALLS[name](plain, wholes(1))
    results = CALLS[name](given, sharded(wholes(1), others))
    assert_close([*full(results or []), *full(given)], [*(expected or []), *plain])


@on_ranks(4)
def test_results_keep_their_specs_and_gradients():
    leaves = [x.requires_grad_() for x in sharded(wholes())[:2]]
    results = torch._foreach_mul(leaves, leaves)
    assert [x.spec for x in results] == [spec for *_, spec in CUTS[:2]]
    gradients = torch.autograd.grad(results, leaves, list(map(torch.ones_like, results)))
    assert_close(full(gradients), [2 * x for x in wholes()[:2]])


@pytest.mark.parametrize("order", [2, 1, 0, 3.5, math.inf, -math.inf, -1])
@on_ranks(4)
def test_norms_are_those_of_the_whole_tensors(order):
    cuts = CUTS + [((0, 2), GRID, P("dp"))] * (order == 2)
    given = wholes(cuts=cuts)
    given[0][3, 5], given[1][0, 0] = math.nan, 0
    norms = torch._foreach_norm(sharded(given, cuts), order)
    assert_close(full(norms), list(torch._foreach_norm(given, order)), equal_nan=True)


@pytest.mark.parametrize("dtype", [None, torch.float32])
@on_ranks(4)
def test_the_norm_of_halves_is_rounded_once(dtype):
    given = wholes(dtype=torch.bfloat16)
    norms = [x.local for x in torch._foreach_norm(sharded(given)[:5], 2, dtype)]
    expected = [x.double().norm().to(dtype or torch.bfloat16) for x in given[:5]]
    assert_close(norms, expected, **{} if dtype else {"rtol": 0, "atol": 0})


@pytest.mark.parametrize("cuts", [CUTS[1:2] * 20 + CUTS[4:5] * 20, CUTS], ids=["alike", "any"])
def test_clipping(cuts, dispatches, monkeypatch):
    gathers, moved = [], foreach.moved

    def counting(tensor, target):
        if target and target is not tensor.distribution and not Communicator.instance().rank():
            gathers.append(tensor.shape)
        return moved(tensor, target)

    def clipped(place):
        parameters = list(map(nn.Parameter, place(wholes(0, cuts=cuts))))
        for parameter, gradient in zip(parameters, place(wholes(1, cuts=cuts)), strict=True):
            parameter.grad = gradient
        dispatches()
        norm = nn.utils.clip_grad_norm_(parameters, 0.5)
        return dispatches(), full([norm, *(parameter.grad for parameter in parameters)])

    @on_ranks(4)
    def check():
        counts, results = clipped(lambda tensors: sharded(tensors, cuts))
        assert_close(results, clipped(list)[1])
        assert counts["_foreach_norm"] == counts["_foreach_mul_"] == 1 and counts.total() <= 8

    monkeypatch.setattr(foreach, "moved", counting)
    check()
    assert gathers == ([(2, 2, 2), (2, 2), (2, 1)] if cuts is CUTS else [(2, 20)])


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
@on_ranks(4)
def test_all_ranks_skip_a_step_whose_gradient_overflows_on_one(options):
    def trained(place):
        parameters = list(map(nn.Parameter, place(wholes(0, torch.float32))))
        optimizer, scaler = SGD(parameters, 0.1, **options), torch.amp.GradScaler("cpu", 4.0)
        for corner in (1, math.inf, 1):
            scaler.scale(torch.ones(()))
            gradients = wholes(1, torch.float32)
            gradients[0][3, 5] = corner
            for parameter, gradient in zip(parameters, place(gradients), strict=True):
                parameter.grad = gradient
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
        return full(parameters)

    assert_close(trained(sharded), trained(list))


UPDATES = {
    "one tensor": lambda x: x.mul_(2),
    "detached": lambda x: x.detach().mul_(2),
    "list": lambda x: torch._foreach_mul_([x], 2),
    "fused": lambda x: SGD([x], 0.1, fused=True).step(),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_a_backward_refuses_a_parameter_that_has_changed(name, is_compiled):
    x = nn.Parameter(sf.shard(torch.ones(4), sf.DeviceMesh([0]), P()))
    x.grad = torch.ones_like(x)
    y = (sf.compile(torch.square) if is_compiled else torch.square)(x)
    x.data.mul_(1)  # as in torch, this goes unseen
    y.backward(torch.ones_like(y), retain_graph=True)
    with torch.no_grad():
        UPDATES[name](x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones_like(y))


@on_ranks(4)
def test_bad_lists():
    x, plain = sharded(wholes())[0], torch.ones(2)
    torch._foreach_add_([plain, x], 1)
    assert plain._version == x._version == 1
    with pytest.raises(RuntimeError, match="make them as long"):
        torch._foreach_add_([x], [1, 2])
