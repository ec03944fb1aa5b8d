import math

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.launch.job import detect_job
from shardfuse.launch.transport import Kind
from shardfuse.multidevice import shard_tensor
from shardfuse.options import read_options
from tests.collectives import SHAPES, collective_program, numbered, program
from tests.programs import random_program, run_on_rank, shard


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", Kind)
def test_collective(communicator, kind, shape):
    case = collective_program(kind, communicator.size(), numbered(shape))
    assert [c.kind for c in run_on_rank(case, communicator).collectives] == [kind]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("kind", Kind)
def test_dtypes_and_strided_buffers(communicator, kind, dtype):
    case = collective_program(kind, communicator.size(), numbered((12, 8), dtype).t())
    assert [c.kind for c in run_on_rank(case, communicator, spaced=True).collectives] == [kind]


@pytest.mark.parametrize("op", ["max", "min", "prod"])
def test_other_reductions_keep_nan(communicator, op):
    ranks = list(range(communicator.size()))
    data = numbered((len(ranks), len(ranks) + 3)) - 4.5
    data.fill_diagonal_(math.nan)
    run_on_rank(program(data, (ranks, 0), (ranks,), op), communicator)


def test_gloo_runs_behind_the_rules_of_nccl(communicator, rule_checkers):
    run_on_rank(collective_program("gather", communicator.size(), numbered((8, 2))), communicator)
    is_gloo = communicator.transport(torch.device("cpu")).name == "gloo"
    assert is_gloo == (detect_job().launcher == "torchrun" or read_options().transport == "gloo")
    assert any(checker.rank.calls for checker in rule_checkers) == is_gloo


def test_any_of_bools(communicator):
    ranks = list(range(communicator.size()))
    data = torch.eye(len(ranks), len(ranks) + 1, dtype=torch.bool)
    run_on_rank(program(data, (ranks, 0), (ranks,), "max"), communicator)


def test_half_sums_round_once(communicator):
    ranks = list(range(communicator.size()))
    data = torch.ones(2 * len(ranks), 1, dtype=torch.bfloat16)
    data[0], data[-1] = 256, 3
    run_on_rank(program(data, (ranks, 0), (ranks,), "sum"), communicator, exact=True)


def test_teams_of_a_2d_mesh(communicator):
    grid = torch.arange(communicator.size()).flip(0).reshape(2, -1)
    for target, along in (((0, None), "mesh_x"), ((None, 1), "mesh_y")):
        plan = run_on_rank(program(numbered((4, 6)), (grid, 0, 1), (grid, *target)), communicator)
        is_idle = along == "mesh_x" and communicator.size() == 2
        expected = [] if is_idle else [("all_gather", (along,))]
        assert [(c.kind, c.mesh_axes) for c in plan.collectives] == expected


def test_the_public_calls(communicator):
    mesh, whole = DeviceMesh(range(communicator.size())), numbered((3, 10))
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 10])
        fd.add_output(fd.ops.permute(fd.ops.neg(x), [1, 0]))
        shard(x, mesh, 1)
    part = shard_tensor(whole, x)
    assert torch.equal(part, whole.chunk(mesh.size, 1)[communicator.rank()])
    assert torch.equal(fd.execute([part])[0], mesh.shard_tensor(-whole.t(), -2))
    (sharding,) = fd.fec.get_output_shardings()
    assert sharding.mesh == mesh
    assert [sharding.axis_sharded_on(ParallelType[n]) for n in ("mesh_x", "mesh_y")] == [0, -1]


@pytest.mark.parametrize("seed", range(20))
def test_random_program(communicator, seed):
    run_on_rank(random_program(seed, communicator.size()), communicator)
