"""What the op table leaves out: bit patterns, promotion, scalars, long sums and saved files."""

import itertools
import json
import math

import pytest
import torch

from shardfuse import DataType, FusionDefinition
from shardfuse.errors import DefinitionError, InputError
from shardfuse.ir.formats.serialization import digest, from_json, to_json
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.runtime.torch_types import DATA_TYPES
from tests.codegen.cuda.test_cuda import SMALL_GPU, check_arguments
from tests.emulator.driver import new_emulator, pytest_under_driver
from tests.frontend.ops.op_rows import BOOL, COMPLEX, FLOAT8, FULL_FLOATS, TORCH_INTEGERS

on_both_back_ends = pytest.mark.parametrize(
    "back_end", ["cpu", pytest.param("cuda", marks=pytest.mark.exhaustive)]
)


def define(function, *inputs):
    with FusionDefinition() as fd:
        for output in function(fd.ops, *map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    return fd


def run(back_end, fd, inputs):
    if back_end == "cpu":
        return fd.execute(inputs)
    emulator = new_emulator(SMALL_GPU)
    outputs = Executor(fd.fusion, choose_backend=emulator.backend).run(inputs)
    check_arguments(emulator)
    return outputs


def compute(back_end, function, *inputs):
    return run(back_end, define(function, *inputs), inputs)


@pytest.mark.parametrize("back_end", ["cpu", "cuda"])
def test_float8_casts_have_the_bits_of_torchs(back_end):
    # Every tie is a bfloat16, so these are all of them, each with its two neighbours.
    ties = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    floats = torch.cat([ties, ties + 1, ties - 1]).view(torch.float32)
    codes = [torch.arange(256).byte().view(dtype) for dtype in FLOAT8]

    def casts(ops, x, *narrow):
        down = (ops.cast(x, DATA_TYPES[dtype]) for dtype in FLOAT8)
        return [*down, *(ops.cast(code, DataType.Float) for code in narrow)]

    outputs = compute(back_end, casts, floats, *codes)
    for dtype, code, down, up in zip(FLOAT8, codes, outputs[:3], outputs[3:], strict=True):
        # torch 2.11 makes NaN of what later ones saturate.
        held = floats.clamp(-448, 448) if dtype is torch.float8_e4m3fn else floats
        held = floats.where(floats.isnan(), held)
        assert torch.equal(down.view(torch.uint8), held.to(dtype).view(torch.uint8))
        assert list(map(repr, up.tolist())) == list(map(repr, code.float().tolist()))


def test_promotion_follows_torch():
    dtypes = BOOL + TORCH_INTEGERS + FULL_FLOATS + COMPLEX
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ([], [2])]
    for left, right in itertools.product(tensors, [*tensors, True, 2, 2.5, 2j]):
        fd = FusionDefinition()
        operands = (fd.from_pytorch(x) if torch.is_tensor(x) else x for x in (left, right))
        assert fd.ops.mul(*operands).dtype() is DATA_TYPES[(left * right).dtype], (left, right)


def with_scalars():
    with FusionDefinition() as fd:
        x = fd.define_tensor([3])
        for dtype in (DataType.ComplexFloat, DataType.Float8_e4m3fn, DataType.Int8):
            number = complex(-0.0, 2.5) if dtype.is_complex else 19
            for scalar in (fd.define_scalar(number, dtype), fd.define_scalar(dtype)):
                fd.add_output(fd.ops.mul(x, scalar))
    return fd


@on_both_back_ends
def test_constants_and_scalar_inputs(back_end):
    x = torch.randn(3)
    outputs = run(back_end, with_scalars(), [x, 1 - 3j, 0.3, -5])
    factors = [2.5j, 1 - 3j, 20, 0.3125, 19, -5]  # e4m3 has neither 19 nor 0.3
    torch.testing.assert_close(outputs, [x * factor for factor in factors])


@pytest.mark.exhaustive
def test_cupy_passes_these_scalars():
    assert "1 passed" in pytest_under_driver(__file__, "-m", "", "-k", "scalar_inputs and cuda")


def test_these_types_survive_a_file():
    fusion = with_scalars().fusion
    loaded = from_json(json.loads(json.dumps(to_json(fusion))))
    assert digest(loaded) == digest(fusion)
    constants = [(repr(v.value), v.dtype()) for v in loaded.vals() if not v.is_symbolic()]
    assert ("(-0+2.5j)", DataType.ComplexFloat) in constants


@on_both_back_ends
@pytest.mark.parametrize(
    "dtype",
    [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_complex_in_split_reductions_and_tiles(back_end, dtype):
    x = torch.complex(*torch.randint(-3, 4, (2, 4100, 32)).to(dtype.to_real()))

    def several(ops, x):
        turned = ops.neg(ops.permute(ops.segment_set(x), [1, 0]))
        return [ops.sum(x), ops.sum(x, [0]), ops.sub(x, ops.sum(x, [1], True)), turned]

    expected = [x.sum(), x.sum(0), x - x.sum(1, True), -x.t()]
    torch.testing.assert_close(compute(back_end, several, x), expected, rtol=0, atol=0)


def test_a_lazy_conjugate_is_not_read_as_it_lies_in_memory():
    z = torch.tensor([1 + 2j, 3j])
    fd = define(lambda ops, z: [ops.imag(z)], z)
    assert fd.execute([z])[0].tolist() == [2, 3]
    with pytest.raises(InputError, match="resolve_conj"):
        fd.execute([z.conj()])


def test_inverse_error_functions_keep_their_digits_in_the_tails():
    small = torch.logspace(-307, -0.01, 500, dtype=torch.float64)
    y, rest = torch.cat([small, small - 1]), torch.cat([small, 2 - small])
    outputs = compute("cpu", lambda ops, y, rest: [ops.erfinv(y), ops.erfcinv(rest)], y, rest)
    of_rest = -torch.special.ndtri(rest / 2) / math.sqrt(2)
    of_y = torch.cat([small.erfinv(), torch.special.ndtri((y[500:] + 1) / 2) / math.sqrt(2)])
    torch.testing.assert_close(outputs, [of_y, of_rest], rtol=1e-14, atol=0)


def test_uint64_keeps_its_top_bit():
    numbers = [2**64 - 1, 2**63, 5]
    x = torch.tensor(numbers, dtype=torch.uint64)

    def several(ops, x):
        return [ops.div(x, 3), ops.bitwise_right_shift(x, 62), ops.gt(x, 5), ops.min(x)]

    found = [output.tolist() for output in compute("cpu", several, x)]
    assert found == [[n // 3 for n in numbers], [3, 2, 0], [True, True, False], 5]


def test_only_kernels_with_these_types_carry_their_support():
    for dtype, wanted in ((torch.half, []), (COMPLEX[0], ["Complex"]), (FLOAT8[0], ["e4m3"])):
        x = torch.empty(4, dtype=dtype)
        (kernel,) = define(lambda ops, x: [ops.exp(x)], x).explain([x]).kernels
        for source in (kernel.cpu_source, kernel.cuda_source):
            assert [word for word in ("Complex", "e4m3") if word in source] == wanted


@pytest.mark.parametrize(
    ("number", "dtype", "message"),
    [
        (1.0, DataType.Float4_e2m1fn, "not supported"),
        (1.0, DataType.Float4_e2m1fn_x2, "not supported"),
        (1j, DataType.Float, "does not fit"),
        (128, DataType.Int8, "does not fit"),
        (-1, DataType.UInt8, "does not fit"),
    ],
)
def test_bad_constants(number, dtype, message):
    with pytest.raises(DefinitionError, match=message):
        FusionDefinition().define_scalar(number, dtype)
