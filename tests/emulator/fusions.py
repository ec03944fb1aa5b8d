"""A small program for each scheduler, to test the emulator and the driver with."""

import torch

from shardfuse import FusionDefinition
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.runtime.reference.evaluate import evaluate_reference
from shardfuse.runtime.torch_types import TORCH_DTYPES

_DATA_TYPES = {dtype: data_type for data_type, dtype in reversed(TORCH_DTYPES.items())}


def quarters(*shape, dtype=torch.float32):
    """Small multiples of 1/4, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randint(-8, 9, shape, generator=generator) / 4).to(dtype)


def softmax(ops, x):
    exp = ops.exp(ops.sub(x, ops.max(x, [1], True)))
    return ops.div(exp, ops.sum(exp, [1], True))


def embedding(ops, indices, table):
    return ops.embedding_fwd(indices, table)


def scale(ops, x, factor):
    return ops.mul(x, factor)


def total(ops, x):
    return ops.sum(x, [0])


CASES = {
    "pointwise": (scale, [quarters(5, 260), 0.3]),
    "pointwise on a misaligned view": (scale, [quarters(1025)[1:], 0.3]),
    "bfloat16": (lambda ops, x: ops.add(x, x), [quarters(3, 64, dtype=torch.bfloat16)]),
    "cat": (lambda ops, x, y: ops.cat([x, y], 0), [quarters(4096), quarters(8)]),
    "row reduction": (lambda ops, x: ops.sum(x, [1]), [quarters(7, 333)]),
    "softmax": (softmax, [quarters(5, 1024)]),
    "column reduction": (total, [quarters(37, 100)]),
    "split reduction": (total, [quarters(100_000)]),
    "embedding": (embedding, [torch.tensor([4, 0, 4]), quarters(5, 16)]),
}


def define(function, inputs):
    fd = FusionDefinition()
    values = [
        fd.define_tensor([-1] * given.dim(), dtype=_DATA_TYPES[given.dtype])
        if isinstance(given, torch.Tensor)
        else fd.define_scalar(dtype=_DATA_TYPES[torch.float64])
        for given in inputs
    ]
    fd.add_output(function(fd.ops, *values))
    return fd.fusion


def run(emulator, function, inputs):
    return Executor(define(function, inputs), choose_backend=emulator.backend).run(inputs)


def reference(function, inputs):
    return evaluate_reference(define(function, inputs), inputs)
