"""Under autocast, a weight's gradient is widened as it is averaged, as soon as it is made."""

import pytest
import torch

from shardfuse.multidevice.diagnostics.reports import CollectiveReport, LibraryCallReport
from tests.frontend.pytorch.data_parallel.twins import FSDP, Twins, rank
from tests.frontend.pytorch.ranks import on_ranks


def twins_of(plan):
    """Small integers make every product exact, in any order."""
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, bias=False) for _ in range(3)))
    for layer in model:
        layer.weight.data = torch.eye(300).roll(1, 0)
    return Twins(model, plan)


def loss(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(batch).float().sum()


@pytest.mark.parametrize("plan", [{}, pytest.param(FSDP, marks=pytest.mark.exhaustive)])
@on_ranks(2)
def test_sums_of_gradients_are_in_float32(plan):
    twins, large, small = twins_of(plan), torch.full([2, 300], 512.0), torch.ones(1, 300)
    with twins.parallel.no_sync():
        twins.backward([large, small], loss)
        twins.backward([small, small], loss)
    twins.backward([small, large], loss)
    twins.backward([large, small], loss)
    twins.assert_same_gradients(rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        steps = twins.parallel.explain([large, small][rank()]).backward.steps
    sums = [n for n, x in enumerate(steps) if isinstance(x, CollectiveReport) and "sum" in x.cause]
    products = [n for n, x in enumerate(steps) if isinstance(x, LibraryCallReport)]
    assert len(sums) == 3 and sums[1] < products[-1]
