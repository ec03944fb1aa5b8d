"""The ways of running a workload that `peers.py` compares. Every rank makes the same calls."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves

import shardfuse as sf
from benchmarks import by_hand


class OnRanks:
    """`run` takes `inputs`, and `whole` makes one of its results a plain, whole tensor."""

    def __init__(self, run, inputs, whole):
        self._run, self._inputs, self._whole = run, inputs, whole

    def first(self, workload, wholes):
        """Checks the first call's results, and returns its seconds."""
        dist.barrier()
        started = time.perf_counter()
        results = tree_leaves(self._run(*self._inputs))
        seconds = time.perf_counter() - started
        workload.check(list(map(self._whole, results)), wholes)
        return seconds

    def seconds(self, calls):
        """For each call, on the slowest rank."""
        run, inputs = self._run, self._inputs
        dist.barrier()
        run(*inputs)  # the ranks leave a barrier at different times, and this together
        synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            run(*inputs)
        synchronize()
        return slowest((time.perf_counter() - started) / calls)


class Jax:
    """Rank 0 asks another process, while the others sleep."""

    def __init__(self, scale):
        script = Path(__file__).with_name("with_jax.py")
        command = [sys.executable, script, str(dist.get_world_size()), str(scale)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = None if dist.get_rank() else subprocess.Popen(command, **pipes)

    def running(self, name):
        self._name = name
        return self

    def first(self, workload, wholes):
        return self._ask(self._name)

    def seconds(self, calls):
        self._ask(1)
        return self._ask(calls)

    def close(self):
        if self._process is not None:
            self._process.communicate()

    def _ask(self, request):
        if self._process is None:
            return slowest(0.0)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return slowest(float(self._process.stdout.readline()))


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def slowest(seconds):
    times = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.item()


def placement(axis):
    return Replicate() if axis is None else Shard(axis)


def with_shardfuse(workload, wholes, torch_mesh):
    mesh = sf.DeviceMesh(range(torch_mesh.size()), ["tp"])
    inputs = workload.sharded(wholes, mesh)
    return OnRanks(sf.compile(workload.function), inputs, sf.ShardedTensor.full)


def shards(workload, wholes):
    rank, size = dist.get_rank(), dist.get_world_size()
    pairs = zip(wholes, workload.arguments, strict=True)
    return [x if a.axis is None else x.chunk(size, a.axis)[rank].contiguous() for x, a in pairs]


def with_dtensor(workload, wholes, torch_mesh, local):
    def run(*inputs):
        results = tree_leaves(workload.function(*inputs))
        # No sum is left pending, and no collective is still on its way.
        placed = (x.redistribute(placements=[placement(workload.result_axis)]) for x in results)
        return [x.to_local() for x in placed]

    pairs = zip(shards(workload, wholes), workload.arguments, strict=True)
    inputs = [DTensor.from_local(x, torch_mesh, [placement(a.axis)]) for x, a in pairs]
    return OnRanks(local(run), inputs, gatherer(workload, torch_mesh))


def with_collectives(workload, wholes, torch_mesh, local, team):
    run = getattr(by_hand, workload.function.__name__)(team, local)
    return OnRanks(run, shards(workload, wholes), gatherer(workload, torch_mesh))


def gatherer(workload, torch_mesh):
    how = [placement(workload.result_axis)]
    return lambda own: DTensor.from_local(own, torch_mesh, how).full_tensor()
