"""Stream axes, stages and experts, written as loop transforms."""

import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, FusionExecutorCache, ParallelType
from shardfuse.dump import NO_DUMPS
from shardfuse.errors import ShardfuseError
from shardfuse.multidevice.cluster import nominal_cluster
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.planner import Planner
from shardfuse.multidevice.plan_options import AUTO, PlanOptions
from shardfuse.multidevice.scheduling import streams
from shardfuse.multidevice.simulator import simulate
from shardfuse.segmenter import SegmentedFusion
from tests.frontend.pytorch.ranks import drawn
from tests.launchers import SAVED
from tests.programs import Program, check_on_rank, shard, simulate_program
from tests.schedules import most_microbatches_live, outline

MANY = pytest.param(64, marks=pytest.mark.exhaustive)


def stream(tensor, position, count, is_ring=False):
    tensor.outer_split(position, count)
    if is_ring:
        tensor.swizzle1d(position, ParallelType.mesh_x)
    tensor.axis(position).parallelize(ParallelType.stream)


def defined(define, inputs):
    """Returns the program, its inputs, and what `define` returned, of which the last is output."""
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(x, static_sizes=True) for x in inputs]
        made = define(fd.ops, *given)
        fd.add_output(made[-1])
    return Program(fd, inputs), given, made


def gather_then_product(ranks, rows, count, is_ring):
    def define(ops, x, weight):
        return (whole := ops.set(x)), ops.linear(whole, weight)

    program, (x, weight), (whole, _) = defined(define, drawn([rows, 5], [2 * ranks, 5]))
    mesh = DeviceMesh(range(ranks))
    shard(x, mesh, 0), shard(weight, mesh, 0), stream(shard(whole, mesh), 0, count, is_ring)
    return program


def product_then_sum(ranks, rows, count, is_ring, scatters):
    inputs = drawn([rows, 2 * ranks + 1], [3, 2 * ranks + 1], [3])
    program, (x, weight, _), (y,) = defined(lambda ops, *x: [ops.linear(*x)], inputs)
    mesh = DeviceMesh(range(ranks))
    shard(x, mesh, 1), shard(weight, mesh, 1), shard(y, mesh, 0 if scatters else None)
    stream(x, 0, count, is_ring)
    return program


def kinds(plan):
    return [collective.kind for collective in plan.collectives]


@pytest.mark.parametrize("rows", [24, 13, 3])
def test_all_gather_in_chunks(rows):
    for plan in simulate_program(gather_then_product(4, rows, 3, False), 4):
        assert kinds(plan) == ["all_gather"] * 3 and outline(plan) == "()(c)(c)c"


@pytest.mark.parametrize("ranks", [2, 3, 8, MANY])
@pytest.mark.parametrize("spare", [0, 5])
def test_all_gather_as_a_ring(ranks, spare):
    for plan in simulate_program(gather_then_product(ranks, 2 * ranks + spare, ranks, True), ranks):
        assert kinds(plan) == ["send_recv"] * (ranks - 1)
        assert outline(plan) == "(c)" * (ranks - 1) + "c"


@pytest.mark.parametrize("rows", [24, 13, 3])
@pytest.mark.parametrize("kind", ["reduce_scatter", "all_reduce"])
def test_a_sum_in_chunks(kind, rows):
    plans = simulate_program(product_then_sum(4, rows, 3, False, kind != "all_reduce"), 4)
    for rank, plan in enumerate(plans):
        gets_rows = kind == "all_reduce" or rank < rows  # or else nothing of its own needs a wait
        assert kinds(plan) == [kind] * 3
        assert outline(plan) == ("c(c(c()))" if gets_rows else "c(c)(c)()")


@pytest.mark.parametrize("ranks", [2, 3, 8, MANY])
@pytest.mark.parametrize("scatters", [True, False])
def test_a_sum_as_a_ring(ranks, scatters):
    program = product_then_sum(ranks, 3 * ranks, ranks, True, scatters)
    for plan in simulate_program(program, ranks):
        assert kinds(plan) == ["send_recv"] * (ranks - 1) + ["all_gather"] * (not scatters)
        assert outline(plan) == "c" + "(c)" * (ranks - 1) + "()" * (not scatters)


def test_a_ring_stops_at_an_exchange_along_its_own_mesh_axis():
    """Its ranks are at different steps, even where the mesh axis cuts the same tensor axis."""

    def define(ops, x, weight):
        return (dealt := ops.set(ops.neg(x))), ops.linear(dealt, weight)

    program, (x, weight), (dealt, y) = defined(define, drawn([6, 4], [3, 4]))
    mesh = DeviceMesh(range(2))
    shard(x, mesh, 1), shard(y, mesh)
    for tensor in (dealt, weight):
        tensor.set_device_mesh(mesh)
        tensor.inner_split(1, 2).axis(2).parallelize(ParallelType.mesh_x)
    stream(y, 0, 2, is_ring=True)
    simulate_program(program, 2)


def test_a_stream_on_a_reduced_axis_adds_the_bias_once():
    program, _, (y,) = defined(lambda ops, *x: [ops.linear(*x)], drawn([4, 7], [3, 7], [3]))
    stream(y, 2, 3)
    assert outline(simulate_program(program, 1)[0]) == "ccc"


def test_independent_collectives_are_posted_early_and_waited_for_late():
    def define(ops, x, *weights):
        first, second = (ops.linear(x, weight) for weight in weights)
        return [ops.mul(first, second)]

    program, given, _ = defined(define, drawn([300, 4], [300, 4], [300, 4]))
    for tensor in given:
        shard(tensor, DeviceMesh([0, 1]), 1)
    for plan in simulate_program(program, 2):
        assert outline(plan) == "c(c())"
        assert [collective.is_overlapped for collective in plan.collectives] == [True, False]


def test_an_input_is_not_updated_while_it_is_being_sent():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4], dtype=DataType.Double)
        fd.add_output(whole := fd.ops.set(x))
        fd.add_output(fd.ops.neg(x), alias_input=x)
    shard(x, DeviceMesh([0, 1]), 0), shard(whole, DeviceMesh([0, 1]))

    def run(job):
        own = torch.full([2], job.rank() + 1.0).double()
        return Executor(fd.fusion, job).run([own])[0].tolist(), own.tolist()

    assert simulate(2, run) == [([1, 1, 2, 2], [-n, -n]) for n in (1, 2)]


@pytest.mark.parametrize(
    ("rows", "is_gpu", "is_one_host", "is_chunked"),
    [
        (65536, True, True, True),
        (8, True, True, False),
        (8192, False, False, True),
        (1, False, False, False),
        (8192, False, True, False),
    ],
)
def test_the_cost_model_chunks_only_where_it_pays(rows, is_gpu, is_one_host, is_chunked):
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, 2048]), fd.define_tensor([4096, -1])
        fd.add_output(fd.ops.linear(x, weight))
    shard(x, DeviceMesh(range(4)), 1), shard(weight, DeviceMesh(range(4)), 1)
    sizes = {"i0": rows, "i1": x.extents[1]}
    plan_options = PlanOptions(AUTO, nominal_cluster(is_gpu, 4, is_one_host))
    plan = Planner(fd.fusion, None).plan(sizes, plan_options, NO_DUMPS).plan
    assert bool(plan.loops) == is_chunked
    assert plan.serves(sizes | {"i0": 2 * rows})
    assert plan.serves(sizes | {"i0": 1000 * rows}) == (is_one_host and not is_gpu)


def test_the_overlap_option_reaches_the_plan(monkeypatch):
    monkeypatch.setenv("SHARDFUSE_LINK_GBITS", " 2.5")
    inputs = drawn([2048, 1024], [1024, 1024], dtype=torch.float32)
    program, given, _ = defined(lambda ops, *x: [ops.linear(*x)], inputs)
    for tensor in given:
        shard(tensor, DeviceMesh([0, 1]), 1)

    def count(job):
        shards = [torch.empty(len(x), 512, device="meta") for x in inputs]
        return len(Executor(program.fd.fusion, job).explain(shards).collectives)

    assert simulate(2, count) == [1, 1]
    monkeypatch.setenv("NVFUSER_ENABLE", "Overlap,verify")
    assert min(simulate(2, count)) > 1


def staged(stages, microbatches, width=1):
    """A residual network's loss, and by hand its gradient with respect to the input."""

    def define(ops, x, *weights):
        kept = []
        for weight in weights:
            kept.append(ops.tanh(ops.linear(x, weight)))
            x = ops.add(x, kept[-1])
        for weight, y in zip(reversed(weights), reversed(kept), strict=True):
            x = ops.add(x, ops.matmul(ops.mul(x, ops.sub(1, ops.mul(y, y))), weight))
        return [ops.sum(x, [0])]

    inputs = [x / 8 for x in drawn([2 * width * microbatches - 1, 4], *[[4, 4]] * stages)]
    program, (x, *weights), _ = defined(define, inputs)
    meshes = list(map(DeviceMesh, torch.arange(stages * width).view(stages, width)))
    for weight, mesh in zip(weights, meshes, strict=True):
        shard(weight, mesh)
    stream(shard(x, meshes[0], 0), 1, microbatches)
    return program


@pytest.mark.parametrize(
    ("stages", "width"), [(2, 2), (4, 1), pytest.param(16, 4, marks=pytest.mark.exhaustive)]
)
def test_stages_run_one_forward_one_backward(stages, width):
    count = stages + 3
    for rank, plan in enumerate(simulate_program(staged(stages, count, width), stages * width)):
        ahead = stages - rank // width
        expected = ["linear"] * ahead + ["matmul", "linear"] * (count - ahead) + ["matmul"] * ahead
        assert [call.op for call in plan.library_calls] == expected
        assert most_microbatches_live(plan) <= stages


def mixture(ranks, ends, tokens):
    def define(ops, x, up, down, picks, ends):
        hidden = ops.tanh(ops.grouped_mm(ops.index_select(x, picks, 0), up, ends))
        rows = ops.grouped_mm(hidden, down, ends)
        return [ops.scatter_add(x, ops.broadcast_in_dim(picks, rows.shape(), [0]), rows, 0)]

    picks = torch.randint(tokens, [2 * tokens], generator=torch.Generator().manual_seed(0))
    inputs = [*drawn([tokens, 3], [len(ends), 3, 5], [len(ends), 5, 3]), picks, torch.tensor(ends)]
    program, given, _ = defined(define, inputs)
    for tensor in given[:3]:
        shard(tensor, DeviceMesh(range(ranks)), 0)
    return program


@pytest.mark.parametrize(
    ("ranks", "ends"),
    [
        (2, [5, 5, 11, 18]),
        (4, [0, 0, 0, 18]),
        (4, [18, 18, 18, 18, 18]),
        (3, [2, 9]),
        (8, [*range(3, 19)]),
        pytest.param(64, [n // 7 for n in range(128)], marks=pytest.mark.exhaustive),
    ],
)
def test_rows_go_to_their_experts_and_back(ranks, ends):
    for plan in simulate_program(mixture(ranks, ends, 9), ranks):
        assert kinds(plan) == ["all_to_all"] * 2


SCHEDULED = {
    "ring": lambda: gather_then_product(2, 7, 2, True),
    "chunks": lambda: product_then_sum(2, 7, 3, False, True),
    "stages": lambda: staged(2, 3),
    "experts": lambda: mixture(2, [5, 5, 11, 18], 9),
}


@pytest.mark.parametrize(
    ("version", "name"), [(1, "ring"), (1, "experts"), (2, "ring"), (2, "stages")]
)
def test_an_old_file_with_a_schedule_opens_and_runs(version, name):
    program = SCHEDULED[name]()

    def run(job):
        executor, shards = check_on_rank(program, job)
        saved = SegmentedFusion.load(SAVED / f"v{version}_{name}.json")
        torch.testing.assert_close(Executor(saved, job).run(shards), executor.run(shards))

    simulate(2, run)


@pytest.mark.parametrize("name", SCHEDULED)
def test_a_saved_plan_keeps_its_schedule(name, tmp_path):
    program = SCHEDULED[name]()

    def run(job):
        executor, shards = check_on_rank(program, job)
        executor.segment(shards).save(path := tmp_path / f"{job.rank()}.json")
        loaded = FusionExecutorCache(SegmentedFusion.load(path, program.fd.fusion))
        torch.testing.assert_close(loaded.execute(shards), executor.run(shards), rtol=0, atol=0)
        assert outline(loaded.explain(shards)) == outline(executor.explain(shards))

    simulate(2, run)


def two_rings(ranks, is_backward):
    """The values are gathered in a ring over the batch, and attention's is over the sequence."""

    def define(ops, query, key, value, gradient):
        whole = ops.set(value)
        output, logsumexp, seed, offset = ops.sdpfa_fwd(query, key, whole, is_causal=True)
        saved = query, key, whole, output, logsumexp, 0.0, True, seed, offset, None
        return whole, ops.neg(ops.sdpfa_bwd(gradient, *saved)[2] if is_backward else output)

    program, given, (whole, _) = defined(define, drawn(*[[6, 6, 4]] * 4))
    mesh = DeviceMesh(range(ranks))
    for tensor, axis in zip(given, (1, 1, 0, 1), strict=True):
        shard(tensor, mesh, axis)
    stream(shard(whole, mesh), 0, ranks, is_ring=True)
    return program


@pytest.mark.parametrize(("ranks", "is_backward"), [(2, True), (3, False)])
def test_a_ring_stops_at_another_on_the_same_mesh_axis(ranks, is_backward):
    """In one step each rank works on another part of the batch, so none has its neighbour's."""
    simulate_program(two_rings(ranks, is_backward), ranks)


def test_a_transfer_that_would_leave_elements_out_is_caught(monkeypatch):
    monkeypatch.setattr(streams, "_changing_axes", lambda *sides: set())
    with pytest.raises(ShardfuseError, match="would lack some elements"):
        simulate_program(two_rings(2, is_backward=False), 2)
