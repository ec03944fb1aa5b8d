"""Warm calls of this checkout beside those of another, on 2 ranks.

    git worktree add ../before <commit>
    python benchmarks/against.py ../before [--width 256] [--layers 30] [--rounds 40]

Both jobs stay up and take turns, so that they meet the same noise. It times a decoded token and a
training step of a tensor-parallel Llama, and the `tiny` workload.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import turns  # not from `benchmarks`, which a rank would look for in the other checkout

CALLS_A_TURN = {"tiny": 3000, "token": 8, "step": 1}
RANKS = 2


def calls(width, layers):
    """For each workload, what prepares a turn and returns its call."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import shardfuse as sf

    torch.manual_seed(0)
    mesh = sf.DeviceMesh(range(RANKS), ["tp"])
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, vocab_size=1024, num_attention_heads=8, num_key_value_heads=4)
    model = sf.parallelize(LlamaForCausalLM(config), mesh, sf.plans.llama(config))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(1024, (2, 64))
    tiny = sf.compile(lambda a, b: (a + b).sum())
    a, b = (sf.shard(torch.randn(64, 64), mesh, sf.P("tp")) for _ in range(2))

    def step():
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()

    @torch.no_grad()
    def after_a_prompt():
        cache = model(tokens[:1, :8]).past_key_values
        return torch.no_grad()(lambda: model(tokens[:1, :1], past_key_values=cache))

    return {"tiny": lambda: lambda: tiny(a, b), "token": after_a_prompt, "step": lambda: step}


def serve(options):
    from mpi4py import MPI

    world, workloads = MPI.COMM_WORLD, calls(options.width, options.layers)

    def seconds(name):
        call = workloads[name]()
        world.Barrier()
        started = time.perf_counter()
        for _ in range(CALLS_A_TURN[name]):
            call()
        return (time.perf_counter() - started) / CALLS_A_TURN[name]

    turns.serve(options.pipes, world.rank, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--only", nargs="+", choices=CALLS_A_TURN, default=list(CALLS_A_TURN))
    parser.add_argument("--pipes", type=Path, help=argparse.SUPPRESS)
    if (options := parser.parse_args()).pipes:
        return serve(options)
    with ExitStack() as stack:
        checkouts = (x.resolve() for x in (options.other, Path(__file__).parents[1]))
        jobs = [turns.start(stack, RANKS, [], PYTHONPATH=str(x)) for x in checkouts]
        print(f"{'':8}{'other, us':>12}{'this, us':>12}   median ratio, and its quartiles")
        for name in options.only:
            pairs = [[turn(name) for turn in jobs] for _ in range(options.rounds + 3)][3:]
            other, this = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
            low, middle, high = statistics.quantiles(ours / theirs for theirs, ours in pairs)
            print(
                f"{name:8}{other:12.1f}{this:12.1f}   {middle:.3f} ({low:.3f} to {high:.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
