"""What a program repeats is worked out once, and what only looks repeated stays apart."""

import gc
import random
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from examples.training import Regressor
from tests.frontend.pytorch.one_device import as_on_one_device, filled
from tests.frontend.pytorch.ranks import captures, drawn, kinds, on_ranks

P = sf.P


@pytest.mark.parametrize("plan", [{}, {"*.up.*": P("x"), "*.down.weight": P(None, "x")}])
@on_ranks(2)
def test_layers_share_their_kernels(plan):
    def distinct(layers):
        model = sf.parallelize(filled(Regressor(layers, 4)), sf.DeviceMesh([0, 1], ["x"]), plan)
        forward = model.explain(*drawn([6, 4], [6, 4], dtype=torch.float32))
        return [len(x._program.kernels) for x in (forward, forward.backward)]

    assert distinct(3) == distinct(7)


class Block(nn.Module):
    def __init__(self, gain=2.0, start=0, width=4):
        super().__init__()
        self.gain, self.start = gain, start
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)

    def forward(self, x):
        hidden = self.up(x).tanh().roll(self.start, 0)
        return x + self.down(hidden / (hidden.square().mean(0) + self.gain))


@as_on_one_device()
def test_layers_that_differ_in_a_number_a_size_or_a_hook(on):
    options = [{}, {"gain": 3.0}, {}, {"start": 1}, {"width": 6}, {}, {}]
    model = filled(nn.Sequential(*(Block(**own) for own in options))).double()
    model[5].register_forward_hook(lambda module, given, result: result.flip(0))
    model = on.parallelize(model, {"*.up.*": P("x"), "*.down.weight": P(None, "x")})
    (loss := model(*drawn([5, 4])).square().sum()).backward()
    return loss, [weight.grad for weight in model.parameters()]


@as_on_one_device()
def test_results_of_one_form_do_not_share_their_updates(on):
    def function(x):
        first, second = x.sin(), x.sin()
        squares = first.square()  # its backward reads the first
        second.t_().mul_(2)
        return (squares + x.sin()).sum() + second[0].sum()

    (x,) = drawn([3, 2])
    loss = on.compile(function)(x.requires_grad_())
    return loss, torch.autograd.grad(loss, x)


@as_on_one_device(op_by_op="address")
def test_results_of_one_form_do_not_seem_to_share_memory(on):
    return on.compile(lambda x: x * x.exp().is_set_to(x.exp()))(torch.ones(3))


@on_ranks(2)
def test_equal_calls_and_collectives_are_made_once():
    def function(x, weight):
        return F.linear(x * 2, weight).relu() + F.linear(x * 2, weight), F.linear(x * 3, weight)

    mesh, wholes = sf.DeviceMesh([0, 1], ["x"]), drawn([9000, 4], [5, 4])
    shards, compiled = [sf.shard(x, mesh, P(None, "x")) for x in wholes], sf.compile(function)
    torch.testing.assert_close([y.full() for y in compiled(*shards)], function(*wholes))
    plan = compiled.explain(*shards)
    assert len(plan.library_calls) == 2 and kinds(plan) == {"all_reduce": 2}


@as_on_one_device()
def test_equal_results_are_still_two_tensors(on):
    (x,) = drawn([3, 3])
    first, second, third = on.compile(lambda x: (x @ x, (x @ x).t(), x @ x))(x)
    first.zero_(), second.add_(1)
    return first, second, third


def test_equal_draws_are_still_two():
    def function(x):
        return [F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) for _ in range(2)]

    assert not torch.equal(*sf.compile(function)(*drawn([2, 9, 4])))


@as_on_one_device(ranks=1, op_by_op="cannot be followed")
def test_a_refusal_that_the_function_drops_still_counts(on):
    gains = [2.0]

    def function(x):
        with suppress(BaseException):
            random.random()
        return x * gains[0]

    compiled, results = on.compile(function), []
    for gains[0] in (2.0, 3.0):
        results.append(compiled(torch.ones(2)))
    return results


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_first_call_leaves_the_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        sf.compile(torch.neg)(torch.ones(2))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize(("paddings", "count"), [(1, 1), (4, 2)])
def test_a_size_that_is_padded_again_and_again_is_fixed(paddings, count):
    def windows(x):
        for width in (3, 2, 5, 4)[:paddings]:
            x = F.pad(x, (0, -x.shape[0] % width)).view(-1, width).sum(1)
        return x

    compiled = sf.compile(windows, fullgraph=True)
    for x in drawn([1000], [2080]):
        torch.testing.assert_close(compiled(x), windows(x))
    assert captures(compiled) == count
