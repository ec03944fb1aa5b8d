"""Runs a training program on a small model under each parallelism, and on one device."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import nn

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import filled, whole
from tests.frontend.pytorch.ranks import drawn


class Net(nn.Module):
    """Two ranks get 3 and 2 of the first layer's rows, and one gets none of the last's."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 5), nn.Linear(5, 1)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.last(self.first(x / 4).tanh()) * self.gain


class Arrangement(NamedTuple):
    mesh: sf.DeviceMesh
    plan: dict
    data_parallel: str | None = None
    has_plain_layer: bool = False


def _stages(first, last):
    return {"first.*": (P(), first), "last.*": (P(), last)}


TP, DP = sf.DeviceMesh([0, 1], ["tp"]), sf.DeviceMesh([0, 1], ["dp"])
GRID = sf.DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"])
FSDP = {"*.weight": P("dp", stored="dp")}
ARRANGEMENTS = {
    "tensor": Arrangement(TP, {"first.weight": P(None, "tp"), "*.*": P("tp")}),
    "fsdp": Arrangement(DP, FSDP),
    "pipeline": Arrangement(TP, _stages(sf.DeviceMesh([0]), sf.DeviceMesh([1]))),
    "part plain": Arrangement(TP, {"first.*": P("tp")}, has_plain_layer=True),
    "own batches": Arrangement(DP, {}, "dp"),
    "own batches, fsdp": Arrangement(DP, FSDP, "dp"),
    "own batches, tensor": Arrangement(GRID, {"first.weight": P("tp", "dp", stored="dp")}, "dp"),
    "own batches, pipeline": Arrangement(
        GRID, _stages(sf.DeviceMesh([0, 2], ["dp"]), sf.DeviceMesh([1, 3], ["dp"])), "dp"
    ),
}


def arrangements(*quick):
    """All but these are left to the exhaustive run."""
    marks = {name: () if name in quick else pytest.mark.exhaustive for name in ARRANGEMENTS}
    return pytest.mark.parametrize("arrangement", [pytest.param(x, marks=marks[x]) for x in marks])


def net():
    return filled(Net()).double()


def batch(step, replica=0):
    return drawn((4, 6), seed=10 * step + replica)[0]


def square_loss(model, rows):
    return (model(rows.to(next(model.parameters()).dtype)) - 1).square().mean()


def assert_as_on_one_device(arrangement, program, make=net, loss=square_loss, **tolerances):
    """`program` takes a model, and a function from a model and a step's number to the loss."""
    mesh, plan, data_parallel, has_plain_layer = ARRANGEMENTS[arrangement]

    def outcome(model, replicas):
        def loss_at(model, step):
            return sum(loss(model, batch(step, n)) for n in replicas) / len(replicas)

        return whole([program(model, loss_at), dict(model.state_dict())])

    def run(_):
        model = sf.parallelize(make(), mesh, plan, data_parallel=data_parallel)
        if has_plain_layer:
            model.last = make().last
        own = model.forward.model.replica.number if data_parallel else 0
        torch.testing.assert_close(outcome(model, [own]), expected, **tolerances)

    expected = outcome(make(), range(2 if data_parallel else 1))
    # A capture sets torch's flag for all threads, and another rank's optimizer would branch on it.
    with mock.patch("torch.compiler.is_compiling", bool):
        simulate(mesh.size, run)


def train(model, loss, optimizer, steps=range(3)):
    for step in steps:

        @torch.enable_grad()
        def closure(step=step):
            optimizer.zero_grad()
            (value := loss(model, step)).backward()
            return value

        optimizer.step(closure)
