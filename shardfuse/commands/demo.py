"""A tensor-parallel transformer block with seeded weights, checked against one-process PyTorch."""

import statistics
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from shardfuse import DeviceMesh, FusionDefinition, ParallelType, TensorView
from shardfuse.multidevice import Communicator, shard_tensor

TOKENS, HIDDEN, HEADS, HEAD_SIZE, WIDE = 128, 768, 12, 64, 2048
EPSILON, TOLERANCE = 1e-6, 1e-4

# Each weight's shape, and the axis that the ranks share.
WEIGHTS: dict[str, tuple[tuple[int, ...], int | None]] = {
    "attention_norm": ((HIDDEN,), None),
    "query": ((HEADS, HEAD_SIZE, HIDDEN), 0),
    "key": ((HEADS, HEAD_SIZE, HIDDEN), 0),
    "value": ((HEADS, HEAD_SIZE, HIDDEN), 0),
    "output": ((HIDDEN, HEADS, HEAD_SIZE), 1),
    "mlp_norm": ((HIDDEN,), None),
    "gate": ((WIDE, HIDDEN), 0),
    "up": ((WIDE, HIDDEN), 0),
    "down": ((HIDDEN, WIDE), 1),
}


def define_block(mesh: DeviceMesh) -> tuple[FusionDefinition, list[TensorView]]:
    """Returns the definition and its inputs: the tokens, then the weights."""
    with FusionDefinition() as fd:
        ops = fd.ops
        tokens = fd.define_tensor([1, -1, HIDDEN])
        weights = {name: fd.define_tensor(shape) for name, (shape, _) in WEIGHTS.items()}

        def rms_norm(x: TensorView, weight: TensorView) -> TensorView:
            mean_square = ops.div(ops.sum(ops.mul(x, x), [-1], keepdim=True), HIDDEN)
            scale = ops.rsqrt(ops.add(mean_square, EPSILON))
            normed: TensorView = ops.mul(ops.mul(x, scale), weight)
            return normed

        def heads(x: TensorView, weight: TensorView) -> TensorView:
            projected = ops.linear(x, ops.reshape(weight, [-1, HIDDEN]))
            return ops.permute(ops.reshape(projected, [1, -1, HEADS, HEAD_SIZE]), [0, 2, 1, 3])

        x = rms_norm(tokens, weights["attention_norm"])
        query, key, value = (heads(x, weights[name]) for name in ("query", "key", "value"))
        attended = ops.sdpfa_fwd(query, key, value, is_causal=True)[0]
        merged = ops.reshape(ops.permute(attended, [0, 2, 1, 3]), [1, -1, HEADS * HEAD_SIZE])
        stream = ops.add(tokens, ops.linear(merged, ops.reshape(weights["output"], [HIDDEN, -1])))
        x = rms_norm(stream, weights["mlp_norm"])
        gated = ops.mul(ops.silu(ops.linear(x, weights["gate"])), ops.linear(x, weights["up"]))
        fd.add_output(ops.add(stream, ops.linear(gated, weights["down"])))

        # All that makes it tensor parallel.
        tokens.set_device_mesh(mesh)
        for name, (_, axis) in WEIGHTS.items():
            weights[name].set_device_mesh(mesh)
            if axis is not None:
                weights[name].outer_split(axis, mesh.size).axis(axis).parallelize(
                    ParallelType.mesh_x
                )
    return fd, [tokens, *weights.values()]


def block_in_torch(tokens: torch.Tensor, *given: torch.Tensor) -> torch.Tensor:
    weights = dict(zip(WEIGHTS, given, strict=True))
    x = F.rms_norm(tokens, [HIDDEN], weights["attention_norm"], EPSILON)
    query, key, value = (
        torch.einsum("bsd,hed->bhse", x, weights[n]) for n in ("query", "key", "value")
    )
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    stream = tokens + torch.einsum("bhse,dhe->bsd", attended, weights["output"])
    x = F.rms_norm(stream, [HIDDEN], weights["mlp_norm"], EPSILON)
    gated = F.silu(F.linear(x, weights["gate"])) * F.linear(x, weights["up"])
    return stream + F.linear(gated, weights["down"])


def seeded_inputs() -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(1, TOKENS, HIDDEN, generator=generator)
    noise = (torch.randn(shape, generator=generator) * 0.03 for shape, _ in WEIGHTS.values())
    return [tokens, *(weight + 1 if weight.ndim == 1 else weight for weight in noise)]


def main() -> int:
    communicator = Communicator.instance()
    device, ranks = communicator.device(), communicator.size()
    fd, inputs = define_block(DeviceMesh(range(ranks), names=["tp"]))
    whole = seeded_inputs()
    shards = [shard_tensor(x, tv).to(device) for x, tv in zip(whole, inputs, strict=True)]

    first, *warm = (_seconds(fd, shards) for _ in range(21))
    error = (fd.execute(shards)[0].cpu() - block_in_torch(*whole)).abs().max().item()
    if communicator.rank() == 0:
        print(
            f"A transformer block, {TOKENS} tokens of {HIDDEN}, on {ranks} {device.type} rank(s)\n"
        )
        print(fd.explain(shards))
        print(
            f"\nLargest error against one-process PyTorch: {error:.1e} (allowed: {TOLERANCE:.0e})"
        )
        print(f"Time: {statistics.median(warm) * 1e3:.2f} ms a call; {first:.2f} s for the first")
    return 0 if error <= TOLERANCE else 1


def _seconds(fd: FusionDefinition, shards: Sequence[torch.Tensor]) -> float:
    start = time.perf_counter()
    if fd.execute(shards)[0].is_cuda:
        torch.cuda.synchronize(shards[0].device)
    return time.perf_counter() - start
