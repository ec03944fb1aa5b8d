"""Parts of a training step that go to torch's own kernels: grouped experts and optimizers."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import shardfuse as sf
from benchmarks.checks import random_tensors, whole_job
from benchmarks.checks.comparing import (
    assert_as_exact_as_eager,
    for_each,
    whole,
    widened,
    with_gradients,
)
from benchmarks.checks.observing import milliseconds, ops_run_by


def experts(device):
    """Some have no rows, the others start at odd ones, and the last rows have no expert."""
    width, unit = (1024, 67) if device.type == "cuda" else (24, 1)
    ends = [unit * end for end in itertools.accumulate([0, 13, 1, 0, 27, 5, 8, 0])]
    rows, count = ends[-1] + 3, len(ends)
    shapes = (rows, width), (count, width, 2 * width), (count, 2 * width, width), (rows, width)
    x, up, down, gradient = random_tensors(device, torch.bfloat16, *shapes)
    inputs = {"x": x, "up": up * width**-0.5, "down": down * width**-0.5}

    def grouped(x, up, down, ends):
        return F.grouped_mm(F.gelu(F.grouped_mm(x, up, offs=ends)), down, offs=ends)

    def one_by_one(x, up, down):
        *routed, left_over = x.tensor_split(ends)
        results = (F.gelu(part @ a) @ b for part, a, b in zip(routed, up, down, strict=True))
        return torch.cat([*results, torch.zeros_like(left_over)])

    compiled = partial(sf.compile(grouped), ends=torch.tensor(ends, device=device).int())
    shards = {name: sf.shard(tensor, whole_job(), sf.P("x")) for name, tensor in inputs.items()}
    run = partial(with_gradients, compiled, shards, gradient)
    eager, exact = (with_gradients(one_by_one, x, gradient) for x in (inputs, widened(inputs)))
    error = assert_as_exact_as_eager(run(), eager, exact, torch.bfloat16)
    products = ops_run_by(run).count("_grouped_mm")
    if device.type == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10):
        assert products, "the values are right, but no grouped kernel ran"
    return f"within {error:.1e}, with {products} grouped kernels"


def adamw(device):
    """With clipping, on even, uneven and empty shards, and on a replicated parameter."""
    layer = [
        ((64, 48), sf.P("x")),
        ((48, 33), sf.P(None, "x")),
        ((1, 7), sf.P("x")),
        ((48,), sf.P()),
    ]
    shapes, specs = zip(*layer * (64 if device.type == "cuda" else 2), strict=True)
    tensors, mesh = random_tensors(device, torch.float32, *shapes * 2), whole_job()

    def trained(options, place):
        placed = [place(x, spec) for x, spec in zip(tensors, specs * 2, strict=True)]
        parameters = list(map(torch.nn.Parameter, placed[: len(shapes)]))
        optimizer = torch.optim.AdamW(parameters, lr=0.1, **options)
        for scale in (1, -0.5, 1e-3):  # the last is not clipped
            for parameter, gradient in zip(parameters, placed[len(shapes) :], strict=True):
                parameter.grad = gradient * scale
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        return [whole(x.detach()).clone() for x in parameters], milliseconds(
            optimizer.step, device, 5
        )

    def compared(options):
        ours, our_time = trained(options, lambda x, spec: sf.shard(x, mesh, spec))
        plain, plain_time = trained(options, lambda x, _: x.clone())
        torch.testing.assert_close(ours, plain)
        return f"{our_time:.2f} ms, {plain_time:.2f} on plain tensors"

    lines = for_each({kind: {kind: True} for kind in ("fused", "foreach")}, compared)
    return f"{len(shapes)} tensors: " + "; ".join(f"{kind} {line}" for kind, line in lines.items())
