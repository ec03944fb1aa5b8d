"""What a row of op_table.py is made of, and how rows become a program with its expected results."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardfuse import DeviceMesh, FusionDefinition
from shardfuse.runtime.torch_types import DATA_TYPES
from tests.programs import Program, shard

BOOL = (torch.bool,)
UINT64 = (torch.uint64,)
TORCH_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
INTEGERS = TORCH_INTEGERS + UINT64
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)
HALVES = (torch.float16, torch.bfloat16)
FULL_FLOATS = (torch.float32, torch.float64)
FLOATS = FULL_FLOATS + HALVES + FLOAT8
COMPLEX = (torch.complex64, torch.complex128)
REAL = FLOATS + INTEGERS + BOOL
NUMBERS = FLOATS + INTEGERS + COMPLEX
ALL = REAL + COMPLEX

SHAPE = (3, 5, 7)  # two ranks share each axis unevenly


# The rules for a result's type.
def same(dtype):
    return dtype


def widened(dtype):
    return torch.float32 if dtype in HALVES + FLOAT8 else dtype


def floating(dtype):
    return torch.float32 if dtype in INTEGERS + BOOL else widened(dtype)


def summed(dtype):
    return torch.int64 if dtype in INTEGERS + BOOL else dtype


def always(result):
    return lambda dtype: result


def computable(tensor):
    """torch has few ops for some types, and rounds at each step in others."""
    return tensor.to(torch.int64 if tensor.dtype in UINT64 else widened(tensor.dtype))


def among(*numbers):
    """Draws from these. An unsigned type takes their magnitudes."""

    def draw(count, dtype, generator):
        pool = torch.tensor(numbers)
        first, second = pool[torch.randint(len(pool), (2, count), generator=generator)]
        return first + 1j * second if dtype in COMPLEX else first if dtype.is_signed else abs(first)

    return draw


def smooth(count, dtype, generator):
    if dtype in FLOATS + COMPLEX:
        return torch.randn(count, dtype=widened(dtype), generator=generator)
    return among(-3, -2, -1, 0, 0, 1, 2, 3)(count, dtype, generator)


def edgy(count, dtype, generator):
    """A third are edge cases. Complex ones lie on the branch cuts, and not on a pole."""
    edges = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0, 1e-20, math.inf, -math.inf, math.nan]
    if dtype in COMPLEX:
        on_axes = [(x, zero) for x in (-2.5, -0.5, 1e-5, 0.5, 2.5) for zero in (0.0, -0.0)]
        edges = [complex(*parts) for pair in on_axes for parts in (pair, pair[::-1])]
    elif dtype not in FLOATS:
        limits = torch.iinfo(torch.int64 if dtype in UINT64 + BOOL else dtype)
        edges = [limits.max, limits.max - 1, 30, 100, *[limits.min, -7] * dtype.is_signed]
    values = smooth(count, dtype, generator)
    places = torch.randperm(count, generator=generator)[: count // 3]
    values[places] = torch.tensor(edges * count, dtype=values.dtype)[: len(places)]
    return values


@dataclass(frozen=True)
class Input:
    """Its values follow from its name. It has the type under test, unless `dtype` fixes one."""

    name: str
    draw: Callable
    shape: tuple = SHAPE
    dtype: torch.dtype | None = None

    def make(self, tested):
        dtype, seed = self.dtype or tested, zlib.crc32(self.name.encode())
        values = self.draw(math.prod(self.shape), dtype, torch.Generator().manual_seed(seed))
        return values.to(dtype).reshape(self.shape)


@dataclass(frozen=True)
class Row:
    """`theirs` gets `computable` inputs, and its results are converted to the types in `gives`.

    `ours` takes `fd.ops` and the inputs. By default, it calls the op on them and on `arguments`.
    """

    name: str
    takes: tuple
    gives: Callable | tuple
    inputs: tuple
    theirs: Callable
    arguments: tuple = ()
    ours: Callable | None = None
    exact: Callable | None = None  # the definition, where `theirs` has a kernel's last digits

    def record(self, ops, tensors, dtype):
        if self.ours is not None:
            return _listed(self.ours(ops, *tensors, DATA_TYPES[dtype]))
        return _listed(getattr(ops, self.name)(*tensors, *self.arguments))

    def expected(self, tensors, dtype):
        results = _listed(self.theirs(*map(computable, tensors)))
        rules = self.gives if isinstance(self.gives, tuple) else [self.gives] * len(results)
        return [x.to(rule(dtype)) for x, rule in zip(results, rules, strict=True)]


def program_of(rows, dtype, strided=False, sharded_axis=None, ranks=2):
    """One fusion for all the rows, which share their inputs."""
    data = {given: given.make(dtype) for row in rows for given in row.inputs}
    if strided:
        data = {given: _strided(tensor) for given, tensor in data.items()}
    with FusionDefinition() as fd:
        tensors = {given: fd.from_pytorch(x, static_sizes=True) for given, x in data.items()}
        for row in rows:
            for result in row.record(fd.ops, [tensors[given] for given in row.inputs], dtype):
                fd.add_output(result)
        for tensor in tensors.values() if sharded_axis is not None else ():
            axis = sharded_axis if sharded_axis < tensor.ndim else None
            shard(tensor, DeviceMesh(range(ranks)), axis)
    expected = [x for row in rows for x in row.expected(map(data.get, row.inputs), dtype)]
    return Program(fd, list(data.values()), expected)


def _strided(tensor):
    """Column-major, with a gap after each element."""
    backwards = list(reversed(range(tensor.ndim)))
    buffer = torch.ones(*tensor.shape[::-1], 2).to(tensor.dtype)
    return buffer[..., 1].permute(backwards).copy_(tensor)


def _listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]
