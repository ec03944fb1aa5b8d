"""Faults that users of other sharding systems hit. Each expected value is written out here.

tests/on_ranks repeats the kinds that depend on the transport: NaN, rounding and strided buffers.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from shardfuse import DataType, DeviceMesh, FusionDefinition, ParallelType
from shardfuse.errors import InputError
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from tests.collectives import numbered, program
from tests.launchers import launch, succeeded
from tests.programs import Program, shard, simulate_program
from tests.traffic import traffic


def sharded(compute, inputs, axes, expected, ranks=2):
    """`axes` has the sharded axis of each input, or None."""
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(data, static_sizes=True) for data in inputs]
        results = compute(fd.ops, *given)
        for result in results if isinstance(results, tuple | list) else [results]:
            fd.add_output(result)
    for tensor, axis in zip(given, axes, strict=True):
        shard(tensor, DeviceMesh(range(ranks)), axis)
    return Program(fd, inputs, list(map(torch.as_tensor, expected)))


def kinds(case, ranks=2):
    return [kind for kind, _ in traffic(case, ranks)[0]]


@pytest.mark.parametrize(("rows", "mean"), [(3, 5.5), (1, 1.5)], ids=["uneven", "empty"])
def test_the_mean_of_unequal_shards(rows, mean):
    case = sharded(lambda ops, x: ops.mean(x), [numbered((rows, 4))], [0], [mean])
    assert kinds(case) == ["all_reduce"]


def test_shards_of_the_wrong_size():
    case = sharded(lambda ops, x: ops.sum(x), [torch.ones(2, 14)], [1], [], ranks=4)

    def run(communicator):
        with pytest.raises(InputError) as error:
            Executor(case.fd.fusion, communicator).run([torch.ones(2, 2 + communicator.rank())])
        return str(error.value)

    assert all("[2, 4], [2, 4], [2, 4], [2, 2]" in message for message in simulate(4, run))


def test_a_bias_is_added_once():
    inputs = [torch.ones(2, 4), torch.ones(3, 4), torch.tensor([10.0, 20, 30])]
    case = sharded(lambda ops, *x: ops.linear(*x), inputs, [1, 1, None], [[[14.0, 24, 34]] * 2])
    assert kinds(case) == ["all_reduce"]


def test_a_number_is_added_once():
    case = sharded(lambda ops, x: ops.add(ops.sum(x), 10), [torch.arange(10)], [0], [55])
    assert kinds(case) == ["all_reduce"]


@pytest.mark.parametrize(
    "best",
    [
        lambda ops, x: (ops.max(x, 1), ops.argmax(x, 1)),
        lambda ops, x: [ops.squeeze(found, [1]) for found in ops.topk(x, 1)],
    ],
    ids=["argmax", "topk"],
)
def test_indices_are_global(best):
    data = torch.tensor([[9.0, 1, 2, 3], [0, 1, 2, 7]])
    simulate_program(sharded(best, [data], [1], [[9.0, 7], [0, 3]]), 2)


def test_a_view_that_must_move_data():
    data = torch.arange(96.0).reshape(12, 8)
    case = sharded(lambda ops, x: ops.reshape(x, [16, 6]), [data], [1], [data.view(16, 6)], 4)
    assert kinds(case, 4) == ["all_to_all"]


def test_dropout_is_the_same_under_any_sharding():
    def dropout(ops, x):
        return ops.where(ops.lt(ops.rand_like(x), 0.5), ops.mul(x, 2), 0)

    ones = torch.ones(2, 1024)
    torch.manual_seed(3)
    (alone,) = sharded(dropout, [ones], [None], [], ranks=1).fd.execute([ones])
    assert 0.4 < (alone[0] != alone[1]).float().mean() < 0.6 and 0.9 < alone.mean() < 1.1
    for ranks, axis in [(2, 0), (2, 1), (3, 1), (4, 0), (2, None)]:
        torch.manual_seed(3)
        assert kinds(sharded(dropout, [ones], [axis], [alone], ranks), ranks) == []


@pytest.mark.parametrize("at", range(4))
def test_a_nan_wins_wherever_it_sits(at):
    data = torch.tensor([1, math.nan, 3, 4]).roll(at)
    both = sharded(lambda ops, x: (ops.min(x), ops.max(x)), [data], [0], [math.nan] * 2, ranks=4)
    simulate_program(both, 4)


def row_sums_of_bytes(shape):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape, dtype=DataType.Int8)
        fd.add_output(fd.ops.sum(x, [2]))
    shard(x, DeviceMesh([0, 1]), 0)
    return fd


@pytest.mark.parametrize(("rows", "index"), [(1024, "int"), (32769, "i64")])
def test_the_index_is_as_wide_as_the_offsets(rows, index):
    fd = row_sums_of_bytes([2, rows, 65536])
    own = torch.empty(1, rows, 65536, dtype=torch.int8, device="meta")
    (kernel,) = simulate(2, lambda rank: Executor(fd.fusion, rank).explain([own]))[1].kernels
    assert f"typedef {index} index_t;" in kernel.cuda_source
    assert "typedef i64 index_t;" in kernel.cpu_source


@pytest.mark.exhaustive
def test_offsets_past_two_to_the_31():
    fd, own = row_sums_of_bytes([2, 32769, 65536]), torch.zeros(1, 32769, 65536, dtype=torch.int8)
    own[0, -1, -1] = 1
    for (sums,) in simulate(2, lambda rank: Executor(fd.fusion, rank).run([own])):
        assert sums.nonzero().tolist() == [[0, 32768]] and sums.sum() == 1


@pytest.mark.parametrize(
    "zeros",
    [torch.tensor([0.0, 7]).repeat(12)[::2][None], torch.tensor([0.0, 7])[:1].expand(1, 12)],
    ids=["every second", "expanded"],
)
def test_a_strided_buffer_in_a_reduce_scatter(zeros):
    fusion = program(torch.zeros(2, 12), ([0, 1], 0), ([0, 1], 1), "sum").fd.fusion
    for (total,) in simulate(2, lambda rank: Executor(fusion, rank).run([zeros])):
        assert total.tolist() == [0] * 6


@pytest.mark.parametrize(("target", "along"), [((0, None), "mesh_x"), ((None, 1), "mesh_y")])
def test_only_the_mesh_axis_that_changed_is_a_team(target, along):
    grid = [[0, 1], [2, 3]]
    for plan in simulate_program(program(numbered((4, 6)), (grid, 0, 1), (grid, *target)), 4):
        assert [(c.kind, c.mesh_axes) for c in plan.collectives] == [("all_gather", (along,))]


@pytest.mark.parametrize("is_ring", [False, True])
def test_chunks_of_an_inner_axis(is_ring):
    a, b = numbered((2, 4, 6)), numbered((6, 3))
    case = sharded(lambda ops, *x: ops.matmul(*x), [a, b], [2, 0], [a @ b])
    product = shard(case.fd.fusion.outputs()[0], DeviceMesh([0, 1]), 1).outer_split(2, 2)
    (product.swizzle1d(2, ParallelType.mesh_x) if is_ring else product).axis(2).parallelize(
        ParallelType.stream
    )
    assert kinds(case) == (["send_recv"] if is_ring else ["reduce_scatter"] * 2)


def test_two_ranks_swap_tensors_between_unlike_compute():
    """The simulator matches calls in order, as NCCL does, and reports a deadlock."""
    a, b = numbered((3, 3)), numbered((5,))
    first, second = DeviceMesh([0]), DeviceMesh([1])
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([3, 3]), fd.define_tensor([5])
        early, late = fd.ops.set(y), fd.ops.set(square := fd.ops.matmul(x, x))
        fd.add_output(fd.ops.neg(late))
        fd.add_output(back := fd.ops.set(doubled := fd.ops.add(early, early)))
    for mesh, held in ((first, [x, square, early, doubled]), (second, [y, late, back])):
        for tensor in held:
            tensor.set_device_mesh(mesh)
    assert len(kinds(Program(fd, [a, b], [-(a @ a), 2 * b]))) == 3


def test_three_projections_share_one_gather():
    x, weights = numbered((8, 4)), [numbered((6, 4)) + n for n in range(3)]
    case = sharded(
        lambda ops, x, *weights: [ops.linear(x, w) for w in weights],
        [x, *weights],
        [0] * 4,
        [x @ w.t() for w in weights],
    )
    assert kinds(case) == ["all_gather"]


ROWS, WIDTH = 6, 1001
WIDE = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PICKS = torch.tensor([0, 1000, 333, 334, 7, 667])


def layer_norm(ops, x, _):
    variance, mean = ops.var_mean(x, [1], 0, True)
    return ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5)))


def rms_norm(ops, x, _):
    return ops.mul(x, ops.rsqrt(ops.add(ops.mean(ops.mul(x, x), [1], True), 1e-5)))


ALONG_THE_SHARDED_AXIS = {
    "cross_entropy": (lambda ops, *x: ops.cross_entropy(*x), [F.cross_entropy(WIDE, PICKS)]),
    "layer_norm": (layer_norm, [F.layer_norm(WIDE, [WIDTH])]),
    "rms_norm": (rms_norm, [F.rms_norm(WIDE, [WIDTH], eps=1e-5)]),
    "softmax": (lambda ops, x, _: ops.softmax(x, 1), [WIDE.softmax(1)]),
    "welford": (lambda ops, x, _: ops.welford(x, [1])[1], [WIDE.var(1) * (WIDTH - 1)]),
    "argmin": (lambda ops, x, _: ops.argmin(x, 1), [WIDE.argmin(1)]),
    "topk": (lambda ops, x, _: ops.topk(x, 2), WIDE.topk(2)),
    "cumsum": (lambda ops, x, _: ops.cumsum(x, 1), [WIDE.cumsum(1)]),
    "cummax": (lambda ops, x, _: ops.cummax(x, 1), [WIDE.cummax(1).values]),
    "embedding": (
        lambda ops, x, picks: ops.embedding_fwd(picks, ops.permute(x, [1, 0])),
        [WIDE.t()[PICKS]],
    ),
    "slice": (lambda ops, x, _: ops.slice(x, [0, 2], [ROWS, WIDTH - 1]), [WIDE[:, 2:-1]]),
    "pad": (lambda ops, x, _: ops.pad(x, [3, 1]), [F.pad(WIDE, [3, 1])]),
    "cat": (
        lambda ops, x, _: ops.cat([ops.full([ROWS, 4], 1, DataType.Double), x], 1),
        [F.pad(WIDE, [4, 0], value=1)],
    ),
}


@pytest.mark.parametrize("name", ALONG_THE_SHARDED_AXIS)
def test_only_a_few_numbers_travel_for_each_row(name):
    compute, expected = ALONG_THE_SHARDED_AXIS[name]
    for calls in traffic(sharded(compute, [WIDE, PICKS], [1, None], expected, ranks=3), 3):
        assert sum(count for _, count in calls) <= 8 * ROWS * WIDE.itemsize


def test_a_second_run_on_one_warm_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, shardfuse as sf\n"
        "from tests.programs import shard\n"
        "with sf.FusionDefinition() as fd:\n"
        "    fd.add_output(steps := fd.ops.iota(8))\n"
        "shard(steps, sf.DeviceMesh([0, 1]), 0)\n"
        "rank = sf.multidevice.Communicator.instance().rank()\n"
        "assert fd.execute([])[0].tolist() == list(range(4 * rank, 4 * rank + 4))\n"
    )
    kernels = []
    for _ in range(2):
        succeeded(launch("mpirun", 2, script, SHARDFUSE_CACHE_DIR=str(tmp_path), PYTHONPATH="."))
        kernels.append({(path, path.stat().st_ino) for path in tmp_path.rglob("*.so")})
    assert kernels[0] and kernels[0] == kernels[1]


def test_a_fused_projection_in_plain_blocks():
    def attention(ops, x, weight):
        qkv = ops.matmul(x, weight)
        parts = (ops.slice(qkv, [0, 8 * n], [5, 8 * n + 8]) for n in range(3))
        heads = [ops.permute(ops.reshape(part, [5, 2, 4]), [1, 0, 2]) for part in parts]
        return ops.sdpfa_fwd(*heads, is_causal=True)[0]

    x, weight = WIDE[:5, :6], WIDE[:, 6:30]
    heads = (part.view(5, 2, 4).transpose(0, 1) for part in (x @ weight).chunk(3, 1))
    expected = F.scaled_dot_product_attention(*heads, is_causal=True)
    plan, _ = simulate_program(sharded(attention, [x, weight], [None, 1], [expected]), 2)
    assert plan.collectives and all(__file__ in c.cause for c in plan.collectives)


@pytest.mark.parametrize("width", [15, 13], ids=["even", "uneven"])
def test_statistics_that_cross_in_one_collective_stay_exact(width):
    logits = WIDE[:5, :width].float().clone()
    logits[0, :8], logits[1], logits[2, 3], logits[3, -1] = -math.inf, -math.inf, math.inf, math.nan
    case = sharded(lambda ops, x: ops.softmax(x, 1), [logits], [1], [logits.softmax(1)], ranks=3)
    assert kinds(case, 3) == ["all_gather"]
    far = WIDE[:, :width].float() + 1e4
    expected = [far.double().var(1).float(), far.mean(1)]
    assert kinds(sharded(lambda ops, x: ops.var_mean(x, [1]), [far], [1], expected, 3), 3) == [
        "all_gather"
    ]
