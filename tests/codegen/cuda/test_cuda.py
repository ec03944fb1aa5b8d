"""CUDA kernels with no GPU: run in the emulator, compiled by NVRTC, and launched through CuPy.

Every launch here is also compiled, so a program added to SCHEDULER_PROGRAMS, or an op added to the
random programs, meets all three checks.
"""

import itertools
import math
import random
import re
from functools import cache

import pytest
import torch

from benchmarks.programs import PROGRAMS, Program, define
from benchmarks.schedulers import SCHEDULER_PROGRAMS
from shardfuse import FusionDefinition
from shardfuse.codegen.cuda.schedule import Gpu
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cuda.nvrtc import compile_cuda
from shardfuse.runtime.reference.evaluate import evaluate_reference
from tests.emulator.driver import is_installed, new_emulator, pytest_under_driver
from tests.programs import random_program, run_on_rank, seeds

ARCHITECTURES = ("sm_80", "sm_90", "sm_100")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SMALL_GPU = Gpu(multiprocessors=4)
# Empty, one, odd, and just past a warp, a tile, a block, the registers and shared memory.
SHAPES = [(0, 8), (3, 0), (1, 1), (5, 33), (65, 72), (9, 1025), (3, 2056), (2, 16392), (2, 90000)]
SHAPES += [(1, 7), (9000, 8)]


def sampled(cases, share):
    """A seeded share runs in `make test`, and all in `make test-all`."""
    rng = random.Random(0)
    return [
        pytest.param(*case, marks=[] if rng.random() < share else [pytest.mark.exhaustive])
        for case in cases
    ]


@cache
def compiled(source, architecture):
    return compile_cuda(source, architecture, ["--ptxas-options=-v"])


def local_bytes(source, architecture):
    log = compiled(source, architecture).log
    return sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log))), log


def parameter_widths(ptx):
    declared = re.search(r"\.entry \w+\((.*?)\)", ptx, re.S)[1].split(",")
    bits = (int(re.search(r"\.[busf](\d+)", text)[1]) for text in declared)
    counts = (int((re.findall(r"\[(\d+)\]", text) or [1])[0]) for text in declared)
    return [width // 8 * count for width, count in zip(bits, counts, strict=True)]


def check_arguments(emulator, architecture="sm_90"):
    for launch in emulator.launches:
        ptx = compiled(launch.source, architecture).ptx
        assert parameter_widths(ptx) == list(launch.argument_bytes)


def check_compiles(emulator, architectures=ARCHITECTURES):
    for architecture in architectures:
        check_arguments(emulator, architecture)
    for launch, architecture in itertools.product(emulator.launches, architectures):
        ptx = compiled(launch.source, architecture).ptx
        # The C library's own functions refine ex2.approx and rcp.approx; nothing else may be loose.
        assert not re.search(r"(div|sqrt|tanh)\.(approx|full)|(add|sub|mul)\S*\.ftz", ptx)


def emulate(program, inputs, gpu=SMALL_GPU, declared=None):
    emulator = new_emulator(gpu)
    fd = define(program, declared or inputs)
    outputs = Executor(fd.fusion, choose_backend=emulator.backend).run(inputs)
    # With one column, a norm's backward cancels to nothing but its float32 rounding, so only the
    # same ops in float32 can say what it should be.
    is_degenerate = inputs[0].shape[1] == 1
    program.check(outputs, inputs, evaluate_reference(fd.fusion, inputs) if is_degenerate else None)
    return emulator, outputs


@pytest.mark.parametrize(
    ("name", "dtype"), sampled(itertools.product(SCHEDULER_PROGRAMS, DTYPES), 0.2), ids=str
)
def test_every_size(name, dtype):
    program = SCHEDULER_PROGRAMS[name]
    for shape in SHAPES:
        if program.takes(inputs := program.inputs(*shape, dtype, "cpu")):
            emulator, _ = emulate(program, inputs, declared=program.inputs(2, 2, dtype, "meta"))
            check_compiles(emulator)


# A scatter's atomics are one element wide.
@pytest.mark.parametrize("name", [name for name in SCHEDULER_PROGRAMS if name != "segment_sum"])
def test_aligned_rows_move_in_16_bytes_and_misaligned_ones_still_work(name):
    program = SCHEDULER_PROGRAMS[name]
    inputs = program.inputs(72, 64, DTYPES[len(name) % 3], "cpu")
    emulator, outputs = emulate(program, inputs)
    for launch in emulator.launches:
        large = {x.data_ptr() for x in (*inputs, *outputs) if x.ndim == 2}
        for traffic in (traffic for traffic in launch.traffic if traffic.base in large):
            assert {*traffic.reads, *traffic.writes} == {16}
    for architecture in ARCHITECTURES:
        ptx = compiled(emulator.launches[0].source, architecture).ptx
        assert re.search(r"ld\.global\S*\.(v4\.[buf]32|v2\.[bu]64)", ptx)
        assert not re.search(r"ld\.global(\.nc)?\.(v2\.)?[buf](16|32)", ptx)
    emulate(program, [torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape) for x in inputs])


@pytest.mark.parametrize(
    ("name", "dtype", "columns"),
    sampled(itertools.product(PROGRAMS, DTYPES, (1024, 2048, 3072, 4096, 8192, 12288)), 0.06)
    + sampled(itertools.product(PROGRAMS, DTYPES[:1], [16384]), 1)
    + sampled(itertools.product(PROGRAMS, DTYPES[1:], [16384]), 0),
    ids=str,
)
def test_no_spills_and_each_matrix_moves_once(name, dtype, columns):
    program = PROGRAMS[name]
    inputs = program.inputs(9, columns, dtype, "cpu")
    emulator, outputs = emulate(program, inputs)
    for launch, architecture in itertools.product(emulator.launches, ARCHITECTURES):
        spilled, log = local_bytes(launch.source, architecture)
        assert "bytes spill stores" in log and spilled == 0, log
    traffic = [traffic for launch in emulator.launches for traffic in launch.traffic]
    matrices = [x for x in (*inputs, *outputs) if x.ndim == 2]
    for matrix in matrices:
        moved = sum(t.bytes_read + t.bytes_written for t in traffic if t.base == matrix.data_ptr())
        assert moved == matrix.nbytes
    # Nothing else is as large as a matrix: the rest are broadcast operands and partial sums.
    assert sum(t.size >= 9 * columns * dtype.itemsize for t in traffic) == len(matrices)


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_row_that_fits_nowhere_is_read_twice_not_three_times(name):
    program = PROGRAMS[name]
    inputs = program.inputs(2, 60000, torch.float32, "cpu")
    emulator, _ = emulate(program, inputs)
    read = sum(launch.traffic_of(inputs[0]).bytes_read for launch in emulator.launches)
    assert read == 2 * inputs[0].nbytes


def test_online_forms_keep_special_values_and_a_large_mean():
    x = torch.randn(4, 60000)
    x[0, :50000], x[1], x[2, 7], x[3, 9] = -math.inf, -math.inf, math.nan, math.inf
    emulator = new_emulator(SMALL_GPU)
    fd = define(PROGRAMS["softmax"], [x])
    (result,) = Executor(fd.fusion, choose_backend=emulator.backend).run([x])
    torch.testing.assert_close(result, x.softmax(-1), equal_nan=True)
    variance = Program("m", lambda ops, x: ops.var(x, [1]), lambda x: x.var(1))
    emulate(variance, [torch.randn(2, 60000) + 30])


def test_a_long_row_is_split_by_the_size_of_the_device():
    program = SCHEDULER_PROGRAMS["total"]
    inputs = program.inputs(512, 1024, torch.float32, "cpu")
    grids = [emulate(program, inputs, Gpu(multiprocessors=n))[0].launches[0].grid for n in (2, 8)]
    assert grids == [(1, 8, 1), (1, 32, 1)]


@pytest.mark.parametrize(("rows", "index"), [(2**14, "int"), (2**15, "i64")])
def test_indices_are_64_bit_only_where_they_must_be(rows, index):
    x = torch.empty(rows, 2**16, device="meta")
    (kernel,) = define(PROGRAMS["softmax"], [x]).explain([x]).kernels
    assert f"typedef {index} index_t;" in kernel.cuda_source


def test_64_bit_indices_reach_past_2_to_the_31():
    x = torch.empty(2**31 + 64, dtype=torch.bool).as_strided([2, 32], [2**31, 1])
    x.copy_(torch.arange(64).reshape(2, 32) % 5 == 0)  # only these pages are ever touched
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.from_pytorch(x), [1]))
    emulator = new_emulator(SMALL_GPU)
    assert Executor(fd.fusion, choose_backend=emulator.backend).run([x])[0].tolist() == [7, 6]
    assert fd.execute([x])[0].tolist() == [7, 6]
    check_compiles(emulator)


@pytest.mark.parametrize("seed", seeds(quick=30, exhaustive=400))
def test_random_program_in_the_emulator_and_in_cpp(seed):
    ranks, emulator = 1 + seed % 2, new_emulator(SMALL_GPU)
    program = random_program(seed, ranks, sizes=(1, 2, 4, 5, 8, 16, 20, 33))
    simulate(ranks, lambda rank: run_on_rank(program, rank, choose_backend=emulator.backend))
    simulate(ranks, lambda rank: run_on_rank(program, rank))
    check_compiles(emulator, [ARCHITECTURES[seed % 3]])


class TestThroughCuPy:
    """Runs the tests above again, with real CuPy between the launch code and the emulator."""

    __test__ = not is_installed()

    def test_a_sample(self):
        chosen = "aligned_rows or (no_spills and backward-torch.float32-16384) or fits_nowhere"
        assert " passed" in pytest_under_driver(__file__, "-k", chosen)

    @pytest.mark.exhaustive
    @pytest.mark.timeout(3000)
    def test_every_scheduler_dtype_and_size(self):
        chosen = ("-m", "", "-k", "test_every_size")
        assert " passed" in pytest_under_driver(__file__, *chosen, timeout=3000)
