import numpy as np
import pytest
import torch

from shardfuse import FusionDefinition
from shardfuse.ir.ops import CHECK
from shardfuse.ir.ops.attrs import CheckAttrs
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from tests.emulator import Emulator, Finding
from tests.emulator.fusions import CASES, embedding, quarters, reference, run
from tests.emulator.planted import DYNAMIC_BYTES, INPUT, PLANTED, THREADS
from tests.programs import random_program, run_on_rank


@pytest.fixture
def emulator():
    return Emulator()


def kernel(parameters, body, bounds=""):
    return f'extern "C" __global__ void {bounds} tested({parameters}) {{\n{body}\n}}'


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_is_found_and_its_twin_passes(name):
    emulator, planted = Emulator(step_limit=100_000), PLANTED[name]

    def output_of(text):
        out = torch.zeros(THREADS)
        source = planted.source(text)
        emulator.run(source, (planted.blocks,), (THREADS,), [INPUT, out], DYNAMIC_BYTES)
        return out

    with pytest.raises(Finding, match=f"^{planted.kind}: "):
        output_of(planted.wrong)
    assert torch.equal(output_of(planted.right), planted.expected)


def test_a_finding_says_who_and_where(emulator):
    source = kernel("float* out", "out[blockIdx.x * 4 + threadIdx.x] = 1;")
    with pytest.raises(Finding) as raised:
        emulator.run(source, (2,), (4,), [torch.zeros(7)])
    assert str(raised.value).splitlines() == [
        "out-of-bounds access: a write of 4 bytes by thread 3, "
        "at offset 28 of a global buffer of 28 bytes",
        "  in block (1, 0, 0) of tested<<<(2, 1, 1), (4, 1, 1), 0>>>",
        "  line 2: out[blockIdx.x * 4 + threadIdx.x] = 1;",
    ]


def test_three_dimensions(emulator):
    body = """
      const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      out[block * 60 + thread] = block * 60 + __shfl_xor_sync(~0u, thread, 1);"""
    out = torch.zeros(24 * 60, dtype=torch.int32)
    emulator.run(kernel("int* out", body), (2, 3, 4), (3, 4, 5), [out])
    assert out.tolist() == [n ^ 1 for n in range(len(out))]


@pytest.mark.parametrize(
    ("call", "source_lane"),
    [
        ("__shfl_sync(~0u, value, 37)", lambda lane: 5),
        ("__shfl_sync(~0u, value, 3, 8)", lambda lane: lane // 8 * 8 + 3),
        ("__shfl_xor_sync(~0u, value, 21)", lambda lane: lane ^ 21),
        ("__shfl_down_sync(~0u, value, 3, 16)", lambda lane: lane + 3 * (lane % 16 < 13)),
        ("__shfl_up_sync(~0u, value, 3)", lambda lane: lane - 3 * (lane >= 3)),
    ],
)
def test_shuffles_of_eight_bytes(emulator, call, source_lane):
    data = torch.arange(32, dtype=torch.float64) / 3
    expected = data[list(map(source_lane, range(32)))]
    body = f"const double value = data[threadIdx.x]; data[threadIdx.x] = {call};"
    emulator.run(kernel("double* data", body), (1,), (32,), [data])
    assert torch.equal(data, expected)


def test_order_passes_along_a_chain_of_warp_barriers(emulator):
    body = """
      const int t = threadIdx.x;
      if (t == 0) data[0] = 7;
      if (t <= 1) __syncwarp(0b011);
      if (t >= 1) __syncwarp(0b110);
      if (t == 2) data[1] = data[0];"""
    data = torch.zeros(2)
    emulator.run(kernel("float* data", body), (1,), (3,), [data])
    assert data.tolist() == [7, 7]


def test_dynamic_shared_memory_may_be_declared_in_the_products_namespace(emulator):
    helper = """namespace sf { __device__ float* staged() {
      extern __shared__ __align__(16) unsigned char dynamic_shared[];
      return (float*)dynamic_shared;
    } }\n"""
    source = helper + kernel("float* out", "sf::staged()[1] = 3; *out = sf::staged()[1];")
    out = torch.zeros(1)
    emulator.run(source, (1,), (1,), [out], shared_bytes=8)
    assert out.item() == 3


def test_printf(emulator):
    source = kernel("int n", 'printf("%d of %d;", threadIdx.x, n);')
    assert emulator.run(source, (1,), (2,), [np.int32(2)]).printed == "0 of 2;1 of 2;"


@pytest.mark.parametrize(
    ("grid", "block", "shared_bytes", "reason"),
    [
        ((0,), (1,), 0, "grid"),
        ((2**31,), (1,), 0, "grid"),
        ((1, 65536), (1,), 0, "grid"),
        ([1], (1,), 0, "not a tuple"),
        ((1,), (1, 1, 65), 0, "block"),
        ((1,), (64, 32), 0, "over 1024 threads"),
        ((1,), (43, 3), 0, r"__launch_bounds__\(128\)"),
        ((1,), (1,), 47 * 1024 + 1, "dynamic shared memory"),
    ],
)
def test_launch_limits(emulator, grid, block, shared_bytes, reason):
    source = kernel("", "__shared__ char kilobyte[1024];", "__launch_bounds__(2 * 64, 1)")
    with pytest.raises(Finding, match=f"invalid launch: .*{reason}"):
        emulator.run(source, grid, block, [], shared_bytes)
    assert emulator.run(source, (1,), (2, 1, 64), [], 47 * 1024).block == (2, 1, 64)


def test_static_shared_memory_is_limited(emulator):
    assert emulator.load(kernel("", "__shared__ char a[49152];")).shared_size_bytes == 49152
    with pytest.raises(Finding, match="static shared memory"):
        emulator.load(kernel("", "__shared__ char a[49152], b[1];"))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("wrong argument count", [None, np.int32(1)]),
        ("wrong argument width", [None, 1, 1.0]),
        ("wrong argument type", [None, np.int32(1), 1]),
        ("wrong argument type", [b"", np.int32(1), 1.0]),
        ("dangling pointer", [64, np.int32(1), 1.0]),
    ],
)
def test_arguments(emulator, kind, arguments):
    source, out = kernel("double* out, int a, double b", "*out = a + b;"), torch.zeros(1).double()
    with pytest.raises(Finding, match=kind):
        emulator.run(source, (1,), (1,), arguments)
    emulator.run(source, (1,), (1,), [out, np.int32(2), 0.5])
    assert out.item() == 2.5


def test_traffic_is_counted_by_buffer_and_width(emulator):
    body = """
      __shared__ uint4 staged[8];
      const int t = threadIdx.x;
      staged[t] = ((const uint4*)in)[t];
      ((uint2*)out)[t] = make_uint2(staged[t].x, in[0] + in[t + 1]);
      ((short*)out)[32 + t] = t;
      atomicAdd(out + 31, 1);"""
    given, out, unused = (torch.ones(size, dtype=torch.int32) for size in (40, 32, 3))
    source = kernel("const int* in, int* out, int* unused, const int* again", body)
    launch = emulator.run(source, (1,), (8,), [given[4:], out, unused, given])
    assert [(t.base, t.size, t.reads, t.writes) for t in launch.traffic] == [
        (given.data_ptr(), 160, {16: 8, 4: 16}, {}),
        (out.data_ptr(), 128, {4: 8}, {8: 8, 2: 8, 4: 8}),
        (unused.data_ptr(), 12, {}, {}),
    ]
    assert (launch.traffic_of(given).bytes_read, launch.traffic_of(out).bytes_written) == (192, 112)


@pytest.mark.parametrize("case", CASES)
def test_product_kernels(emulator, case):
    torch.testing.assert_close(run(emulator, *CASES[case]), reference(*CASES[case]))
    assert len(emulator.launches) == (2 if case == "split reduction" else 1)


def test_softmax_moves_each_element_once_in_wide_accesses(emulator):
    function, (x,) = CASES["softmax"]
    (output,) = run(emulator, function, [x])
    (launch,) = emulator.launches
    assert launch.traffic_of(x).reads == {16: x.nbytes // 16}
    assert launch.traffic_of(output).writes == {16: x.nbytes // 16}


def test_a_pointer_before_its_buffer_belongs_to_that_buffer(emulator):
    function, inputs = CASES["cat"]
    tensors = [*inputs, *run(emulator, function, inputs)]
    (launch,) = emulator.launches
    assert {(t.base, t.size) for t in launch.traffic} == {(t.data_ptr(), t.nbytes) for t in tensors}


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_embedding_index_traps(emulator, index):
    with pytest.raises(Finding, match=r"^trap: .*an index is out of range"):
        run(emulator, embedding, [torch.tensor([0, index]), quarters(5, 16)])


def test_a_failed_check_traps_and_a_zero_divisor_does_not(emulator):
    x = torch.tensor([2, 0])
    with FusionDefinition() as fd:
        given = fd.ops.div(6, fd.from_pytorch(x)), fd.from_pytorch(x >= 0)
        fd.add_output(*fd.fusion.record(CHECK, given, [given[0].data_type], "", CheckAttrs("no")))
    executor = Executor(fd.fusion, choose_backend=emulator.backend)
    assert executor.run([x, x >= 0])[0][0] == 3
    with pytest.raises(Finding, match=r"^trap: .*an assertion"):
        executor.run([x, x > 0])


@pytest.mark.parametrize("seed", range(3))
def test_simulated_ranks_share_an_emulator(emulator, seed):
    program = random_program(seed, ranks=2)
    simulate(2, lambda ranks: run_on_rank(program, ranks, choose_backend=emulator.backend))
    assert emulator.launches
