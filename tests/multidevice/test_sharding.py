"""Plans and values on simulated ranks."""

import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, ParallelType
from shardfuse.errors import CommunicationError
from shardfuse.launch.transport import Collective, Kind
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.sharding import shard_for_rank
from shardfuse.multidevice.simulator import simulate
from tests.collectives import SHAPES, collective_program, numbered, program
from tests.programs import Program, shard, simulate_program

PAIR = DeviceMesh([0, 1], names=["tp"])


def kinds(fd, inputs, ranks=2):
    return [c.kind for c in simulate_program(Program(fd, inputs), ranks)[0].collectives]


def output_layouts(fd, shards, ranks=2):
    def run(communicator):
        executor = Executor(fd.fusion, communicator)
        executor.run(shards)
        return [str(sharding._layout) for sharding in executor.output_shardings()]

    return simulate(ranks, run)[0]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", Kind)
def test_each_collective(kind, shape):
    for plan in simulate_program(collective_program(kind, 3, numbered(shape)), 3):
        assert [collective.kind for collective in plan.collectives] == [kind]


def test_replicated_to_sharded_is_a_local_slice():
    plan, _ = simulate_program(program(numbered((4, 6)), ([0, 1],), ([0, 1], 1)), 2)
    assert not plan.collectives and len(plan.kernels) == 1


@pytest.mark.parametrize(("axis", "expected"), [(None, "all_reduce"), (0, "reduce_scatter")])
def test_a_bias_is_added_once_after_one_collective(axis, expected):
    with FusionDefinition() as fd:
        x, weight, bias = map(fd.define_tensor, ([2, 4], [3, 4], [3]))
        fd.add_output(y := fd.ops.linear(x, weight, bias))
        shard(x, PAIR, 1)
        shard(weight, PAIR, 1)
        shard(y, PAIR, axis)
    inputs = [torch.ones(2, 4), torch.ones(3, 4), torch.tensor([10.0, 20, 30])]
    assert kinds(fd, inputs) == [expected]


def test_a_bias_on_a_sharded_axis_of_size_one():
    grid = DeviceMesh([[0, 1], [2, 3]])
    with FusionDefinition() as fd:
        x, weight, bias = map(fd.define_tensor, ([6], [1, 6], [1]))
        fd.add_output(y := fd.ops.linear(x, weight, bias))
        shard(x, grid, 0)
        shard(y, grid, 1, 0)
    assert kinds(fd, [numbered((6,)), numbered((1, 6)), torch.ones(1)], 4) == ["all_reduce"]


def test_a_linear_follows_its_weight_and_one_gather_is_shared():
    with FusionDefinition() as fd:
        x = fd.define_tensor([8, 4])
        weights = [fd.define_tensor([6, 4]) for _ in range(3)]
        for weight in weights:
            fd.add_output(fd.ops.linear(x, weight))
        for tensor in (x, *weights):
            shard(tensor, PAIR, 0)
    assert kinds(fd, [numbered((8, 4)), *(numbered((6, 4)) + n for n in range(3))]) == [
        "all_gather"
    ]
    assert output_layouts(fd, [torch.ones(4, 4), *[torch.ones(3, 4)] * 3]) == ["[-, tp]"] * 3


def test_a_later_consumer_turns_an_all_reduce_into_a_reduce_scatter():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, 6])
        fd.add_output(y := fd.ops.neg(fd.ops.sum(x, [0])))
        shard(x, PAIR, 0)
        shard(y, PAIR, 0)
    assert kinds(fd, [numbered((4, 6))]) == ["reduce_scatter"]


@pytest.mark.parametrize("rows", [3, 1])
def test_statistics_of_uneven_and_empty_shards(rows):
    with FusionDefinition() as fd:
        x = fd.define_tensor([rows, 4])
        for statistic in fd.ops.var_mean(x, [0, 1]):
            fd.add_output(statistic)
        shard(x, PAIR, 0)
    plan, _ = simulate_program(Program(fd, [numbered((rows, 4))]), 2)
    assert [collective.nbytes for collective in plan.collectives] == [4, 4]


def test_a_reshape_from_a_dynamic_size_to_a_fixed_one():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 2])
        y = fd.ops.set(x)
        fd.add_output(fd.ops.reshape(y, [3, -1]))
        y.set_device_mesh(PAIR)
        y.inner_split(0, 2).outer_split(0, 2).axis(0).parallelize(ParallelType.mesh_x)
    simulate_program(Program(fd, [numbered((3, 2))]), 2)


def test_a_scatter_on_a_rank_with_an_empty_shard():
    inputs = [numbered((3, 1)), torch.tensor([[2], [2]]), numbered((2, 1))]
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(x, static_sizes=True) for x in inputs]
        fd.add_output(fd.ops.scatter_add(*given, 0))
        shard(given[0], PAIR, 1)
    assert kinds(fd, inputs) == []


def test_a_mesh_set_before_the_ops_keeps_nvfusers_replicated_output():
    with FusionDefinition() as fd:
        x = shard(fd.define_tensor([4, 6]), PAIR, 0)
        fd.add_output(fd.ops.sum(fd.ops.exp(fd.ops.neg(x)), [1]))
    assert output_layouts(fd, [torch.ones(2, 6)]) == ["[-]"]
    plan, _ = simulate_program(Program(fd, [numbered((4, 6))]), 2)
    assert [(c.kind, c.nbytes) for c in plan.collectives] == [("all_gather", 16)]


def test_one_plan_serves_even_and_uneven_dynamic_sizes():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3], dtype=DataType.Int)
        fd.add_output(y := fd.ops.set(fd.ops.mul(x, 2)))
        shard(y, DeviceMesh(range(3)), 0)

    def run(communicator):
        executor = Executor(fd.fusion, communicator)
        return [executor.run([numbered((n, 3), torch.int64)])[0] for n in range(8)]

    for n, parts in enumerate(zip(*simulate(3, run), strict=True)):
        assert torch.equal(torch.cat(parts), 2 * numbered((n, 3), torch.int64))


def test_a_collective_does_not_overwrite_an_input():
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 3])
        fd.add_output(fd.ops.sum(x, [0]))
        shard(x, PAIR, 0)
    parts = [torch.ones(1, 3), torch.ones(1, 3)]
    totals = simulate(2, lambda c: Executor(fd.fusion, c).run([parts[c.rank()]])[0])
    assert [total.tolist() for total in totals] == [[2, 2, 2]] * 2
    assert all(part.eq(1).all() for part in parts)


def test_the_plan_gives_bytes_and_causes():
    plan, _ = simulate_program(collective_program("all_gather", 2, numbered((4, 6))), 2)
    (gather,) = plan.collectives
    assert (gather.mesh_axes, gather.nbytes, gather.is_staged) == (("mesh_x",), 96, True)
    assert "set [-, mesh_x] -> [-, -] at" in gather.cause and "collectives.py:" in gather.cause
    assert gather.cause in str(plan)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((Kind.all_reduce, 3, torch.float32), "buffers of"),
        ((Kind.all_reduce, 2, torch.int32), "unlike"),
        ((Kind.reduce, 2, torch.float32), "unlike"),
        (None, "deadlock"),
    ],
)
def test_the_simulator_catches_unmatched_messages(second, message):
    def run(communicator):
        if call := [(Kind.all_reduce, 2, torch.float32), second][communicator.rank()]:
            buffer = torch.ones(call[1], dtype=call[2])
            communicator.post(Collective(call[0], (0, 1), reduction="sum"), buffer[:0], buffer)()

    with pytest.raises(CommunicationError, match=message):
        simulate(2, run)


@pytest.mark.parametrize(("target_axis", "value_axis"), [(0, 1), (None, 0), (1, None)])
def test_an_update_in_place_lands_in_the_targets_shards(target_axis, value_axis):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([5, 4]), fd.define_tensor([5, 4])
        fd.add_output(fd.ops.add(x, y), x)
        fd.add_output(old := fd.ops.neg(x))
        shard(x, PAIR, target_axis)
        shard(y, PAIR, value_axis)
        shard(old, PAIR, 0)
    whole = numbered((5, 4))

    def run(communicator):
        rank = communicator.rank()
        shards = [shard_for_rank(whole, x, rank), shard_for_rank(whole * 2, y, rank)]
        (negated,) = Executor(fd.fusion, communicator).run(shards)
        assert torch.equal(shards[0], shard_for_rank(whole * 3, x, rank))
        assert torch.equal(negated, shard_for_rank(-whole, old, rank))

    simulate(2, run)


def test_partial_sums_are_added_before_one_collective():
    with FusionDefinition() as fd:
        given = [fd.define_tensor([5, 7], dtype=DataType.BFloat16) for _ in range(3)]
        a, b, c = (fd.ops.linear(shard(x, PAIR, 1), x) for x in given)
        fd.add_output(total := fd.ops.add(fd.ops.add(a, b), c))
        shard(total, PAIR, 0)
    assert kinds(fd, [numbered((5, 7), torch.bfloat16) % n for n in (2, 3, 4)]) == [
        "reduce_scatter"
    ]


def test_small_independent_all_reduces_share_a_buffer():
    grid = DeviceMesh([[0, 1], [2, 3]])
    shapes = ([3, 5], [2, 1], [4, 0], [2, 150_000])
    with FusionDefinition() as fd:
        given = list(map(fd.define_tensor, shapes))
        for x in given:
            fd.add_output(fd.ops.sum(x, [0]))
        fd.add_output(fd.ops.sum(fd.ops.sub(given[0], fd.ops.max(given[0], [0])), [0]))
    for x in given:
        shard(x, grid, 0, 1)
    plan, *_ = simulate_program(Program(fd, list(map(numbered, shapes))), 4)
    assert sorted(c.nbytes for c in plan.collectives) == [4 * 3, 4 * (3 + 1 + 0 + 3), 4 * 75_000]


def test_a_dynamic_input_may_be_uneven_if_its_size_is_known():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        fd.add_output(fd.ops.mean(x, [0]))
    shard(x, PAIR, 0)

    def run(communicator):
        executor = Executor(fd.fusion, communicator)
        for rows in (4, 5, 1, 6):
            whole = numbered((rows, 3))
            own = shard_for_rank(whole, x, communicator.rank())
            (mean,) = executor.run([own], known=((str(x.extents[0]), rows),))
            torch.testing.assert_close(mean, whole.mean(0))

    simulate(2, run)
