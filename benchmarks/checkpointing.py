"""What activation checkpointing saves and costs in a training step of an unmodified Llama.

    python benchmarks/checkpointing.py [--layers 12 --width 512 --tokens 2048 --rounds 5]

Sizes are in MiB, and leave out the parameters and their gradients. `held` is what the forward saves
for the backward, and `live` is the most that the step's tensors take at once. `resident` is the
rise of the peak resident size. That includes the freed blocks that the memory pools keep, so each
contender has a process of its own. They take turns to be timed.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from benchmarks.memory import peak_rise

CONTENDERS = ("no checkpointing", "gradient_checkpointing_enable", "recompute=")
HEAD_SIZE = 64


@cache
def model_of(contender, layers, width, vocabulary):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=max(width // HEAD_SIZE, 1),
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if contender == "gradient_checkpointing_enable":
        model.gradient_checkpointing_enable()
    recompute = "model.layers.*" if contender == "recompute=" else ()
    return sf.parallelize(model, sf.DeviceMesh([0]), {}, recompute=recompute, fullgraph=True)


def batch_of(tokens, vocabulary):
    ids = torch.randint(vocabulary, (1, tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def step(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()


def storages(values):
    """Their bytes, by address."""
    found = (x.untyped_storage() for x in values if type(x) is torch.Tensor)
    return {storage.data_ptr(): storage.nbytes() for storage in found}


def held_and_live(model, batch):
    """In mebibytes. What is live is counted after each line of the running host programs."""
    saved, moments = {}, []

    def noted(tensor):
        saved.update(storages([tensor]))
        return tensor

    def trace(frame, event, argument):
        if frame.f_code.co_filename != "<shardfuse host program>":
            return None
        moments.append(saved | storages(frame.f_locals.values()))
        return trace

    sys.settrace(trace)
    with torch.autograd.graph.saved_tensors_hooks(noted, lambda x: x):
        step(model, batch)
    sys.settrace(None)
    state = storages(x.local for weight in model.parameters() for x in (weight, weight.grad))
    sizes = [sum(size for _, size in x.items() - state.items()) for x in (saved, *moments)]
    return sizes[0] / 2**20, max(sizes) / 2**20


def measured(contender, sizes, tokens):
    """The three sizes, the backward's library calls, and the gradients' norm."""
    model, batch, peaks = model_of(contender, *sizes), batch_of(tokens, sizes[-1]), []
    step(model, batch_of(8, sizes[-1]))  # it compiles, and makes the gradients
    with peak_rise(peaks):
        step(model, batch)
    held, live = held_and_live(model, batch)
    norm = torch.nn.utils.get_total_norm([weight.grad.local for weight in model.parameters()])
    return held, live, *peaks, len(model.explain(**batch).backward.library_calls), float(norm)


def seconds(contender, sizes, tokens):
    model, batch = model_of(contender, *sizes), batch_of(tokens, sizes[-1])
    started = time.perf_counter()
    step(model, batch)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"layers": 12, "width": 512, "vocabulary": 4096, "tokens": 2048, "rounds": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    sizes = options.layers, options.width, options.vocabulary
    with contextlib.ExitStack() as stack:
        workers = {x: stack.enter_context(ProcessPoolExecutor(1, context)) for x in CONTENDERS}

        def each(task):
            return [workers[x].submit(task, x, sizes, options.tokens).result() for x in CONTENDERS]

        held, live, resident, calls, norms = zip(*each(measured), strict=True)
        rounds = [each(seconds) for _ in range(options.rounds)]
    torch.testing.assert_close(norms, norms[:1] * len(norms), rtol=1e-4, atol=0)
    columns = {"held": held, "live": live, "resident": resident, "backward calls": calls}
    if rounds:
        columns["step, ms"] = [1e3 * statistics.median(x) for x in zip(*rounds, strict=True)]
    print(" " * 30 + "".join(f"{title:>16}" for title in columns))
    for n, contender in enumerate(CONTENDERS):
        cells = (f"{x[n]:.0f} ({x[n] / (x[0] or 1):.2f}x)" for x in columns.values())
        print(f"{contender:30}" + "".join(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    main()
