"""The list of gpu_check.py's checks, in the order that they run."""

import re
from functools import partial

import torch

from benchmarks.checks import attention, collectives, kernels, llama, training
from benchmarks.checks.ranks import run_on_ranks, succeed_on_ranks
from benchmarks.programs import PROGRAMS
from benchmarks.schedulers import SCHEDULER_PROGRAMS

PARALLELISMS = ("overlap", "fsdp", "pipeline", "context_parallel", "expert_parallel")
RESULT = "rank 0's result: "

# What each rank of a job runs.
RANK_PROGRAMS = {
    "collectives": collectives.each_kind,
    "graphs_at_exit": collectives.graphs_at_exit,
    "decode": llama.decode,
    "decode_graphed": partial(llama.decode, is_graphed=True),
    "train": llama.train,
    "ring": attention.ring,
    "ring_dropout": attention.dropout,
    "no_wait": attention.without_waiting,
    "experts": training.experts,
    "adamw": training.adamw,
    "stick": collectives.stick,
}


def all_checks():
    checks = {f"values:{name}": partial(kernels.values, name) for name in SCHEDULER_PROGRAMS}
    checks |= {f"attention:{name}": partial(attention.kernel, name) for name in attention.KERNELS}
    checks |= {
        "attention:dropout": attention.dropout,
        "one:side_stream": kernels.side_stream,
        "one:cuda_graph": kernels.cuda_graph,
        "one:demo": partial(demo, 1),
    }
    checks |= {f"one:{x}": RANK_PROGRAMS[x] for x in ("no_wait", "collectives", "experts", "adamw")}
    checks |= {f"llama:{x}": RANK_PROGRAMS[x] for x in ("decode", "decode_graphed", "train")}
    checks["llama:train_graphed"] = partial(llama.train, is_graphed=True)
    checks |= {f"two:{x}": partial(on_two_ranks, x) for x in RANK_PROGRAMS if x != "stick"}
    checks |= {
        "two:demo": partial(demo, 2),
        "two:demo_graphed": partial(demo, 2, NVFUSER_ENABLE="cuda_graph"),
        "two:watchdog": watchdog,
    }
    checks |= {f"example:{name}": partial(example, name) for name in PARALLELISMS}
    for dtype in (torch.bfloat16, torch.float32):
        for name in PROGRAMS:
            label = f"speed:{name}:{str(dtype).removeprefix('torch.')}"
            checks[label] = partial(kernels.speed, name, dtype)
    return checks


def _as_rank(name):
    return "benchmarks/gpu_check.py", "--as-rank", name


def on_two_ranks(name, device):
    return re.search(f"{RESULT}(.*)", succeed_on_ranks(2, device, *_as_rank(name)))[1]


def watchdog(device):
    """On the CPU it is rank 1's host that sticks, so rank 0 waits to compare the call."""
    on_gpu, on_cpu = (
        (20, "its GPU is waiting in all_reduce"),
        (8, "waiting in a call of the fusion"),
    )
    timeout, report = on_gpu if device.type == "cuda" else on_cpu
    codes, output = run_on_ranks(2, device, *_as_rank("stick"), SHARDFUSE_TIMEOUT=str(timeout))
    assert codes == [1, 1], f"the ranks ended with {codes}"
    assert report in output, f"the report does not say so: {output[-300:]}"
    return "a collective that sticks ends the job, and is named"


def demo(ranks, device, **environment):
    output = succeed_on_ranks(ranks, device, "-m", "shardfuse", "demo", **environment)
    return "; ".join(line for line in output.splitlines() if line.startswith(("Largest", "Time")))


def example(name, device):
    succeed_on_ranks(2, device, f"examples/{name}.py")
    return "2 ranks match one device"
