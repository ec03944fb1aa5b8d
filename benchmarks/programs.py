"""The memory-bound programs of a transformer, each as a fusion and in eager PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from shardfuse import DataType, FusionDefinition

EPSILON = 1e-5
RATE, BETA1, BETA2, DECAY = 1e-3, 0.9, 0.999, 0.01


@dataclass(frozen=True)
class Program:
    """`operands` has a letter for each input.

    m is a [rows, columns] matrix, c a value for each column, and p rows of probabilities.
    """

    operands: str
    fused: Callable
    eager: Callable
    normalizes: int | None = None  # the axis

    def inputs(self, rows, columns, dtype, device):
        generator = torch.Generator().manual_seed(0)
        shapes = ((columns,) if kind == "c" else (rows, columns) for kind in self.operands)
        noise = (torch.randn(shape, generator=generator) for shape in shapes)
        pairs = zip(self.operands, noise, strict=True)
        return [(x.softmax(-1) if kind == "p" else x).to(device, dtype) for kind, x in pairs]

    def takes(self, inputs):
        """A normalization over no elements has no result in torch to compare with."""
        return self.normalizes is None or inputs[0].shape[self.normalizes] > 0

    def check(self, outputs, inputs, expected=None):
        """Against eager in double, by default, to a few roundings of the largest result."""
        expected = expected or as_list(self.eager(*(x.double() for x in inputs)))
        for output, exact in zip(outputs, expected, strict=True):
            assert output.dtype is inputs[0].dtype
            rounding = torch.finfo(output.dtype)
            largest = exact.abs().max().item() if exact.numel() else 0
            torch.testing.assert_close(
                output.double(),
                exact.double(),
                rtol=rounding.eps,
                atol=8 * torch.finfo(torch.float32).eps * largest + rounding.tiny * rounding.eps,
            )


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def define(program, inputs):
    """Halves are widened on the way in, and results are rounded once on the way out."""
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(x) for x in inputs]
        dtype = given[0].dtype()
        wide = (
            given if dtype is DataType.Double else [fd.ops.cast(x, DataType.Float) for x in given]
        )
        for result in as_list(program.fused(fd.ops, *wide)):
            fd.add_output(fd.ops.cast(result, dtype))
    return fd


def row_mean(ops, x):
    return ops.div(ops.sum(x, [-1], keepdim=True), x.size(-1))


def standardized(ops, x):
    variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
    scale = ops.rsqrt(ops.add(variance, EPSILON))
    return ops.mul(ops.sub(x, mean), scale), scale


def rms_scaled(ops, x):
    scale = ops.rsqrt(ops.add(row_mean(ops, ops.mul(x, x)), EPSILON))
    return ops.mul(x, scale), scale


def softmax(ops, x):
    exp = ops.exp(ops.sub(x, ops.max(x, [-1], keepdim=True)))
    return ops.mul(exp, ops.reciprocal(ops.sum(exp, [-1], keepdim=True)))


def layer_norm(ops, x, weight, bias):
    return ops.add(ops.mul(standardized(ops, x)[0], weight), bias)


def rms_norm(ops, x, weight):
    return ops.mul(rms_scaled(ops, x)[0], weight)


def bias_gelu(ops, x, bias):
    x = ops.add(x, bias)
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.erf(ops.mul(x, math.sqrt(0.5))), 1.0))


def bias_gelu_tanh(ops, x, bias):
    x = ops.add(x, bias)
    inner = ops.mul(ops.add(x, ops.mul(ops.pow(x, 3), 0.044715)), math.sqrt(2 / math.pi))
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.tanh(inner), 1.0))


def softmax_backward(ops, grad, y):
    return ops.mul(y, ops.sub(grad, ops.sum(ops.mul(grad, y), [-1], keepdim=True)))


def layer_norm_backward(ops, grad, x, weight):
    normed, scale = standardized(ops, x)
    scaled = ops.mul(grad, weight)
    shift = ops.add(row_mean(ops, scaled), ops.mul(normed, row_mean(ops, ops.mul(scaled, normed))))
    grad_x = ops.mul(ops.sub(scaled, shift), scale)
    return grad_x, ops.sum(ops.mul(grad, normed), [0]), ops.sum(grad, [0])


def rms_norm_backward(ops, grad, x, weight):
    normed, scale = rms_scaled(ops, x)
    scaled = ops.mul(grad, weight)
    shift = ops.mul(normed, row_mean(ops, ops.mul(scaled, normed)))
    return ops.mul(ops.sub(scaled, shift), scale), ops.sum(ops.mul(grad, normed), [0])


def adamw(ops, weight, grad, mean, square):
    mean = ops.add(ops.mul(mean, BETA1), ops.mul(grad, 1 - BETA1))
    square = ops.add(ops.mul(square, BETA2), ops.mul(ops.mul(grad, grad), 1 - BETA2))
    step = ops.div(mean, ops.add(ops.sqrt(square), 1e-8))
    return ops.sub(ops.mul(weight, 1 - RATE * DECAY), ops.mul(step, RATE)), mean, square


def eager_layer_norm_backward(grad, x, weight):
    shape = x.shape[-1:]
    _, mean, scale = torch.native_layer_norm(x, shape, weight, weight, EPSILON)
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(grad, x, shape, mean, scale, weight, weight, [True] * 3)


def eager_rms_norm_backward(grad, x, weight):
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)
    normed, scaled = x * scale, grad * weight
    shift = normed * (scaled * normed).mean(-1, keepdim=True)
    return (scaled - shift) * scale, (grad * normed).sum(0)


def eager_adamw(weight, grad, mean, square):
    mean = mean * BETA1 + grad * (1 - BETA1)
    square = square * BETA2 + grad * grad * (1 - BETA2)
    return weight * (1 - RATE * DECAY) - mean / (square.sqrt() + 1e-8) * RATE, mean, square


PROGRAMS = {
    "softmax": Program("m", softmax, lambda x: x.softmax(-1), -1),
    "layer_norm": Program(
        "mcc", layer_norm, lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b, EPSILON)
    ),
    "rms_norm": Program("mc", rms_norm, lambda x, w: F.rms_norm(x, x.shape[-1:], w, EPSILON)),
    "bias_gelu": Program("mc", bias_gelu, lambda x, b: F.gelu(x + b)),
    "bias_gelu_tanh": Program("mc", bias_gelu_tanh, lambda x, b: F.gelu(x + b, approximate="tanh")),
    "softmax_backward": Program(
        "mp", softmax_backward, lambda grad, y: torch._softmax_backward_data(grad, y, -1, y.dtype)
    ),
    "layer_norm_backward": Program("mmc", layer_norm_backward, eager_layer_norm_backward, -1),
    "rms_norm_backward": Program("mmc", rms_norm_backward, eager_rms_norm_backward),
    "adamw": Program("mmmp", adamw, eager_adamw),
}
