"""The steps that random programs are made of. Each takes a tensor and its real shape, and returns a
new tensor and its shape, or None if it does not apply."""

import math

import torch

from shardfuse import DataType, FusionDefinition
from shardfuse.runtime.torch_types import TORCH_DTYPES


class Steps:
    def __init__(self, rng, dtype, sizes):
        self.rng, self.dtype = rng, dtype
        self.sizes = (*sizes, 0) if rng.random() < 0.1 else sizes
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))
        self.fd = FusionDefinition()
        self.ops = self.fd.ops
        self.inputs = []
        self.shapes = {}  # the real sizes, of dynamic axes too
        self.pool = []
        self.all = (
            *(self.unary, self.binary, self.binary, self.reduce, self.reduce, self.normalize),
            *(self.permute, self.reshape, self.reshape, self.slice, self.cat, self.pad),
            *(self.expand, self.select, self.triu, self.iota, self.set, self.stride_order),
            *(self.matmul, self.linear, self.grouped_mm, self.attention, self.attention_backward),
            *(self.embedding, self.gather, self.scatter, self.scatter_add, self.one_hot, self.csr),
            *(self.welford, self.scan, self.topk, self.argmax, self.random),
        )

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
        anywhere = sorted(self.rng.randint(0, shape[axis]) for _ in range(2))
        spans = [(0, half), (half, shape[axis]), (min(1, half), shape[axis] + 2), anywhere]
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

    def attention_backward(self, x, shape):
        if len(shape) < 2 or 0 in shape:
            return None
        ops, other = self.ops, [*shape[:-2], max(1, self.size()), shape[-1]]
        key, value, causal = self.new_input(other), self.new_input(other), self.rng.random() < 0.5
        output, logsumexp, *_ = ops.sdpfa_fwd(x, key, value, is_causal=causal)
        stream = (ops.full(sizes, 5, DataType.Int) for sizes in ([2], []))
        saved = (x, key, value, output, logsumexp, self.rng.choice([0, 0.25]), causal, *stream)
        which = self.rng.randrange(3)
        return ops.sdpfa_bwd(self.new_input(shape), *saved, None)[which], other if which else shape

    def grouped_mm(self, x, shape):
        if len(shape) != 2:
            return None
        (rows, depth), groups, columns = shape, self.rng.randint(1, 3), self.size()
        grouped, other = self.rng.choice(
            [(rows, [groups, depth, columns]), (depth, [depth, columns])]
        )
        ends = torch.randint(grouped + 1, [groups], generator=self.generator).sort().values
        product = self.ops.grouped_mm(x, self.new_input(other), self.new_input([groups], ends))
        return product, [*[groups] * (len(other) == 2), rows, columns]

    def pad(self, x, shape):
        if not shape:
            return None
        widths = []
        for axis in range(-1, -1 - self.rng.randint(1, len(shape)), -1):
            before, after = (self.rng.randint(-(shape[axis] // 3), 3) for _ in range(2))
            widths += [before, after]
            shape[axis] += before + after
        return self.ops.pad(x, widths, 1.5), shape

    def select(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis = self.rng.randrange(len(shape))
        size = shape.pop(axis)
        index = self.rng.choice([self.rng.randrange(-size, size), self.ops.sub(x.size(axis), 1)])
        return self.ops.select(x, index, axis), shape

    def triu(self, x, shape):
        return (self.ops.triu(x, self.rng.randint(-2, 2)), shape) if len(shape) > 1 else None

    def stride_order(self, x, shape):
        return self.ops.stride_order(x, self.rng.sample(range(len(shape)), len(shape))), shape

    def scatter(self, x, shape):
        if not shape:
            return None
        axis = self.rng.randrange(len(shape))
        distinct = torch.rand(shape, generator=self.generator).argsort(axis)
        distinct = distinct.narrow(axis, 0, self.rng.randint(0, shape[axis]))
        index, updates = self.new_input(distinct.shape, distinct), self.new_input(distinct.shape)
        return self.ops.scatter(x, index, updates, axis), shape

    def scan(self, x, shape):
        if not shape:
            return None
        name = self.rng.choice(["cumsum", "cumsum", "cumprod", "cummax", "cummin"])
        bounded = self.ops.tanh(x) if name == "cumprod" else x
        return getattr(self.ops, name)(bounded, self.rng.randrange(len(shape))), shape

    def with_exact_ties(self, x):
        """Values that differ only by the order of a sum would be ranked by chance."""
        return self.ops.round(self.ops.mul(self.ops.tanh(x), 3.3))

    def topk(self, x, shape):
        if not shape:
            return None
        axis, largest = self.rng.randrange(len(shape)), self.rng.random() < 0.5
        shape[axis] = min(shape[axis], self.rng.choice([1, 1, 2, 3, 100]))
        values, indices = self.ops.topk(self.with_exact_ties(x), shape[axis], axis, largest)
        return self.rng.choice([values, self.ops.add(values, indices)]), shape

    def argmax(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis = self.rng.randrange(len(shape))
        return self.ops.argmax(self.with_exact_ties(x), axis), shape[:axis] + shape[axis + 1 :]

    def random(self, x, shape):
        draw = self.rng.choice([self.ops.uniform, self.ops.normal])
        noise = draw(1, 2, x.shape(), rng_seed=7, rng_offset=len(self.pool), dtype=self.dtype)
        return self.ops.mul(x, noise), shape
