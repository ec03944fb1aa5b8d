"""The workloads in JAX, with all devices in this one process. `peers.py` starts it, and asks for
one timing at a time through its standard input."""

import json
import os
import sys
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)
RANKS, SCALE = int(sys.argv[1]), float(sys.argv[2])
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={RANKS}"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

from benchmarks.workloads import HEAD, workloads  # noqa: E402

jax.config.update("jax_default_matmul_precision", "highest")


def layer_norm(x, scale, shift):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + shift


def rms_norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def tp_mlp(x, up, up_bias, down, down_bias, scale, shift):
    return layer_norm(x + jax.nn.gelu(x @ up.T + up_bias) @ down.T + down_bias, scale, shift)


def sp_block(x, first_scale, query, key, value, out, second_scale, gate, up, down):
    normal = rms_norm(x, first_scale)
    heads = ((normal @ w.T).reshape(len(x), -1, HEAD) for w in (query, key, value))
    x = x + jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ out.T
    normal = rms_norm(x, second_scale)
    return x + (jax.nn.silu(normal @ gate.T) * (normal @ up.T)) @ down.T


def vocab_xent(logits, targets):
    picked = jnp.take_along_axis(logits, targets[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - picked).mean()


def adamw_clip(parameter, gradient, first, second):
    gradient = gradient * jnp.minimum(1.0 / (jnp.sqrt((gradient * gradient).sum()) + 1e-6), 1.0)
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient * gradient
    return parameter * (1 - 1e-5) - 1e-3 * first / (jnp.sqrt(second) + 1e-8), first, second


FUNCTIONS = {
    **{function.__name__: function for function in (tp_mlp, sp_block, vocab_xent, adamw_clip)},
    "sharded_layernorm": layer_norm,
    "tiny": lambda a, b: (a + b).sum(),
}


def prepared(name):
    workload, mesh = workloads(SCALE)[name], Mesh(np.array(jax.devices()[:RANKS]), ["tp"])
    wholes, inputs = workload.wholes(), []
    for whole, argument in zip(wholes, workload.arguments, strict=True):
        spec = [] if argument.axis is None else [*[None] * argument.axis, "tp"]
        inputs.append(jax.device_put(whole.numpy(), NamedSharding(mesh, PartitionSpec(*spec))))
    function = jax.jit(FUNCTIONS[workload.function.__name__])
    started = time.perf_counter()
    results = jax.block_until_ready(function(*inputs))
    first = time.perf_counter() - started
    workload.check([torch.tensor(np.asarray(x)) for x in jax.tree.leaves(results)], wholes)
    return lambda: jax.block_until_ready(function(*inputs)), first


for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, str):
        run, seconds = prepared(request)
    else:
        started = time.perf_counter()
        for _ in range(request):
            run()
        seconds = (time.perf_counter() - started) / request
    print(seconds, flush=True)
