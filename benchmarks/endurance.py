"""Memory, threads and open files over a long run. It exits 1 if they grow after warm-up.

shardfuse run -n 2 benchmarks/endurance.py
"""

import argparse
import ctypes
import gc
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import torch

import shardfuse as sf

ALLOWED_MIB = 2.0


def define(mesh: sf.DeviceMesh) -> sf.FusionDefinition:
    """Two library calls, a kernel and an all-reduce."""
    with sf.FusionDefinition() as fd:
        x, up, down = (
            fd.define_tensor(s) for s in ([-1, 8], [8 * mesh.size, 8], [8, 8 * mesh.size])
        )
        fd.add_output(fd.ops.linear(fd.ops.silu(fd.ops.linear(x, up)), down))
        for weight, axis in ((up, 0), (down, 1)):
            weight.set_device_mesh(mesh)
            weight.outer_split(axis, mesh.size).axis(axis).parallelize(sf.ParallelType.mesh_x)
    return fd


def resources() -> tuple[float, int, int]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that glibc keeps comes and goes by megabytes
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return pages * os.sysconf("SC_PAGESIZE") / 2**20, threads, files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--shapes", type=int, default=1000)
    given = parser.parse_args()
    job = sf.multidevice.Communicator.instance()
    fd = define(sf.DeviceMesh(range(job.size())))
    weight, tokens = (
        torch.ones(rows, 8, device=job.device()) for rows in (8, 3 * given.shapes + 2)
    )

    def run(lengths: Iterable[int]) -> None:
        for length in lengths:
            fd.execute([tokens[:length], weight, weight])

    # The first shapes fill the cache of bound sizes and settle the heap. No shape comes twice.
    lengths = range(2, 3 * given.shapes + 2)
    phases = {
        "calls": ([4] * (given.calls // 5), [4] * given.calls),
        "shapes": ([*lengths[::3], *lengths[1::3]], lengths[2::3]),
    }
    has_grown = False
    for name, (warm_up, measured) in phases.items():
        run(warm_up)
        before, start = resources(), time.perf_counter()
        run(measured)
        each, after = (time.perf_counter() - start) / len(measured), resources()
        has_grown |= (
            after[0] - before[0] > ALLOWED_MIB or after[1] > before[1] or after[2] > before[2]
        )
        sys.stdout.write(
            f"rank {job.rank()}: {len(measured):,} {name} at {each * 1e6:.0f} us each: "
            f"{before[0]:.1f} -> {after[0]:.1f} MiB, {before[1]} -> {after[1]} threads, "
            f"{before[2]} -> {after[2]} open files\n"
        )
    return int(has_grown)


if __name__ == "__main__":
    sys.exit(main())
