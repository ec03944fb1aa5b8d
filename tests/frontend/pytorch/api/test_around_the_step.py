"""Clipping, loss scaling, weight averaging and conversions give one device's results."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn import utils
from torch.optim import swa_utils

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import InputError
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.arrangements import (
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


def gradients(model):
    return whole([x.grad for x in model.parameters()])


@pytest.mark.parametrize("foreach", [pytest.param(False, marks=exhaustive), True])
@arrangements("own batches, fsdp")
def test_clipping(arrangement, foreach):
    def program(model, loss):
        results, parameters = [], list(model.parameters())
        for order in (2, 1, 0, 3.5, "inf", -math.inf):
            model.zero_grad()
            with getattr(model, "no_sync", contextlib.nullcontext)():
                loss(model, 0).backward()
            norm = utils.clip_grad_norm_(parameters, 0.01, order, True, foreach)
            results += [float(norm), gradients(model)]
        loss(model, 1).backward()
        utils.clip_grad_value_(parameters, 0.05, foreach)
        total = utils.get_total_norm([x.grad for x in parameters], foreach=foreach)
        utils.clip_grads_with_norm_(parameters, 0.1, total, foreach)
        results += [total, gradients(model)]
        model.first.weight.grad[4, 5] = math.nan
        with pytest.raises(RuntimeError, match="non-finite"):
            utils.clip_grad_norm_(parameters, 1, error_if_nonfinite=True, foreach=foreach)
        return results

    assert_as_on_one_device(arrangement, program)


@arrangements()
def test_parameters_as_one_vector(arrangement):
    def program(model, loss):
        vectors = [utils.parameters_to_vector(model.parameters()).detach() / 2]
        vectors.append(whole(vectors[0]).flip(0))
        if arrangement == "part plain":  # a plain parameter cannot be a view of a sharded vector
            vectors[0] = whole(vectors[0])
        results = []
        for vector in vectors:
            utils.vector_to_parameters(vector, model.parameters())
            train(model, loss, optim.SGD(model.parameters(), 0.1))
            results.append(whole(utils.parameters_to_vector(model.parameters())))
        return results

    assert_as_on_one_device(arrangement, program)


@pytest.mark.parametrize("options", [{}, pytest.param({"fused": True}, marks=exhaustive)], ids=str)
@arrangements("own batches, fsdp")
def test_all_ranks_skip_the_step_that_overflows_in_one_place(arrangement, options):
    """Under data_parallel it is one replica's batch, and otherwise one rank's shard."""

    def program(model, loss):
        optimizer = optim.AdamW(model.parameters(), 0.01, **options)
        scaler, scales = torch.amp.GradScaler("cpu", 64.0, growth_interval=2), []
        for step in range(4):
            optimizer.zero_grad()
            value = loss(model, step)
            if step == 1 and hasattr(model, "no_sync"):
                value = value * (math.inf if model.forward.model.replica.number else 1)
            scaler.scale(value).backward()
            if step == 1 and not hasattr(model, "no_sync"):
                model.first.weight.grad[4, 5] = math.inf
            if step % 2 == bool(options):
                scaler.unscale_(optimizer)
                utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [64, 32, 32, 64]

    assert_as_on_one_device(arrangement, program, lambda: net().float())


@arrangements()
def test_a_scale_too_large_for_float16_backs_off(arrangement):
    def program(model, loss):
        optimizer = optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-24)
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                value = loss(model, step)
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 64

    assert_as_on_one_device(arrangement, program, lambda: net().float(), rtol=1e-3, atol=1e-4)


@arrangements("own batches, fsdp")
def test_weight_averaging(arrangement):
    ways = [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.5)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5), "use_buffers": True},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn(), "device": "cpu"},
    ]

    def program(model, loss):
        averages = [swa_utils.AveragedModel(model, **way) for way in ways]
        by_hand = copy.deepcopy(model).requires_grad_(False)
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = swa_utils.SWALR(optimizer, 0.01, anneal_epochs=2)
        for step in range(3):
            train(model, loss, optimizer, [step])
            scheduler.step()
            for average in averages:
                average.update_parameters(model)
            for old, new in zip(by_hand.parameters(), model.parameters(), strict=True):
                old.data = 0.75 * old.data + 0.25 * new.data
        with torch.no_grad():
            outputs = [each(batch(7)) for each in (averages[0], by_hand, model)]
        return [outputs, [dict(each.state_dict()) for each in (*averages, by_hand)]]

    assert_as_on_one_device(arrangement, program)


def with_batch_norm():
    model = net()
    model.first = filled(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5))).double()
    return model


@exhaustive
@pytest.mark.parametrize("arrangement", ["fsdp", "pipeline", "own batches, fsdp"])
@pytest.mark.filterwarnings("ignore:.* runs op by op")  # a cumulative average reads its count
def test_the_statistics_of_an_average(arrangement):
    def program(model, loss):
        average = swa_utils.AveragedModel(model, use_buffers=True)
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            train(model, lambda model, n: square_loss(model, batch(n)), optimizer, [step])
            average.update_parameters(model)
        before = whole(dict(average.state_dict()))
        swa_utils.update_bn(map(batch, range(3)), average)
        return [before, dict(average.state_dict()), average.eval()(batch(7))]

    assert_as_on_one_device(arrangement, program, with_batch_norm)


@arrangements()
def test_a_conversion_takes_gradients_along(arrangement):
    def program(model, loss):
        optimizer = optim.SGD(model.parameters(), 0.1)
        with getattr(model, "no_sync", contextlib.nullcontext)():
            loss(model, 0).backward()
        pending = loss(model, 1)
        model.to("cpu")
        pending.backward()
        model.float()
        optimizer.step()
        train(model, loss, optimizer)
        return [gradients(model), dict(copy.deepcopy(model).half().state_dict())]

    assert_as_on_one_device(arrangement, program)


@on_ranks(2)
def test_a_plain_tensor_refuses_sharded_data():
    plain, sharded = nn.Parameter(torch.zeros(4)), sf.shard(torch.ones(4), TP, P("tp"))
    for mode in (torch.enable_grad, torch.inference_mode):
        with pytest.raises(InputError, match=r"assign its \.full"), mode():
            plain.data = sharded
    with pytest.raises(InputError, match=r"assign its \.full"):
        utils.vector_to_parameters(sharded, [plain])
    assert plain.tolist() == [0] * 4


@on_ranks(2)
def test_a_conversion_keeps_ties_specs_and_attributes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[0].weight.no_decay = True
    parallel = sf.parallelize(model, TP, {"0.weight": P("tp")}).bfloat16()
    weight = parallel[0].weight
    assert weight is parallel[1].weight and weight.no_decay and weight.spec == P("tp")
    assert weight.dtype == weight.local.dtype == torch.bfloat16 and weight.local.shape == (2, 4)
    weight.data = weight.data.float()
    assert weight.local.dtype == torch.float32 and isinstance(weight, nn.Parameter)
    with pytest.raises(InputError, match="keeps its shape"):
        weight.data = torch.ones(Communicator.instance().size())
