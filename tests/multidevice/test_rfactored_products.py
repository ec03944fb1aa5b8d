import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.multidevice.simulator import simulate
from tests.programs import Program, check_on_rank, shard


@pytest.mark.parametrize("has_bias", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_parts_of_an_rfactor_are_rounded_once(has_bias):
    shapes = ([5, 64], [24, 64], [24])[: 2 + has_bias]
    given, mesh = [torch.randint(-30, 31, n).bfloat16() for n in shapes], DeviceMesh(range(4))
    with FusionDefinition() as fd:
        inputs = [fd.from_pytorch(x, static_sizes=True) for x in given]
        fd.add_output(product := fd.ops.linear(*inputs))
        for matrix in inputs[:2]:
            shard(matrix, mesh, 1)
        parts = product.outer_split(-1, 4).rfactor([-1])
        for tensor in (parts, product):
            tensor.set_device_mesh(mesh)
        parts.axis(-2).parallelize(ParallelType.mesh_x)
    expected = torch.nn.functional.linear(*(x.double() for x in given)).bfloat16()
    simulate(4, lambda job: check_on_rank(Program(fd, given, [expected]), job, exact=True))
