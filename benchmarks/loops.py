"""How the wait for a first step grows with layers, microbatches and a ring's ranks.

    python benchmarks/loops.py

Each figure is from a new process, after its imports. The first step of a small Llama is run tensor
parallel on 2 ranks, with a warm kernel cache. The others are plans for one rank, as `explain` makes
them, forward and backward. Exits non-zero if a ratio is over its target.
"""

import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from shardfuse.multidevice.execution.dry_run import dry_run

ROUNDS = 3


def llama(layers):
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, **heads, num_hidden_layers=layers, use_cache=False)
    )


def first_step(layers):
    model, mesh = llama(layers), sf.DeviceMesh([0, 1], ["tp"])
    model = sf.parallelize(model, mesh, sf.plans.tensor_parallel(model))
    tokens, start = torch.randint(512, (2, 32)), time.perf_counter()
    model(input_ids=tokens, labels=tokens).loss.backward()
    return time.perf_counter() - start


def planning(model, tokens):
    start = time.perf_counter()
    plan = model.explain(input_ids=tokens, labels=tokens)
    str(plan), str(plan.backward)
    return time.perf_counter() - start


def microbatches(count):
    """Four stages, of two layers each."""
    with dry_run(1, 4, print):
        stages = [sf.DeviceMesh([rank]) for rank in range(4)]
        plan = {f"model.layers.{n}.*": (sf.P(), stages[n // 2]) for n in range(8)}
        plan |= {"model.embed_tokens.*": (sf.P(), stages[0])}
        plan |= {name: (sf.P(), stages[-1]) for name in ("model.norm.*", "lm_head.*")}
        model = sf.parallelize(llama(8), sf.DeviceMesh(range(4)), plan, microbatches=count)
        return planning(model, torch.zeros(128, 32, dtype=torch.int64))


def ring(ranks):
    """Four layers, with the sequence sharded."""
    with dry_run(1, ranks, print):
        mesh = sf.DeviceMesh(range(ranks), ["cp"])
        model = sf.parallelize(llama(4), mesh, {}, in_specs=sf.P(None, "cp"))
        return planning(model, torch.zeros(2, 4096, dtype=torch.int64))


# Each with its two sizes, and the most that the larger may take, as a multiple of the smaller.
CASES = {first_step: (4, 40, 2.5), microbatches: (4, 64, 1.5), ring: (4, 64, 2.0)}


def measured(case, size):
    launcher = ["mpirun", "-n", "2"] * (case is first_step)
    command = [*launcher, sys.executable, __file__, case.__name__, str(size)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600)
    return max(map(float, printed.stdout.split()))


def main():
    measured(first_step, 4)  # fills the kernel cache
    is_missed = False
    for case, (small, large, target) in CASES.items():
        rounds = [(measured(case, small), measured(case, large)) for _ in range(ROUNDS)]
        short, long = (sorted(times)[ROUNDS // 2] for times in zip(*rounds, strict=True))
        print(
            f"{case.__name__:13}{small:3}: {short:5.1f} s {large:4}: {long:5.1f} s   "
            f"ratio {long / short:.2f}, target {target}"
        )
        is_missed |= long / short > target
    return int(is_missed)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(main())
    print(f"{next(case for case in CASES if case.__name__ == sys.argv[1])(int(sys.argv[2]))} ")
