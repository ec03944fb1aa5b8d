"""Programs as nvFuser's users write them."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardfuse as nvfuser
from tests.collectives import numbered
from tests.programs import shard


def row_parallel_linear(mesh, rows):
    with nvfuser.FusionDefinition() as fd:
        x, weight, bias = map(fd.define_tensor, ([-1, -1], [-1, -1], [-1]))
        fd.add_output(y := fd.ops.linear(x, weight, bias))
        shard(x, mesh, 1)
        shard(weight, mesh, 1)
        shard(y, mesh, 0)
    return fd, [numbered((rows, 8)), numbered((3, 8)), numbered((3,))]


def test_the_profiler_shows_one_collective(communicator):
    mesh = nvfuser.multidevice.DeviceMesh(torch.arange(communicator.size()))
    fd, (x, weight, bias) = row_parallel_linear(mesh, 8)
    shards = [mesh.shard_tensor(x, -1), mesh.shard_tensor(weight, -1), bias]
    with nvfuser.PythonProfiler() as prof:
        (y,) = fd.execute(shards)
    assert [k.scheduler for k in prof.profile.kernel_profiles].count("communication") == 1
    assert torch.equal(y, mesh.shard_tensor(x @ weight.t() + bias, 0))
    assert torch.equal(fd.validate(shards)[0], y)
    executor = nvfuser.multidevice.MultiDeviceExecutor(fd.fusion)
    assert torch.equal(executor.run(shards)[0], y) and "type=reduce_scatter" in str(executor)


def test_dtensors_go_in_and_come_out(communicator):
    communicator.process_group()
    mesh = init_device_mesh("cpu", (communicator.size(),), mesh_dim_names=("tp",))
    fd, (x, weight, bias) = row_parallel_linear(nvfuser.DeviceMesh(mesh.mesh), 5)
    x, weight = x[:, :7], weight[:, :7]
    placed = zip((x, weight, bias), (Shard(1), Shard(1), Replicate()), strict=True)
    given = [distribute_tensor(whole, mesh, [how], src_data_rank=None) for whole, how in placed]
    (y,) = nvfuser.execute_with_dtensors(fd, given)
    assert (y.device_mesh, y.placements) == (mesh, (Shard(0),))
    assert torch.equal(y.full_tensor(), x @ weight.t() + bias)
    with pytest.raises(nvfuser.ShardfuseError, match="redistribute the DTensor"):
        nvfuser.execute_with_dtensors(fd, [given[0].redistribute(mesh, [Shard(0)]), *given[1:]])
    torch.distributed.destroy_process_group()
