import pytest
import torch
import torch.nn.functional as F

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from shardfuse.segmenter import SegmentedFusion
from tests.launchers import SAVED
from tests.programs import Program, check_on_rank, shard


def row_parallel(has_bias=True):
    """Its sums are exact in float32, and too long for a half."""
    shapes, generator = ([5, 64], [24, 64], [24])[: 2 + has_bias], torch.Generator().manual_seed(0)
    given = [torch.randint(-30, 31, shape, generator=generator).bfloat16() for shape in shapes]
    mesh = DeviceMesh(range(2))
    with FusionDefinition() as fd:
        inputs = [fd.from_pytorch(x, static_sizes=True) for x in given]
        fd.add_output(product := fd.ops.linear(*inputs))
        for matrix in inputs[:2]:
            shard(matrix, mesh, 1)
        parts = product.outer_split(-1, 2).rfactor([-1])
        for tensor in (parts, product):
            tensor.set_device_mesh(mesh)
        parts.axis(-2).parallelize(ParallelType.mesh_x)
    return Program(fd, given, [F.linear(*(x.double() for x in given)).bfloat16()])


@pytest.mark.parametrize("has_bias", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_parts_of_an_rfactor_are_rounded_once(has_bias):
    program = row_parallel(has_bias)
    simulate(2, lambda job: check_on_rank(program, job, exact=True))


def test_a_saved_plan_keeps_the_type_of_its_parts(tmp_path):
    """The file of version 1 rounds each rank's part."""
    program = row_parallel(has_bias=False)
    halves = list(zip(*(x.chunk(2, 1) for x in program.inputs), strict=True))
    old = SAVED / "v1_half_parts.json"

    def run(job):
        executor, shards = check_on_rank(program, job)
        executor.segment(shards).save(new := tmp_path / f"{job.rank()}.json")
        plans = (SegmentedFusion.load(path, program.fd.fusion) for path in (old, new))
        return [Executor(plan, job).run(shards)[0] for plan in plans]

    for from_old, from_new in simulate(2, run):
        assert torch.equal(from_old, F.linear(*halves[0]) + F.linear(*halves[1]))
        assert torch.equal(from_new, program.expected[0])
