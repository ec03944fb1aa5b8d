import pytest

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.errors import ShardingError
from tests.collectives import numbered
from tests.programs import Program, shard, simulate_program


@pytest.mark.parametrize("depth", [8, 7], ids=["even", "uneven"])
def test_the_partial_results_are_a_tensor_that_can_be_sharded(depth):
    mesh, a, b = DeviceMesh([0, 1]), numbered((3, depth)), numbered((depth, 5))
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([3, depth]), fd.define_tensor([depth, 5])
        fd.add_output(product := fd.ops.matmul(x, y))
    shard(x, mesh, 1)
    shard(y, mesh, 0)
    product.set_device_mesh(mesh)
    partial = product.outer_split(-1, 2).rfactor([-1])
    partial.axis(-2).parallelize(ParallelType.mesh_x)
    assert partial.extents == (3, 5, 2) and partial.mesh == mesh
    assert [axis.is_reduction() for axis in product.get_loop_domain()] == [False, False, True]
    plan, _ = simulate_program(Program(fd, [a, b], [a @ b]), 2)
    assert [collective.kind for collective in plan.collectives] == ["all_reduce"]


def test_what_cannot_be_factored():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, 6])
        total, negated = fd.ops.sum(x, [1]), fd.ops.neg(x)
    with pytest.raises(ShardingError, match="leaves at least one"):
        total.rfactor([1])
    with pytest.raises(ShardingError, match="takes the result of sum"):
        negated.rfactor([1])


@pytest.mark.parametrize("depth", [0, 5])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_bias_is_added_once_however_few_the_parts(depth, is_dynamic):
    x, weight, bias = numbered((3, depth)), numbered((4, depth)), numbered((4,)) + 1
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(data, static_sizes=not is_dynamic) for data in (x, weight, bias)]
        fd.add_output(y := fd.ops.linear(*given))
    y.inner_split(-1, 2).rfactor([-1])
    assert fd.execute([x, weight, bias])[0].equal(x @ weight.t() + bias)
