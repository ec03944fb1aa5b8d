"""Every optimizer and scheduler of torch takes one device's steps."""

import contextlib
import copy
import inspect
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import InputError
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.arrangements import (
    ARRANGEMENTS,
    TP,
    arrangements,
    assert_as_on_one_device,
    batch,
    net,
    square_loss,
    train,
)
from tests.frontend.pytorch.one_device import filled, whole
from tests.frontend.pytorch.ranks import on_ranks

exhaustive = pytest.mark.exhaustive
# Each is used by the optimizers that have it.
OPTIONS = {
    "amsgrad": True, "maximize": True, "weight_decay": 0.1, "momentum": 0.9, "nesterov": True,
    "centered": True, "decoupled_weight_decay": True, "lr_decay": 0.1, "t0": 1,
    "initial_accumulator_value": 0.5,
}  # fmt: skip


def subclasses(module, base):
    found = (getattr(module, name) for name in module.__all__)
    return {x.__name__: x for x in found if isinstance(x, type) and base in x.__mro__[1:]}


# LBFGS and SparseAdam have tests of their own.
OPTIMIZERS = subclasses(optim, optim.Optimizer)
del OPTIMIZERS["LBFGS"], OPTIMIZERS["SparseAdam"]
QUICK = {"Adafactor": None, "AdamW": "own batches, fsdp", "Muon": "own batches, fsdp"}


def variants(kind):
    """Its defaults, and each implementation with all options on, groups and a tensor's rate."""
    accepted = inspect.signature(kind).parameters
    options = {name: value for name, value in OPTIONS.items() if name in accepted}

    def make(model, **chosen):
        given = [x for x in model.parameters() if x.ndim == 2 or kind is not optim.Muon]
        groups = [{"params": given[:1], "lr": 0.02}, {"params": given[1:]}]
        return kind(groups, **{"lr": 0.01} | chosen)

    rate = {"lr": torch.tensor(0.01)}  # Adam refuses that with foreach
    ways = {"params": rate, "foreach": {"foreach": True}, "fused": {"fused": True, **rate}}
    return [make, *(partial(make, **options, **way) for x, way in ways.items() if x in accepted)]


def steps_and_resumes(kind, model, loss):
    states = []
    for make in variants(kind):
        train(model, loss, first := make(model), range(2))
        (second := make(model)).load_state_dict(first.state_dict())
        train(model, loss, second, [2])
        states.append(copy.deepcopy(second).state_dict()["state"])
    return states


@pytest.mark.parametrize(
    ("name", "arrangement"),
    [
        pytest.param(name, x, marks=() if x == QUICK.get(name, "own batches") else exhaustive)
        for name in OPTIMIZERS
        for x in ARRANGEMENTS
    ],
)
def test_every_optimizer(name, arrangement):
    tolerances = {"rtol": 1e-2, "atol": 1e-3} if name == "Muon" else {}
    assert_as_on_one_device(arrangement, partial(steps_and_resumes, OPTIMIZERS[name]), **tolerances)


@pytest.mark.parametrize("name", [pytest.param(x, marks=exhaustive) for x in OPTIMIZERS])
def test_bfloat16_parameters(name):
    """With given gradients, so that only the step rounds."""

    def program(model, loss):
        states = []
        for make in variants(OPTIMIZERS[name]):
            optimizer = make(model)
            if name == "SGD" and optimizer.defaults["fused"]:
                continue  # torch's CPU kernel updates only the last few elements of a plain tensor
            for step in range(2):
                for parameter in model.parameters():
                    parameter.grad = (parameter.detach() + step).cos()
                optimizer.step()
            states.append(optimizer.state_dict()["state"])
        return states

    assert_as_on_one_device("tensor", program, lambda: net().bfloat16())


@arrangements()
def test_the_adafactor_of_transformers(arrangement):
    from transformers.optimization import Adafactor

    def program(model, loss):
        train(model, loss, Adafactor(model.parameters(), beta1=0.9, weight_decay=0.1))

    assert_as_on_one_device(arrangement, program)


@pytest.mark.parametrize("search", [pytest.param(None, marks=exhaustive), "strong_wolfe"])
@arrangements("own batches")
def test_lbfgs_branches_on_the_mean_loss(arrangement, search):
    def program(model, loss):
        def closure():
            optimizer.zero_grad()
            (value := loss(model, 0)).backward()
            return value

        optimizer = optim.LBFGS(model.parameters(), max_iter=3, line_search_fn=search)
        return [optimizer.step(closure), float(optimizer.step(closure=lambda: closure().item()))]

    assert_as_on_one_device(arrangement, program)


@arrangements()
def test_state_from_one_device_and_gradients_that_no_sync_has_left(arrangement):
    def program(model, loss):
        train(twin := net(), lambda *_: square_loss(twin, batch(9)), first := make(twin))
        (optimizer := make(model)).load_state_dict(first.state_dict())
        for step in range(2):
            with getattr(model, "no_sync", contextlib.nullcontext)():
                loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def make(model):
        return optim.AdamW(model.parameters(), 0.01, foreach=True)

    assert_as_on_one_device(arrangement, program)


@arrangements("own batches")
def test_steps_inside_the_backward_outlast_a_conversion(arrangement):
    def program(model, loss):
        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        optimizers = {x: optim.Adam([x], 0.01) for x in model.parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        model.to("cpu").float().double()
        for number in range(3):
            loss(model, number).backward()
        assert all(x.grad is None for x in model.parameters())

    assert_as_on_one_device(arrangement, program)


def test_every_scheduler():
    def two(optimizer):
        return [lr_scheduler.ConstantLR(optimizer, 0.5, 1), lr_scheduler.StepLR(optimizer, 1)]

    arguments = {
        "LambdaLR": [lambda n: 0.5**n], "MultiplicativeLR": [lambda n: 0.5], "StepLR": [1],
        "MultiStepLR": [[1]], "ExponentialLR": [0.5], "CosineAnnealingLR": [3],
        "CosineAnnealingWarmRestarts": [2], "CyclicLR": [0.01, 0.1, 2], "OneCycleLR": [0.1, 9],
        "ReduceLROnPlateau": ["max", 0.5, 0],
    }  # fmt: skip

    def program(model, loss):
        rates = []
        for name, kind in subclasses(lr_scheduler, lr_scheduler.LRScheduler).items():
            optimizer = optim.SGD(model.parameters(), torch.tensor(0.01), momentum=0.5)
            if name == "SequentialLR":
                scheduler = kind(optimizer, two(optimizer), [1])
            elif name == "ChainedScheduler":
                scheduler = kind(two(optimizer))
            else:
                scheduler = kind(optimizer, *arguments.get(name, ()))
            for step in range(2):
                train(model, loss, optimizer, [step])
                metric = model.first.weight.detach().norm() - step
                scheduler.step(*[metric] * (name == "ReduceLROnPlateau"))
            rates.append(float(optimizer.param_groups[0]["lr"]))
        return rates

    assert_as_on_one_device("own batches, fsdp", program)


@exhaustive
@pytest.mark.parametrize("arrangement", ["own batches", "own batches, fsdp"])
def test_rates_that_follow_each_ranks_own_loss_are_refused(arrangement):
    mesh, plan, axis, _ = ARRANGEMENTS[arrangement]

    def run(job):
        model = sf.parallelize(net(), mesh, plan, data_parallel=axis)
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        with pytest.raises(InputError, match=r"different ops or numbers|differs between"):
            for step in range(4):
                train(model, lambda model, n: square_loss(model, batch(n)), optimizer, [step])
                scheduler.step(step if job.rank() else -step)

    simulate(2, run)


@pytest.mark.parametrize("kind", [nn.Embedding, pytest.param(nn.EmbeddingBag, marks=exhaustive)])
@pytest.mark.parametrize(
    "arrangement", ["fsdp", pytest.param("own batches, fsdp", marks=exhaustive)]
)
def test_sparse_embeddings_train_with_dense_gradients(arrangement, kind):
    def program(model, loss):
        train(model, loss, optim.SGD(model.parameters(), 0.5, momentum=0.5))
        train(model, loss, optim.Adagrad(model.parameters(), 0.5))

    def loss(model, rows):
        return model((rows.abs() * 2).long().clamp(max=8)).square().mean()

    def make():
        return filled(nn.Sequential(kind(9, 3, sparse=True))).double()

    assert_as_on_one_device(arrangement, program, make, loss)


@on_ranks(2)
def test_what_needs_a_sparse_gradient_is_refused():
    model = sf.parallelize(nn.Embedding(9, 3, sparse=True), TP, {"*": P("tp")})
    tokens = torch.tensor([1, 7])
    model(tokens).sum().backward()
    with pytest.raises(InputError, match=r"SparseAdam needs sparse gradients.*use Adam"):
        optim.SparseAdam(model.parameters()).step()
    with pytest.raises(InputError, match="sparse=False"):
        F.embedding(tokens, model.weight, sparse=True).sum().backward()
    with pytest.raises(InputError, match="sparse=False"):
        model.weight.grad.to_sparse()


def test_an_optimizer_of_the_original_module_warns_unless_that_is_trained():
    def loss(model, step):
        return square_loss(model, batch(step))

    original = net()
    optimizer = optim.SGD(original.parameters(), 0.1)
    parallel = sf.parallelize(original, sf.DeviceMesh([0]), {})
    with pytest.warns(UserWarning, match=r"Make the optimizer from .* parallelize") as caught:
        train(parallel, loss, optimizer)
    assert caught[0].filename.endswith("arrangements.py")
    with warnings.catch_warnings(action="error"):
        train(original, loss, optimizer)
        parallel.zero_grad()
        for other in (parallel, copy.deepcopy(original), net()):
            optim.SGD(other.parameters(), 0.1).step()


@pytest.mark.parametrize("how", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_the_original_warns(how):
    getattr((original := net()).last.bias, how)(whole)
    with pytest.warns(UserWarning, match=r"last\.bias has a gradient hook"):
        sf.parallelize(original, sf.DeviceMesh([0]), {})


@pytest.mark.parametrize(
    ("dtype", "options", "is_fused"),
    [
        (torch.float32, {}, True),
        (torch.float32, {"foreach": False}, False),
        (torch.bfloat16, {}, False),
    ],
)
def test_adam_is_fused_where_that_changes_nothing(dtype, options, is_fused):
    model = sf.parallelize(nn.Linear(2, 2, dtype=dtype), sf.DeviceMesh([0]), {})
    optimizer, seen = optim.AdamW(model.parameters(), **options), []
    optimizer.register_step_pre_hook(lambda own, *_: seen.append(own.param_groups[0]["fused"]))
    model(torch.ones(2, dtype=dtype)).sum().backward()
    optimizer.step()
    assert seen == [is_fused or None] and optimizer.state_dict()["param_groups"][0]["fused"] is None
