"""Estimates beside the training speeds that torchtitan has published. It runs nothing on a GPU.

    python benchmarks/published.py [--only 8B] [--details] [--autoplan]

The rows are from torchtitan's docs/performance.md of 2024 and 2025. Weights and AdamW's state are
float32, and the rest is bfloat16.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from benchmarks.jobs import Loss
from shardfuse import P
from shardfuse.multidevice.execution.dry_run import dry_run

# The published H100s are capped at 500 W, and have more and slower memory than the usual kind.
H100 = replace(
    sf.Cluster.h100(), memory_bytes=96 * 10**9, memory_rate=2.4e12,
    half_flops=550e12, half_attention_flops=275e12,
)  # fmt: skip
A100 = replace(
    sf.Cluster.h100(), memory_rate=1.7e12, flops=19e12, attention_flops=10e12,
    half_flops=260e12, half_attention_flops=180e12,
    host_bandwidth=230e9, host_all_reduce_bandwidth=230e9, network_bandwidth=25e9,
)  # fmt: skip

# The vocabulary, the width, the MLP's width, the layers, and the heads of queries and of keys.
MODELS = {
    "8B": (128_256, 4096, 14_336, 32, 32, 8),
    "13B": (32_000, 5120, 13_824, 40, 40, 40),
    "70B": (128_256, 8192, 28_672, 80, 64, 8),
    "405B": (128_256, 16_384, 53_248, 126, 128, 8),
}
# The model, the card, FSDP x tensor, a replica's batch, what is recomputed, and tokens/s a GPU.
ROWS = [
    ("8B", H100, (8, 1), (2, 8192), "selective", {"compiled": 6667, "eager": 5762}),
    ("405B", H100, (16, 8), (2, 8192), "full", {"eager": 109}),
    ("8B", A100, (64, 1), (1, 8192), "selective", {"eager": 2973}),
    ("70B", A100, (64, 1), (1, 8192), "full", {"eager": 331}),
    ("13B", A100, (64, 1), (2, 4096), None, {"eager": 2162}),
]


def llama(name, layers=None):
    """With no data."""
    vocabulary, width, inner, depth, heads, key_heads = MODELS[name]
    config = LlamaConfig(
        vocab_size=vocabulary, hidden_size=width, intermediate_size=inner, use_cache=False,
        num_hidden_layers=layers or depth, num_attention_heads=heads, num_key_value_heads=key_heads,
    )  # fmt: skip
    with torch.device("meta"):
        return LlamaForCausalLM(config)


def selective():
    """Keeps attention's results, and every second product's."""
    counts = {False: 0, True: 0}

    def keeps(context, op, *args, **kwargs):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.linear.default):
            counts[context.is_recompute] += 1
            return counts[context.is_recompute] % 2 == 1
        return "scaled_dot_product" in str(op)

    return create_selective_checkpoint_contexts(keeps)


def fsdp_by_tensor(model, shape):
    """For Loss(model). As in torchtitan, tp also cuts the sequence, and sums in bfloat16."""
    mesh = sf.DeviceMesh(torch.arange(shape[0] * shape[1]).view(shape), ["dp", "tp"])
    cuts, plan = sf.plans.tensor_parallel(model, vocabulary=True), {}
    for name, spec in cuts.items():
        first, *others = spec.entries if shape[1] > 1 else [None]
        plan[f"inner.{name}"] = P((first, "dp") if first else "dp", *others, stored="dp")
    sums = {"partial_dtype": torch.bfloat16} if shape[1] > 1 else {}
    return mesh, plan, {"in_specs": [P("dp", "tp")] * 2, **sums}


def estimated(name, card, shape, batch, recomputed, layers):
    model, cluster = llama(name, layers), replace(card, devices=shape[0] * shape[1])
    # Under autocast alone, the residual stream would stay in float32.
    model.model.embed_tokens.register_forward_hook(lambda _, given, made: made.bfloat16())
    more = {"context_fn": selective} if recomputed == "selective" else {}
    for layer in model.model.layers if recomputed else ():
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, **more)
    tokens = torch.zeros(shape[0] * batch[0], batch[1], dtype=torch.int64, device="meta")
    with dry_run(0, cluster.devices, print, cluster), torch.autocast("cpu", torch.bfloat16):
        mesh, plan, options = fsdp_by_tensor(model, shape)
        parallel = sf.parallelize(Loss(model), mesh, plan, **options)
        return parallel.explain(tokens, tokens.clone()).estimate(cluster, "adamw")


def compare_with_autoplan(layers):
    """A 70B Llama on 256 usual H100s, with 2 million tokens a step."""
    cluster, model = sf.Cluster.h100(256), llama("70B", layers)
    tokens = torch.zeros(256, 8192, dtype=torch.int64, device="meta")
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16):
        given = tokens, tokens.clone()
        chosen = sf.autoplan(Loss(model), given, cluster=cluster, optimizer="adamw")
        print(chosen, chosen.estimate, f"Planned in {time.perf_counter() - start:.0f} s", sep="\n")
        for more in ({"recompute": "inner.model.layers.*"}, {"microbatches": 8}):
            with dry_run(0, cluster.devices, print, cluster):
                mesh, plan, options = fsdp_by_tensor(model := llama("70B", layers), (32, 8))
                if "microbatches" in more:  # which pay best with the sequence whole
                    options["in_specs"] = P("dp")
                parallel = sf.parallelize(Loss(model), mesh, plan, **options, **more)
                own = parallel.explain(*given).estimate(cluster, "adamw")
            print(f"32 FSDP x 8 tensor, with {more}. {own.heading}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, help="fewer, to try the script")
    parser.add_argument("--details", action="store_true")
    parser.add_argument("--autoplan", action="store_true", help="plan 70B for 256 H100s instead")
    options = parser.parse_args()
    if options.autoplan:
        return compare_with_autoplan(options.layers)
    for name, card, shape, batch, recomputed, published in ROWS:
        if name not in options.only:
            continue
        own = estimated(name, card, shape, batch, recomputed, options.layers)
        rate = batch[0] * batch[1] / shape[1] / own.seconds
        against = ", ".join(f"{rate / n - 1:+.0%} on {n} {how}" for how, n in published.items())
        print(
            f"{name} on {own.cluster.devices} {'H100' if card is H100 else 'A100'}s: "
            f"{rate:.0f} tokens/s a GPU, {against}; {own.peak_bytes / 2**30:.1f} GiB"
        )
        if options.details:
            print(own)


if __name__ == "__main__":
    main()
