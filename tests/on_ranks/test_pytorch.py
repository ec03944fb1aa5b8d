import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, Split
from tests.frontend.pytorch.data_parallel.twins import Twins, mlp, rows
from tests.frontend.pytorch.ranks import drawn


@pytest.fixture
def group(communicator):
    yield communicator.process_group()
    communicator.barrier()
    dist.destroy_process_group()


def test_dtensors_go_in_and_come_out_with_no_copy(communicator, group):
    ranks, (whole,) = communicator.size(), drawn((7, 3))
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("tp",))
    x = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).requires_grad_()
    parts = DTensor.from_local(whole * communicator.rank(), mesh, [Partial()])
    y = sf.compile(lambda x, parts: x * parts)(x, parts)
    total = whole * sum(range(ranks))
    assert y.device_mesh is mesh and y.placements == (Shard(0),)
    assert_close(y.full_tensor(), whole * total)
    y.sum().full_tensor().backward()
    assert_close(x.grad.redistribute(mesh, [Replicate()]).to_local(), total)
    with torch.no_grad():
        sf.compile(lambda x: x.add_(1))(x)
    assert_close(x.full_tensor(), whole + 1)
    own = sf.shard(whole, sf.DeviceMesh(range(ranks), ["tp"]), P("tp"))
    assert own.to_dtensor().to_local().data_ptr() == own.local.data_ptr()
    fused = sf.shard(whole.repeat(2, 1), own.mesh, P(Split("tp", parts=2)))
    assert_close(fused.to_dtensor().full_tensor(), whole.repeat(2, 1))


def test_a_checkpoint_loads_under_other_shardings(communicator, group, tmp_path):
    dist.broadcast_object_list(folder := [str(tmp_path)])
    mesh, last = sf.DeviceMesh(range(communicator.size()), ["tp"]), sf.DeviceMesh([1], ["tp"])
    wholes = dict(zip("abcd", drawn((12, 5), (3,), (), (2, 0)), strict=True))
    before = [(mesh, P(Split("tp", parts=3))), (mesh, P("tp")), (last, P()), (mesh, P("tp"))]
    after = [(mesh, P(None, "tp")), (last, P("tp")), (mesh, P()), (mesh, P())]
    pairs = wholes.items()
    dcp.save(
        {k: sf.shard(x, *at) for (k, x), at in zip(pairs, before, strict=True)},
        checkpoint_id=folder[0],
    )
    state = {k: sf.shard(x * 0, *at) for (k, x), at in zip(pairs, after, strict=True)}
    dcp.load(state, checkpoint_id=folder[0])
    assert_close({name: x.full() for name, x in state.items()}, wholes)


def test_a_batch_for_each_rank(communicator):
    """On 4 ranks, beside tensor parallelism."""
    mesh = sf.DeviceMesh(torch.arange(communicator.size()).view(2, -1), ["dp", "tp"])
    plan = {"0.weight": P(("tp", "dp"), stored="dp"), "2.weight": P(None, "tp")}
    twins = Twins(mlp(), plan, mesh)
    with twins.parallel.no_sync():
        twins.backward([rows(3, 0), rows(5, 1)])
    twins.backward([rows(1, 2), rows(4, 3)])
    twins.assert_same_gradients()
