"""Seeded random programs, with or without shardings, and ways to run and check them."""

import math
import random
from dataclasses import dataclass

import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, TensorView
from shardfuse.ir.layout import layout_of
from shardfuse.multidevice.arguments import read_arguments, size_symbols
from shardfuse.multidevice.executor import Executor
from shardfuse.multidevice.regions import Region
from shardfuse.multidevice.sharding import shard_for_rank
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.reference import evaluate_reference
from shardfuse.runtime.torch_types import TORCH_DTYPES

SIZES = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12)
MESHES = {
    2: ([0, 1], [1, 0], [0], [1], [[0, 1]]),
    3: ([0, 1, 2], [2, 0], [1]),
    4: ([0, 1, 2, 3], [[0, 1], [2, 3]], [[3, 1], [0, 2]], [2, 3], [0, 1], [3]),
}


@dataclass
class Program:
    fd: FusionDefinition
    inputs: list


def shard(tensor, mesh, *axes):
    """Block-shards tensor axis `axes[i]` over mesh dimension i; None leaves that one out."""
    tensor.set_device_mesh(mesh)
    rest = dict(enumerate(tensor.get_logical_domain()))
    for axis, along, size in zip(axes, mesh.axes, mesh.shape, strict=False):
        if axis is not None:
            position = tensor.get_loop_domain().index(rest[axis])
            tensor.outer_split(position, size).axis(position).parallelize(along)
            rest[axis] = tensor.axis(position + 1)
    return tensor


def seeds(quick, exhaustive):
    rest = (pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(quick, exhaustive))
    return [*range(quick), *rest]


def run_on_rank(program, communicator, spaced=False, exact=False, **executor_options):
    """Runs this rank's part, checks it against one device, and returns the plan.

    With `spaced`, each shard is every second element of a larger buffer.
    """
    fusion, rank = program.fd.fusion, communicator.rank()
    shards = [
        shard_for_rank(given, value, rank) if getattr(value, "mesh", None) else given
        for value, given in zip(fusion.inputs(), program.inputs, strict=True)
    ]
    if spaced:
        shards = [torch.stack([x, torch.ones_like(x)], -1)[..., 0] for x in shards]
    executor = Executor(fusion, communicator, **executor_options)
    outputs = executor.run(shards)
    expected = evaluate_reference(fusion, program.inputs)
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    layouts = executor.output_layouts() or [None] * len(expected)
    sizes = read_arguments(fusion, shards, rank, size_symbols(fusion)).sizes
    for tensor, output, whole, layout in zip(
        fusion.outputs(), outputs, expected, layouts, strict=True
    ):
        if tensor.mesh is not None and not tensor.mesh_is_inherited:
            assert layout.mesh == tensor.mesh
            assert layout.mesh_axes == layout_of(tensor).mesh_axes
        if layout is not None:
            whole = whole[Region.held(layout, whole.shape, rank, sizes).index(whole.device)]
        if layout is None or rank in layout.mesh:
            torch.testing.assert_close(output, whole, equal_nan=True, **tolerances)
        assert output.shape == whole.shape
    return executor.explain(shards)


def simulate_program(program, ranks):
    """Returns each rank's plan."""
    return simulate(ranks, lambda communicator: run_on_rank(program, communicator))


def random_program(seed, ranks=1, dtype=DataType.Double, sizes=SIZES, longest=7):
    """Doubles by default, so that the order of a sum never shows at torch's tolerances."""
    return _Builder(random.Random(seed), ranks, dtype, sizes).build(seed, longest)


class _Builder:
    def __init__(self, rng, ranks, dtype, sizes):
        self.rng, self.ranks, self.dtype = rng, ranks, dtype
        self.sizes = (*sizes, 0) if rng.random() < 0.1 else sizes
        self.fd = FusionDefinition()
        self.ops = self.fd.ops
        self.inputs = []
        self.shapes = {}  # the real sizes, of dynamic axes too
        self.pool = []

    def build(self, seed, longest):
        rng = self.rng
        self.generator = torch.Generator().manual_seed(seed)
        self.pool.append(self.new_input([self.size() for _ in range(rng.randint(1, 3))]))
        steps = (
            *(self.unary, self.binary, self.binary, self.reduce, self.normalize, self.permute),
            *(self.reshape, self.reshape, self.slice, self.cat, self.expand, self.matmul),
            *(self.linear, self.embedding, self.iota, self.set, self.attention),
            *(self.gather, self.scatter_add, self.one_hot, self.welford, self.csr),
        )
        for _ in range(rng.randint(1, longest)):
            x = self.pool[-1] if rng.random() < 0.7 else rng.choice(self.pool)
            if (made := rng.choice(steps)(x, list(self.shapes[x]))) and math.prod(made[1]) < 1e5:
                result = self.ops.cast(made[0], self.dtype)
                self.shapes[result] = tuple(made[1])
                self.pool.append(result)
        for output in dict.fromkeys([self.pool[-1], rng.choice(self.pool)]):
            self.fd.add_output(output)
        if self.ranks > 1:
            self.shard_some()
        return Program(self.fd, self.inputs)

    def size(self):
        return self.rng.choice(self.sizes)

    def new_input(self, shape, data=None):
        if data is None:
            data = self.strided(shape, TORCH_DTYPES[self.dtype])
        declared = [-1 if size != 1 and self.rng.random() < 0.3 else size for size in shape]
        dtype = self.dtype if data.is_floating_point() else DataType.Int
        tensor = self.fd.define_tensor(declared, dtype=dtype)
        self.inputs.append(data)
        self.shapes[tensor] = tuple(shape)
        return tensor

    def strided(self, shape, dtype):
        """Small multiples of 1/4, in row-major, permuted, gapped or expanded memory."""
        order, style = list(range(len(shape))), self.rng.random()
        if style < 0.2:
            self.rng.shuffle(order)
        gap = int(0.2 <= style < 0.35)
        stored = [shape[axis] * (1 + gap * self.rng.randint(0, 1)) + gap for axis in order]
        data = (torch.randint(-8, 9, stored, generator=self.generator) / 4).to(dtype)
        data = data.permute([order.index(axis) for axis in range(len(shape))])
        steps = (
            2 if gap and n > 2 * size else 1 for n, size in zip(data.shape, shape, strict=True)
        )
        data = data[tuple(slice(gap, None, step) for step in steps)]
        return data[:1].expand(shape) if style > 0.95 and shape and shape[0] else data

    def unary(self, x, shape):
        return getattr(self.ops, self.rng.choice(["neg", "tanh", "abs", "sigmoid"]))(x), shape

    def binary(self, x, shape):
        alike = [
            y
            for y in self.pool
            if self.shapes[y] == tuple(shape)
            and [n == 1 for n in y.extents] == [n == 1 for n in x.extents]
        ]
        other = [1 if self.rng.random() < 0.2 else n for n in shape][self.rng.randint(0, 1) :]
        y = self.rng.choice(alike) if self.rng.random() < 0.5 else self.new_input(other)
        return getattr(self.ops, self.rng.choice(["add", "sub", "mul", "maximum"]))(x, y), shape

    def reduced_axes(self, shape):
        return self.rng.sample(range(len(shape)), self.rng.randint(1, len(shape)))

    def reduce(self, x, shape):
        if not shape:
            return None
        axes, keep = self.reduced_axes(shape), self.rng.random() < 0.3
        name = "sum" if 0 in shape else self.rng.choice(["sum", "sum", "max", "min"])
        kept = [1 if a in axes else n for a, n in enumerate(shape) if keep or a not in axes]
        return getattr(self.ops, name)(x, axes, keep), kept

    def normalize(self, x, shape):
        if not shape or 0 in shape:
            return None
        ops, axes = self.ops, self.reduced_axes(shape)
        x = ops.cast(x, self.dtype.widened)
        if self.rng.random() < 0.5:
            exp = ops.exp(ops.sub(x, ops.max(x, axes, True)))
            return ops.div(exp, ops.sum(exp, axes, True)), shape
        variance, mean = ops.var_mean(x, axes, 0, True)
        return ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1.0))), shape

    def permute(self, x, shape):
        order = self.rng.sample(range(len(shape)), len(shape))
        return self.ops.permute(x, order), [shape[axis] for axis in order]

    def reshape(self, x, shape):
        if not shape or 0 in shape:
            return None
        first = self.rng.randrange(len(shape))
        last = min(len(shape), first + self.rng.randint(1, 2))
        count = math.prod(shape[first:last])
        factor = self.rng.choice([n for n in range(1, count + 1) if count % n == 0])
        pieces = [count] if self.rng.random() < 0.4 else [factor, count // factor]
        sizes = x.shape()
        new = [*sizes[:first], *pieces[:-1], self.rng.choice([-1, pieces[-1]]), *sizes[last:]]
        result = [*shape[:first], *pieces, *shape[last:]]
        return (self.ops.reshape(x, new), result) if len(result) <= 5 else None

    def slice(self, x, shape):
        if not shape:
            return None
        axis = self.rng.randrange(len(shape))
        starts, ends = [0] * len(shape), x.shape()
        half = shape[axis] // 2
        spans = [(0, half), (half, shape[axis]), (min(1, half), shape[axis] + 2)]
        starts[axis], ends[axis] = self.rng.choice(spans)
        shape[axis] = min(ends[axis], shape[axis]) - starts[axis]
        return self.ops.slice(x, starts, ends), shape

    def cat(self, x, shape):
        if not shape:
            return None
        axis, other = self.rng.randrange(len(shape)), list(shape)
        if any(n == 1 for n in shape) and not all(isinstance(n, int) for n in x.extents):
            return None
        other[axis] = self.size()
        pieces = [x, self.new_input(other), *[x] * self.rng.randint(0, 1)]
        shape[axis] = shape[axis] * (len(pieces) - 1) + other[axis]
        return self.ops.cat(pieces, axis), shape

    def expand(self, x, shape):
        axis, size = self.rng.randint(0, len(shape)), self.size()
        sizes = [*x.shape()[:axis], size, *x.shape()[axis:]]
        kept = [a for a in range(len(sizes)) if a != axis]
        return self.ops.broadcast_in_dim(x, sizes, kept), [*shape[:axis], size, *shape[axis:]]

    def matmul(self, x, shape):
        if not shape:
            return None
        columns = [self.size()] * (self.rng.random() < 0.8)
        batch = shape[-3:-2] if columns and self.rng.random() < 0.5 else []
        y = self.new_input([*batch, shape[-1], *columns])
        return self.ops.matmul(x, y), [*shape[:-1], *columns]

    def linear(self, x, shape):
        if not shape:
            return None
        size = self.size()
        weight = self.new_input([size, shape[-1]])
        bias = self.new_input([size]) if self.rng.random() < 0.6 else None
        return self.ops.linear(x, weight, bias), [*shape[:-1], size]

    def embedding(self, x, shape):
        if len(shape) != 2 or not shape[0]:
            return None
        tokens = [self.size() for _ in range(self.rng.randint(1, 2))]
        return self.ops.embedding_fwd(self.indices(tokens, shape[0]), x), [*tokens, shape[1]]

    def indices(self, shape, below):
        return self.new_input(shape, torch.randint(below, shape, generator=self.generator))

    def gather(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis = self.rng.randrange(len(shape))
        below, shape[axis] = shape[axis], self.size()
        if self.rng.random() < 0.5:
            return self.ops.index_select(x, self.indices([shape[axis]], below), axis), shape
        return self.ops.gather(x, self.indices(shape, below), axis), shape

    def scatter_add(self, x, shape):
        if not shape:
            return None
        axis, target = self.rng.randrange(len(shape)), list(shape)
        target[axis] = max(1, self.size())
        if axis == 0 and self.rng.random() < 0.5:
            return self.ops.segment_sum(x, self.indices(shape[:1], target[0]), target[0]), target
        index = self.indices(shape, target[axis])
        return self.ops.scatter_add(self.new_input(target), index, x, axis), target

    def one_hot(self, x, shape):
        if not shape or not shape[-1]:
            return None
        return self.ops.mul(
            x, self.ops.one_hot(self.indices(shape[:-1], shape[-1]), x.size(-1))
        ), shape

    def welford(self, x, shape):
        if not shape or 0 in shape:
            return None
        ops, axes = self.ops, self.reduced_axes(shape)
        mean, squares, _ = ops.welford(x := ops.cast(x, self.dtype.widened), axes)
        total, kept = ops.add(mean, squares), [n for a, n in enumerate(shape) if a not in axes]
        if self.rng.random() < 0.5:
            return total, kept
        return ops.sub(x, ops.broadcast(total, [a in axes for a in range(len(shape))])), shape

    def csr(self, x, shape):
        if len(shape) != 2:
            return None
        pattern = torch.rand(shape, generator=self.generator) < 0.4
        ends = torch.cat([torch.zeros(1).long(), pattern.sum(1).cumsum(0)])
        indptr, columns = (self.new_input(t.shape, t) for t in (ends, pattern.nonzero()[:, 1]))
        return self.ops.csr_row_sum(indptr, self.ops.csr_gather(indptr, columns, x)), shape[:1]

    def iota(self, x, shape):
        return (self.ops.add(x, self.ops.iota(x.size(-1), 3, -1)), shape) if shape else None

    def set(self, x, shape):
        return self.rng.choice([self.ops.set, self.ops.segment_set])(x), shape

    def attention(self, x, shape):
        if len(shape) < 2 or 0 in shape:
            return None
        other = [*shape[:-2], max(1, self.size()), shape[-1]]
        key, value, causal = self.new_input(other), self.new_input(other), self.rng.random() < 0.5
        return self.ops.sdpfa_fwd(x, key, value, is_causal=causal)[0], shape

    def shard_some(self):
        usual = self.rng.choice(MESHES[self.ranks][:2])
        for tensor, shape in self.shapes.items():
            is_input = tensor.definition() is None
            if tensor is self.pool[0] or self.rng.random() < (0.6 if is_input else 0.35):
                ranks = usual if self.rng.random() < 0.8 else self.rng.choice(MESHES[self.ranks])
                self.shard_one(tensor, DeviceMesh(ranks), shape, is_input)

    def shard_one(self, tensor: TensorView, mesh, shape, is_input):
        """Each mesh axis goes to some loop, in blocks, cyclically, or within parts or heads."""
        rng = self.rng
        tensor.set_device_mesh(mesh)
        # An input's dynamic axis must be even, so it is cut in plain blocks, and only if it can be.
        even = {
            a: n for a, n in zip(tensor.axes, shape, strict=True) if not isinstance(a.size, int)
        }
        even = even if is_input else {}
        for along, ways in zip(mesh.axes, mesh.shape, strict=True):
            loops = tensor.get_loop_domain()
            free = [n for n, axis in enumerate(loops) if axis.parallel_type.name == "serial"]
            if not free or rng.random() < 0.2:
                continue
            at, style = rng.choice(free), rng.random()
            if loops[at] in even:
                if even[loops[at]] % ways == 0:
                    tensor.outer_split(at, ways).axis(at).parallelize(along)
                    even[tensor.axis(at + 1)] = even[loops[at]] // ways
            elif style < 0.6:
                tensor.outer_split(at, ways).axis(at).parallelize(along)
            elif style < 0.7:
                tensor.inner_split(at, ways).axis(at + 1).parallelize(along)
            elif style < 0.8:
                tensor.inner_split(at, 2).outer_split(at, ways).axis(at).parallelize(along)
            elif style < 0.9:
                tensor.inner_split(at, 2).inner_split(at, ways).axis(at + 1).parallelize(along)
            else:
                tensor.outer_split(at, rng.randint(2, 3))
                tensor.outer_split(at + 1, ways).axis(at + 1).parallelize(along)
