"""A transformer layer and its gradients, with no more collectives than Megatron-LM's scheme."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from shardfuse import DataType, DeviceMesh, FusionDefinition
from tests.programs import Program, shard, simulate_program

BATCH, LENGTH, HEADS, HEAD = 4, 10, 4, 6
HIDDEN = HEADS * HEAD
# Each parameter's shape, and the axis that tensor parallelism shards.
PARAMETERS = {
    "scale1": ([HIDDEN], None),
    "shift1": ([HIDDEN], None),
    "qkv": ([3 * HIDDEN, HIDDEN], 0),
    "qkv_bias": ([3 * HIDDEN], 0),
    "out": ([HIDDEN, HIDDEN], 1),
    "out_bias": ([HIDDEN], None),
    "scale2": ([HIDDEN], None),
    "shift2": ([HIDDEN], None),
    "up": ([4 * HIDDEN, HIDDEN], 0),
    "up_bias": ([4 * HIDDEN], 0),
    "down": ([HIDDEN, 4 * HIDDEN], 1),
    "down_bias": ([HIDDEN], None),
}


def torch_layer(x, p):
    qkv = F.linear(F.layer_norm(x, [HIDDEN], p["scale1"], p["shift1"]), p["qkv"], p["qkv_bias"])
    heads = qkv.view(BATCH, LENGTH, HEADS, 3 * HEAD).transpose(1, 2).chunk(3, -1)
    mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
    x = x + F.linear(mixed, p["out"], p["out_bias"])
    wide = F.linear(F.layer_norm(x, [HIDDEN], p["scale2"], p["shift2"]), p["up"], p["up_bias"])
    return x + F.linear(F.silu(wide), p["down"], p["down_bias"])


class Layer:
    """Each step returns its result, and what turns that result's gradient into its operand's."""

    def __init__(self, ops, parameters):
        self.ops, self.parameters, self.gradients = ops, parameters, {}

    def norm(self, x, number):
        ops, scale = self.ops, self.parameters[f"scale{number}"]
        variance, mean = ops.var_mean(x, [2], 0, True)
        unit = ops.mul(ops.sub(x, mean), inverse := ops.rsqrt(ops.add(variance, 1e-5)))

        def backward(g):
            self.gradients[f"scale{number}"] = ops.sum(ops.mul(g, unit), [0, 1])
            self.gradients[f"shift{number}"] = ops.sum(g, [0, 1])
            g = ops.mul(g, scale)
            along = ops.mul(unit, ops.mean(ops.mul(g, unit), [2], True))
            return ops.mul(ops.sub(ops.sub(g, ops.mean(g, [2], True)), along), inverse)

        return ops.add(ops.mul(unit, scale), self.parameters[f"shift{number}"]), backward

    def linear(self, x, name):
        ops, weight = self.ops, self.parameters[name]

        def backward(g):
            rows, inputs = (ops.reshape(t, [BATCH * LENGTH, -1]) for t in (g, x))
            self.gradients[name] = ops.matmul(ops.permute(rows, [1, 0]), inputs)
            self.gradients[f"{name}_bias"] = ops.sum(g, [0, 1])
            return ops.matmul(g, weight)

        return ops.linear(x, weight, self.parameters[f"{name}_bias"]), backward

    def attention(self, qkv, _):
        ops = self.ops

        def split(x):
            return ops.permute(ops.reshape(x, [BATCH, LENGTH, HEADS, -1]), [0, 2, 1, 3])

        def join(x):
            return ops.reshape(ops.permute(x, [0, 2, 1, 3]), [BATCH, LENGTH, -1])

        fused, ends = split(qkv), [BATCH, HEADS, LENGTH]
        heads = [ops.slice(fused, [0, 0, 0, n * HEAD], [*ends, (n + 1) * HEAD]) for n in range(3)]
        mixed, logsumexp, *stream = ops.sdpfa_fwd(*heads, is_causal=True)

        def backward(g):
            parts = ops.sdpfa_bwd(split(g), *heads, mixed, logsumexp, None, True, *stream, None)
            return join(ops.cat(parts, -1))

        return join(mixed), backward

    def silu(self, x, _):
        ops, gate = self.ops, self.ops.sigmoid(x)
        slope = ops.mul(gate, ops.add(1, ops.mul(x, ops.sub(1, gate))))
        return ops.mul(x, gate), lambda g: ops.mul(g, slope)

    def run(self, x, g):
        blocks = [
            [(self.norm, 1), (self.linear, "qkv"), (self.attention, 0), (self.linear, "out")],
            [(self.norm, 2), (self.linear, "up"), (self.silu, 0), (self.linear, "down")],
        ]
        tapes = []
        for block in blocks:
            branch, tape = x, []
            for step, name in block:
                branch, backward = step(branch, name)
                tape.append(backward)
            x = self.ops.add(x, branch)
            tapes.append(tape)
        for tape in reversed(tapes):
            branch = g
            for backward in reversed(tape):
                branch = backward(branch)
            g = self.ops.add(g, branch)
        return x, g


def layer_program(mesh, activation_axes, with_backward):
    generator = torch.Generator().manual_seed(0)
    shapes = [[BATCH, LENGTH, HIDDEN]] * 2 + [shape for shape, _ in PARAMETERS.values()]
    inputs = [torch.randn(shape, dtype=torch.float64, generator=generator) / 3 for shape in shapes]
    whole, _, *leaves = (data.clone().requires_grad_() for data in inputs)
    result = torch_layer(whole, dict(zip(PARAMETERS, leaves, strict=True)))
    expected = [result.detach(), *torch.autograd.grad(result, [whole, *leaves], inputs[1])]
    with FusionDefinition() as fd:
        x, g, *parameters = (fd.define_tensor(shape, dtype=DataType.Double) for shape in shapes)
        layer = Layer(fd.ops, dict(zip(PARAMETERS, parameters, strict=True)))
        outputs = [*layer.run(x, g), *map(layer.gradients.get, PARAMETERS)]
        for output in outputs if with_backward else outputs[:1]:
            fd.add_output(output)
    for activation in (x, g, *outputs[:2]):
        shard(activation, mesh, *activation_axes)
    for name, (_, axis) in PARAMETERS.items():
        gradient = layer.gradients[name]
        at = None if axis is None else gradient.get_logical_domain().index(gradient.axes[axis])
        shard(layer.parameters[name], mesh, *[None] * (len(mesh.shape) - 1), axis)
        shard(gradient, mesh, *[None] * (len(mesh.shape) - 1), at)
    return Program(fd, inputs, expected if with_backward else expected[:1])


LINE, GRID = DeviceMesh(range(2), ["tp"]), DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"])
TENSOR = Counter({("all_reduce", "tp"): 2})
SEQUENCE = Counter({("all_gather", "tp"): 2, ("reduce_scatter", "tp"): 2})


@pytest.mark.parametrize(
    ("mesh", "activation_axes", "forward", "for_gradients"),
    [
        pytest.param(LINE, [None], TENSOR, [], id="tensor"),
        pytest.param(LINE, [1], SEQUENCE, ["tp"], id="sequence"),
        pytest.param(DeviceMesh(range(4), ["tp"]), [1], SEQUENCE, ["tp"], id="uneven sequence"),
        pytest.param(
            GRID, [0, None], TENSOR, ["dp"], id="data x tensor", marks=pytest.mark.exhaustive
        ),
        pytest.param(GRID, [0, 1], SEQUENCE, ["dp", "dp tp"], id="data x sequence"),
    ],
)
def test_a_layer_needs_only_megatrons_collectives(mesh, activation_axes, forward, for_gradients):
    """The backward mirrors the forward, and partial gradients travel in one bucket a team."""

    def collectives(with_backward):
        plan, *_ = simulate_program(layer_program(mesh, activation_axes, with_backward), mesh.size)
        return Counter((c.kind, " ".join(c.mesh_axes)) for c in plan.collectives)

    assert collectives(with_backward=False) == forward
    buckets = Counter(("all_reduce", axes) for axes in for_gradients)
    assert collectives(with_backward=True) <= forward + forward + buckets
