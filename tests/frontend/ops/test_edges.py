"""Scalars, 0-d tensors and infinities, where an op is easy to get wrong."""

import itertools
import json
import math

import pytest
import torch

import shardfuse as sf
from shardfuse import DataType
from shardfuse.errors import DefinitionError, InputError
from shardfuse.ir.formats.serialization import digest, from_json, to_json
from shardfuse.ir.formats.structure import structure_of
from shardfuse.multidevice.execution.executor import Executor

FLAGS = torch.tensor([True, False, True])
# On infinities, torch's expm1 and log1p give NaN where C has a limit.
COMPLEX_MATH = (
    *("sqrt", "rsqrt", "reciprocal", "exp", "exp2", "log", "log2", "log10", "sigmoid", "abs"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)


def executed(define, *tensors):
    with sf.FusionDefinition() as fd:
        for output in define(fd, *map(fd.from_pytorch, tensors)):
            fd.add_output(output)
    return fd.execute(list(tensors))


def test_defined_scalars_give_where_its_type():
    def define(fd, flags):
        huge, half = fd.define_scalar(1e300), fd.define_scalar(0.5, DataType.Half)
        small = fd.define_scalar(3, DataType.Int32)
        pairs = [(0.1, huge), (half, 2), (small, 1), (small, 0.5), (0.5, 2.0)]
        return [fd.ops.where(flags, *pair) for pair in pairs]

    found = executed(define, FLAGS)
    dtypes = [torch.float64, torch.float16, torch.int32, torch.float32, torch.float32]
    assert [x.dtype for x in found] == dtypes and found[0].tolist() == [0.1, 1e300, 0.1]


def test_a_0d_index_picks_as_in_torch():
    def define(fd, x, index):
        return fd.ops.index_select(x, index, 1), fd.ops.embedding_fwd(index, x)

    x, index = torch.randn(3, 5), torch.tensor(2)
    expected = [x.index_select(1, index), torch.embedding(x, index)]
    torch.testing.assert_close(list(executed(define, x, index)), expected)


def test_complex_math_at_infinities():
    parts = [0.0, -0.0, 0.5, -2.0, 1000.0, math.inf, -math.inf, math.nan]
    z = torch.tensor(
        [complex(*pair) for pair in itertools.product(parts, parts)], dtype=torch.complex128
    )

    def compared(numbers):
        """Beside a NaN, C leaves the sign of an infinity open."""
        pairs = torch.view_as_real(numbers.to(torch.complex64))
        return pairs.where(~(pairs.isinf() & pairs.flip(1).isnan()), math.inf)

    found = executed(lambda fd, z: [getattr(fd.ops, name)(z) for name in COMPLEX_MATH], z)
    expected = {name: torch.stack([getattr(torch, name)(x) for x in z]) for name in COMPLEX_MATH}
    torch.testing.assert_close(
        dict(zip(COMPLEX_MATH, map(compared, found), strict=True)),
        {name: compared(x) for name, x in expected.items()},
        equal_nan=True,
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda ops, x, value: ops.pad(x, [1, 0], value),
        lambda ops, x, value: ops.full([2], value, DataType.Float),
        lambda ops, x, value: ops.threshold(x, 0, value),
        lambda ops, x, value: ops.scatter(x, ops.iota(1), value, 0),
    ],
)
def test_a_complex_input_does_not_lose_its_imaginary_part(use):
    with pytest.raises(DefinitionError, match="use real"), sf.FusionDefinition() as fd:
        use(fd.ops, fd.define_tensor([-1]), fd.define_scalar(dtype=DataType.ComplexDouble))


def scaled_range(ratio=None):
    with sf.FusionDefinition() as fd:
        x, ratio = fd.define_tensor([-1]), ratio or fd.define_scalar(dtype=DataType.Double)
        scaled = fd.ops.mul(fd.ops.cast(x.size(0), DataType.Double), ratio)
        length = fd.ops.cast(fd.ops.ceil(scaled), DataType.Int)
        fd.add_output(fd.ops.add(fd.ops.iota(length), length))
        fd.add_output(fd.ops.slice(x, [0], [length]))
    return fd


def test_a_size_computed_through_floats():
    fd = scaled_range()
    for count, ratio in (11, 0.3), (10, 0.3), (10, 0.7), (10, 0.0):
        length, x = math.ceil(count * ratio), torch.arange(float(count))
        fd.validate([x, ratio], [torch.arange(length) + length, x[:length]])
    for ratio in -1.0, math.nan:
        with pytest.raises(InputError, match=r"size computed at .*test_edges.py"):
            fd.execute([torch.ones(3), ratio])


def test_a_computed_size_is_part_of_a_saved_fusion():
    saved = {ratio: to_json(scaled_range(ratio).fusion) for ratio in (0.25, 0.5)}
    for ratio, data in saved.items():
        fusion = from_json(json.loads(json.dumps(data)))
        assert len(Executor(fusion).run([torch.ones(8)])[1]) == 8 * ratio
    for identity in digest, structure_of:
        assert len({identity(from_json(data)) for data in saved.values()}) == 2
