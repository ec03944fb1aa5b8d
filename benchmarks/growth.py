"""How each workload's time and peak memory grow at ten times the size, beside its work.

    python benchmarks/growth.py [--only tiny] [--scale 10]

Each measurement is a fresh job of 2 ranks, with one thread each. Memory is the rise of rank 0's
peak resident size over the calls, with the inputs' shards. Results are checked in float32, which
is all that fits.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch.utils._pytree import tree_leaves

import shardfuse as sf
from benchmarks.memory import peak_rise
from benchmarks.workloads import workloads


def measure(name, scale):
    job, peaks, times = sf.multidevice.Communicator.instance(), [], []
    torch.set_num_threads(1)
    mesh, workload = sf.DeviceMesh(range(job.size()), ["tp"]), workloads(scale)[name]
    wholes, compiled = workload.wholes(), sf.compile(workload.function)
    inputs = workload.sharded(wholes, mesh)
    compiled.explain(*inputs)  # imports and planning are not the call's memory
    with peak_rise(peaks):
        compiled(*inputs)
        for _ in range(9):
            job.barrier()
            compiled(*inputs)
            started = time.perf_counter()
            for _ in range(calls := 200 if wholes[0].numel() < 1e5 else 1):
                compiled(*inputs)
            times.append((time.perf_counter() - started) / calls)
    results = [result.full() for result in tree_leaves(compiled(*inputs))]
    if job.rank() == 0:
        workload.check(results, wholes, torch.float32)
        held = sum(x.local.nbytes for x in inputs) / 2**20
        work = workload.flops or sum(x.nbytes for x in wholes)
        print(json.dumps([work, statistics.median(times) * 1e3, held + peaks[0]]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=workloads(), default=list(workloads()))
    parser.add_argument("--scale", type=float, default=10)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return measure(options.only[0], options.scale)
    print(f"{'':18}{'work':>6}{'ms':>26}{'MiB':>26}")
    for name in options.only:
        command = [sys.executable, "-m", "shardfuse", "run", "-n", "2", __file__, "--as-rank"]
        small, large = (
            json.loads(subprocess.check_output([*command, "--only", name, "--scale", str(scale)]))
            for scale in (1, options.scale)
        )
        cells = (f"{a:.4g} to {b:.4g} ({b / a:.1f})" for a, b in zip(small, large, strict=True))
        print(f"{name:18}{large[0] / small[0]:6.1f}", *(f"{c:>25}" for c in list(cells)[1:]))


if __name__ == "__main__":
    main()
