"""The spelling of an embedding bag has torch's values and gradients."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse.frontend.pytorch.capture.embedding_bags import embedding_bag
from tests.frontend.pytorch.one_device import as_on_one_device
from tests.frontend.pytorch.ranks import drawn

INDICES = torch.tensor([[1, 4, 4], [4, 4, 4], [0, 2, 1]])
BAGS = [
    (INDICES, {}),
    (INDICES.flatten(), {"offsets": torch.tensor([0, 2, 2, 6, 9])}),
    (INDICES.flatten(), {"offsets": torch.tensor([0, 0, 3, 9]), "include_last_offset": True}),
]


def test_every_mode():
    weight = drawn((5, 2))[0].requires_grad_()
    for (indices, bags), mode, padding in itertools.product(
        BAGS, ("sum", "mean", "max"), (None, -1)
    ):
        scales = indices.double().cos() if mode == "sum" else None
        options = bags | {"mode": mode, "padding_idx": padding, "per_sample_weights": scales}
        found, expected = (f(indices, weight, **options) for f in (embedding_bag, F.embedding_bag))
        assert (found is NotImplemented) == (mode == "max" and bool(bags))
        if found is not NotImplemented:
            both = ((x, torch.autograd.grad(x.sin().sum(), weight)) for x in (found, expected))
            torch.testing.assert_close(*both)


@as_on_one_device()
def test_with_a_sharded_table(on):
    (indices, bags), weight = BAGS[1], on.shard(drawn((5, 2))[0].requires_grad_(), "x")
    (result := on.compile(F.embedding_bag)(indices, weight, **bags)).sum().backward()
    return result, weight.grad


@pytest.mark.exhaustive
def test_bad_offsets():
    with pytest.raises(sf.ShardfuseError, match="offsets must rise"):
        sf.compile(F.embedding_bag)(INDICES[0], torch.ones(5, 2), torch.tensor([1, 2]))
