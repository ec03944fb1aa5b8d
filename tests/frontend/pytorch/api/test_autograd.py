"""Autograd sees a compiled function as it sees the function itself, or says that it cannot."""

import sys
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import shardfuse as sf
from tests.frontend.pytorch.one_device import as_on_one_device, filled

X = torch.tensor([0.0, 1.0, 2.0, 0.0])


def leaf(on):
    return on.shard(X.clone().requires_grad_(), "x")


class Constant(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.sum())
    backward = staticmethod(lambda context, gradient: torch.ones(4))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -gradient)


@as_on_one_device()
def test_an_unused_result_adds_nothing_to_a_gradient(on):
    function = on.compile(lambda x, y: (x.square().sum(), (x * y).sqrt(), Constant.apply(x)))
    found = []
    for used in (0, 2):
        function(x := leaf(on), y := leaf(on))[used].backward()
        found += [x.grad, y.grad]
    return found


@as_on_one_device()
def test_hooks_and_histories_of_tensors_that_are_closed_over(on):
    weight, x = X.clone().requires_grad_(), leaf(on)
    weight.register_hook(lambda gradient: gradient * 0.5)
    doubled = weight * 2
    on.compile(lambda x: (x * weight + doubled).sum())(x).backward()
    return weight.grad, x.grad


@as_on_one_device()
def test_custom_functions_and_hooks_inside(on):
    layer = on.parallelize(filled(nn.Linear(4, 1)), {"weight": sf.P(None, "x")})

    def function(x):
        (y := x * Reversed.apply(layer.weight) * layer.weight).register_hook(lambda g: g * 3)
        return y.sum(), Reversed.apply(x)

    loss, flipped = on.compile(function)(x := leaf(on))
    (loss + flipped.sum()).backward()
    return layer.weight.grad, x.grad


@as_on_one_device()
def test_a_gradient_flows_through_arguments_that_are_updated(on):
    def add(hidden, total, x):
        hidden += x.sin()
        total[1:] = x[1:] * 2
        return hidden.square().sum()

    x, total = leaf(on), torch.zeros(4)
    hidden = x * 2
    (on.compile(add)(hidden, total, x) + hidden.sum() + total.sum()).backward()
    return hidden, total, x.grad


@as_on_one_device()
def test_a_function_that_turns_gradients_on(on):
    @torch.enable_grad()
    def slope(x):
        return torch.autograd.grad(x.requires_grad_().pow(3).sum(), x, create_graph=True)[0]

    with torch.no_grad():
        first = on.compile(slope)(x := X.clone())
    first.sum().backward()
    return first, x.grad


@as_on_one_device(ranks=1, op_by_op="forward-mode")
def test_forward_mode(on):
    function = on.compile(torch.sin)
    for _ in range(3):
        function(X)
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(X, X + 1))).tangent


@as_on_one_device(op_by_op="torch.func transform")
def test_transforms_around_a_compiled_function(on):
    return torch.vmap(torch.func.grad(on.compile(torch.sin)))(X)


def test_a_leaf_cannot_be_updated_in_place():
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
        sf.compile(lambda x: x.add_(1))(X.clone().requires_grad_())


def test_create_graph_is_refused():
    y = sf.compile(torch.sin)(x := X.clone().requires_grad_())
    with pytest.raises(
        sf.ShardfuseError, match=r"create_graph=True .* calls torch\.autograd\.grad"
    ):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@as_on_one_device(ranks=1, op_by_op="force_eager")
def test_the_remedy_for_a_refused_gradient(on):
    function = on.compile(lambda x: (features := x.tanh(), features.square().sum()))
    with torch.compiler.set_stance("force_eager"):
        features, loss = function(x := leaf(on))
    (slope,) = torch.autograd.grad(loss, features, create_graph=True)
    slope.square().sum().backward()
    return slope, x.grad


ASKS = {
    "grad": lambda features, loss: torch.autograd.grad(loss + features.sum(), features),
    "inputs": lambda features, loss: loss.backward(inputs=[features]),
    "retain": lambda features, loss: (features.retain_grad(), loss.backward()),
    "hook": lambda features, loss: (features.register_hook(torch.neg), loss.backward()),
}


@pytest.mark.parametrize("name", ASKS)
def test_a_gradient_between_results_is_refused_and_no_other(name):
    function = sf.compile(lambda x: (features := x.tanh(), features.sum()))
    features, loss = function(x := X.clone().requires_grad_())
    (found,) = torch.autograd.grad(loss, x, retain_graph=True)
    torch.testing.assert_close(found, 1 - X.tanh() ** 2)
    assert torch.autograd.grad(features.sum(), features)[0].tolist() == [1] * 4
    with pytest.raises(sf.ShardfuseError, match="was computed from another"):
        ASKS[name](features, loss)


def test_state_that_only_the_backward_reads_must_stay_until_then():
    settings = {"factor": 2}

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * settings["factor"])

    function, x = sf.compile(lambda x: Scaled.apply(x)), X.clone().requires_grad_()
    for settings["factor"] in (2, 3):
        assert torch.autograd.grad(function(x).sum(), x)[0][0] == settings["factor"]
    y, settings["factor"] = function(x), 4
    with pytest.raises(sf.ShardfuseError, match="changed since the forward"):
        y.sum().backward()


@pytest.mark.parametrize("retains", [False, True])
def test_the_backward_frees_each_activation_after_its_last_use(retains):
    def chain(x, weight):
        for _ in range(4):
            x = (x @ weight).sin()
        return x.sum()

    def noted(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def trace(frame, event, argument):
        if frame.f_code.co_filename != "<shardfuse host program>":
            return None
        alive.append(sum(storage() is not None for storage in saved))
        return trace

    x, weight, saved, alive = torch.randn(8, 8), torch.randn(8, 8, requires_grad=True), [], []
    with torch.autograd.graph.saved_tensors_hooks(noted, lambda x: x):
        loss = sf.compile(chain)(x, weight)
    sys.settrace(trace)
    try:
        loss.backward(retain_graph=retains)
    finally:
        sys.settrace(None)
    assert alive[0] > 5 and alive[-1] == (alive[0] if retains else 2) and (retains or 4 in alive)
    if retains:
        torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], weight.grad)


@as_on_one_device()
def test_gradients_that_are_zero_and_have_no_memory(on):
    """That of `sgn` is such a tensor."""
    x, plain = on.shard(torch.ones(4).requires_grad_(), "x"), torch.ones(4).requires_grad_()
    on.compile(torch.sgn)(x).sum().backward()
    on.compile(torch.sin)(plain).sgn().sum().backward()
    return x.grad, plain.grad
