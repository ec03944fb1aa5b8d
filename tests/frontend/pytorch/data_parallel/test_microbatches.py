"""FSDP under `data_parallel=` with microbatches, which never holds all weights or gradients."""

import copy

import pytest
import torch
from torch import nn

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import InputError
from shardfuse.multidevice.host.host_ir import Fetch, Free, Take, unrolled
from tests.frontend.pytorch.data_parallel.twins import FSDP, Twins, gradients, rank, rows
from tests.frontend.pytorch.one_device import filled
from tests.frontend.pytorch.ranks import kinds, on_ranks

BATCHES = [rows(6, 0), rows(9, 1)]
exhaustive = pytest.mark.exhaustive


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x, depth=4):
        for layer in self.layers[:depth]:
            x = layer(x).tanh()
        return x.square().sum(), x


def deep(plan=FSDP, *mesh, **options):
    return Twins(filled(Deep().double()), plan, *mesh, microbatches=3, **options)


def loss(model, x):
    return model(x)[0]


@on_ranks(2)
def test_each_microbatch_gathers_and_scatters_for_itself():
    twins = deep()
    for scale in (1, 0.25):
        twins.backward(BATCHES, lambda model, x, scale=scale: loss(model, x) * scale)
        twins.assert_same_gradients()
    plan = twins.parallel.explain(BATCHES[rank()])
    assert (kinds(plan)["all_gather"], kinds(plan)["reduce_scatter"]) == (3 * 6, 3 * 4)
    assert "reduce_scatter" in str(plan)
    assert "linear" not in str(plan.backward) and "matmul" not in str(plan.backward)
    held, most = set(), 0
    for step, _ in unrolled(plan._program.steps):
        assert not isinstance(step, Take) or step.buffer.extents != (6, 6)
        held = held - {*step.buffers} if isinstance(step, Free) else held
        held |= {step.buffer} if isinstance(step, Fetch) else set()
        most = max(most, len(held))
    assert most == 1


def by_its_rows(model, x):
    return loss(model, x) / len(x)


def with_another_result(model, x):
    total, hidden = model(x)
    return total + hidden.sum() if len(x) == 6 else total


def with_fewer_layers_on_one(model, x):
    return model(x, 2 if len(x) == 6 else 4)[0]


@pytest.mark.parametrize(
    "how",
    [by_its_rows, pytest.param(with_another_result, marks=exhaustive), with_fewer_layers_on_one],
)
@on_ranks(2)
def test_replicas_that_differ(how):
    (twins := deep()).backward(BATCHES, how)
    twins.assert_same_gradients()


@exhaustive
@on_ranks(2)
def test_accumulating_and_a_graph_that_is_retained():
    twins = deep({"*": P("dp", stored="dp")})
    with twins.parallel.no_sync():
        twins.backward(BATCHES, loss)
        twins.backward(BATCHES, by_its_rows)
    twins.backward(BATCHES[::-1], loss)
    twins.assert_same_gradients()
    twins.zero_grad()
    twins.backward(BATCHES, loss)
    once = copy.deepcopy(gradients(twins.plain))
    (total := loss(twins.parallel, BATCHES[rank()])).backward(retain_graph=True)
    total.backward()
    torch.testing.assert_close(gradients(twins.parallel), {k: 3 * x for k, x in once.items()})


@exhaustive
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@on_ranks(4)
def test_in_a_pipeline(schedule):
    stages = [sf.DeviceMesh(own, ["dp"]) for own in ([0, 1], [2, 3])]
    plan = {f"layers.{n}.*": (P("dp", stored="dp"), stages[n // 2]) for n in range(4)}
    twins = deep(plan, sf.DeviceMesh([[0, 1], [2, 3]], ["pp", "dp"]), schedule=schedule)
    for how in (loss, by_its_rows):
        twins.backward(BATCHES, how)
        twins.assert_same_gradients()


@on_ranks(2)
def test_a_replica_that_fails_leaves_no_other_waiting():
    class Lookup(nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens).square().sum()

    layers = nn.Embedding(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)
    twins = Twins(filled(Lookup(*layers).double()), FSDP, microbatches=3)
    tokens = torch.tensor([0, 1, 2, 3, 0, 1])
    if rank():
        with pytest.raises(InputError, match="out of range"):
            twins.parallel(tokens + 1)
    else:
        twins.parallel(tokens)
    twins.backward([tokens, tokens.flip(0)], lambda model, x: model(x))
    twins.assert_same_gradients()
