"""The peak memory of training a Llama with FSDP, under shardfuse and under torch's FSDP2.

    python benchmarks/fsdp_memory.py [--checkpoint] [--bfloat16]

Each contender is a job of its own, and takes two AdamW steps on the same batches. Memory is the
rise of the peak resident size from before there are parameters, on the rank where that is highest.
The C library is told to give freed memory back at once, so that it does not count against torch.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from benchmarks.memory import highest, peak_rise

HEAD = 64


def with_shardfuse(model, job, options):
    mesh = sf.DeviceMesh(range(job.size()), ["dp"])
    return sf.parallelize(model, mesh, {"*": sf.P("dp", stored="dp")}, data_parallel="dp")


def with_fsdp2(model, job, options):
    job.process_group()
    mesh = init_device_mesh("cpu", (job.size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if options.bfloat16 else None, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


CONTENDERS = {"shardfuse": with_shardfuse, "FSDP2": with_fsdp2}


def train(job, options, width, tokens):
    """Returns the last loss."""
    config = LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=width // HEAD,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    if options.checkpoint:
        model.activation_checkpointing_enable()
    model = CONTENDERS[options.contender](model, job, options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    generator = torch.Generator().manual_seed(job.rank())
    for ids in torch.randint(config.vocab_size, (2, 1, tokens), generator=generator):
        with torch.autocast("cpu", torch.bfloat16, options.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def as_rank(options):
    """A narrow model goes first, so that what is imported and compiled is not counted."""
    job, peaks = sf.multidevice.Communicator.instance(), []
    for width, tokens in ((HEAD, 8), (options.width, options.tokens)):
        with peak_rise(peaks):
            loss = train(job, options, width, tokens)
    peak = highest(job, peaks[-1])
    if job.rank() == 0:
        print(f"{options.contender:10} {peak:6.0f} MiB, loss {loss:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"ranks": 2, "layers": 12, "width": 512, "tokens": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--checkpoint", action="store_true", help="checkpoint every layer")
    parser.add_argument("--bfloat16", action="store_true", help="gather and compute in bfloat16")
    parser.add_argument("--contender", choices=CONTENDERS, help="run as one rank of its job")
    options = parser.parse_args()
    if options.contender:
        return as_rank(options)
    environment, peaks, losses = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, [], []
    for name in CONTENDERS:
        command = ["mpirun", "-n", str(options.ranks), sys.executable, *sys.argv]
        report = subprocess.check_output(
            [*command, "--contender", name], env=environment, text=True
        )
        print(report, end="")
        peak, loss = re.search(r"(\d+) MiB, loss (\S+)", report).groups()
        peaks.append(int(peak))
        losses.append(float(loss))
    torch.testing.assert_close(*losses, rtol=0, atol=0.02 if options.bfloat16 else 1e-3)
    print(f"shardfuse needs {peaks[0] / max(peaks[1], 1):.2f} of FSDP2's memory")


if __name__ == "__main__":
    main()
