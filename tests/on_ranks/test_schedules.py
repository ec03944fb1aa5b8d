"""Collectives that are in flight together, on real transports."""

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from benchmarks import schedules
from tests.frontend.pytorch.ranks import drawn
from tests.multidevice.scheduling import test_streams
from tests.programs import run_on_rank

PROGRAMS = {
    # Large enough for MPI's requests to move in the background.
    "gather_in_chunks": lambda ranks: test_streams.gather_then_product(ranks, 9001, 3, False),
    "gather_in_a_ring": lambda ranks: test_streams.gather_then_product(ranks, 9001, ranks, True),
    "sum_in_chunks": lambda ranks: test_streams.product_then_sum(ranks, 9001, 3, False, False),
    "sum_in_a_ring": lambda ranks: test_streams.product_then_sum(ranks, 3, ranks, True, True),
    "stages": lambda ranks: test_streams.staged(2, 3, ranks // 2),
    "experts": lambda ranks: test_streams.mixture(ranks, [0, 0, 0, 11, 17], 9),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_schedule(communicator, name):
    assert run_on_rank(PROGRAMS[name](communicator.size()), communicator).collectives


@pytest.mark.parametrize("name", schedules.formulas(2, 3))
def test_a_pipeline_matches_one_device(communicator, name):
    options, ranks = dict(schedules.formulas(2, 3)[name][0]), communicator.size()
    x, *weights = drawn([11, 3], *[[3, 3]] * ranks * options.pop("turns", 1))
    expected = schedules.chain(x, *(weight.requires_grad_() for weight in weights))
    shards = [sf.shard(x, sf.DeviceMesh([n % ranks]), sf.P()) for n, x in enumerate(weights)]
    loss = sf.compile(schedules.chain, microbatches=6, **options)(x, *shards)
    found = [x.full() for x in (loss.detach(), *torch.autograd.grad(loss, shards))]
    torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, weights)])


def test_a_causal_ring_in_stripes_matches_one_device(communicator):
    mesh = sf.DeviceMesh(range(communicator.size()), ["cp"])
    wholes = [x.requires_grad_() for x in drawn(*[[2, 261, 4]] * 3)]
    shards = [sf.shard(x, mesh, sf.P(None, "cp")) for x in wholes]

    def loss(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=True).square().sum()

    found = [x.full() for x in torch.autograd.grad(sf.compile(loss)(*shards), shards)]
    torch.testing.assert_close(found, torch.autograd.grad(loss(*wholes), wholes))
