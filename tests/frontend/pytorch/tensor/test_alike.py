"""Ranks that differ outside compiled functions."""

import pytest
import torch

import shardfuse as sf
from shardfuse import P
from tests.frontend.pytorch.ranks import on_ranks
from tests.multidevice.test_agreement import MESH, WHOLE, rank, refused, sharded


@on_ranks(2)
def test_a_tensor_differs_as_it_is_sharded():
    with refused("the tensor to shard is replicated, but differs"):
        sf.shard(WHOLE + rank(), MESH, P("x"))
    with refused("from_local is replicated, but differs"):
        sf.from_local(WHOLE + rank(), MESH, P(), [4])
    batches = [sharded(), sharded()]
    with refused("shards of different tensors"):
        batches[rank()].sum()


@pytest.mark.parametrize(
    "differing",
    [
        lambda x: x * (1.0 + rank()),
        lambda x: x * torch.tensor(1.0 + rank()),
        lambda x: x.cos() if rank() else x.sin(),
        lambda x: torch._foreach_add([x], [x], alpha=1 + rank())[0],
    ],
)
@on_ranks(2)
def test_an_op_on_shards_differs(differing):
    with refused("differ"):
        differing(sharded()).full()
    total = sharded().sum()
    if rank():
        (total * 2).item()
    assert torch.equal((sharded() * 2).full(), WHOLE * 2)
