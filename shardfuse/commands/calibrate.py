"""`shardfuse calibrate`: times a few small programs on this job's ranks, and writes a Cluster."""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from shardfuse.commands import run
from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.api.compiled import compile
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.tensor.sharded_tensor import shard
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice import DeviceMesh
from shardfuse.multidevice.cluster import Cluster, nominal_cluster
from shardfuse.progress import progress

_SECONDS_EACH, _FEWEST_CALLS, _MOST_CALLS = 0.7, 3, 200
_CHAIN = 32  # small steps in one call, so that the call itself hardly counts


def main(given: argparse.Namespace, arguments: Sequence[str]) -> int:
    """It starts `-n` ranks, which run the same command. Under a launcher, it is one of them."""
    job = Communicator.instance()
    if job.size() == 1 and given.n > 1:
        return run.main(given.n, ["-m", "shardfuse", *arguments], given.launcher)
    with progress("calibrating"):
        cluster = _Bench(job).cluster()
    if job.rank() == 0:
        cluster.save(given.output)
        print(f"{given.output} has the rates of {cluster.devices} device(s):")
        print(given.output.read_text() if given.output.is_file() else "", end="")
    return 0


class _Bench:
    """All ranks work at once, as they do in a job, and the slowest counts."""

    def __init__(self, job: Communicator) -> None:
        self._job, self._device = job, job.device()
        self._is_gpu = self._device.type == "cuda"
        self._scale = 8 if self._is_gpu else 1  # of a matrix's sides

    def cluster(self) -> Cluster:
        job, each = self._job, self._job.local_size()
        if len(set(self._from_all(each))) > 1:
            raise OptionError("the hosts have different numbers of ranks; start as many on each")
        memory_rate, launch_seconds = self._memory_rate(), self._launch_seconds()
        half = torch.bfloat16
        cluster = replace(
            nominal_cluster(self._is_gpu, job.size()),
            devices_per_host=each,
            memory_bytes=int(min(self._from_all(self._memory_bytes()))),
            flops=self._product_flops(torch.float32, memory_rate),
            half_flops=self._product_flops(half, memory_rate),
            attention_flops=self._attention_flops(torch.float32),
            half_attention_flops=self._attention_flops(half),
            memory_rate=memory_rate,
            launch_seconds=launch_seconds,
        )
        mesh = DeviceMesh(torch.arange(job.size()).view(-1, each), ["host", "device"])
        if each > 1:
            latency, gathering, summing = self._link(mesh, "device")
            cluster = replace(cluster, host_latency=latency, host_bandwidth=gathering)
            cluster = replace(cluster, host_all_reduce_bandwidth=summing)
        if each < job.size():
            latency, gathering, summing = self._link(mesh, "host")
            bandwidth = (gathering + summing) / 2
            cluster = replace(cluster, network_latency=latency, network_bandwidth=bandwidth)
        return cluster

    def _memory_bytes(self) -> int:
        if self._is_gpu:
            return int(torch.cuda.get_device_properties(self._device).total_memory)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // self._job.local_size()

    def _memory_rate(self) -> float:
        a, b = (self._ones(2048 * self._scale, 2048 * self._scale) for _ in range(2))
        return 3 * a.nbytes / self._seconds(compile(lambda a, b: F.silu(a) * b), a, b)

    def _launch_seconds(self) -> float:
        def chain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            for _ in range(_CHAIN):
                x = F.linear(x, weight).tanh()
            return x

        return self._seconds(compile(chain), self._ones(16, 16), self._ones(16, 16)) / _CHAIN / 2

    def _product_flops(self, dtype: torch.dtype, memory_rate: float) -> float:
        """Of a layer's three products: its forward, and its two gradients."""
        rows, depth, width = (side * self._scale for side in (768, 768, 2048))
        shapes = (rows, depth), (width, depth), (rows, width)
        given = [self._ones(*shape, dtype=dtype) for shape in shapes]
        layer = compile(lambda x, weight, dy: (F.linear(x, weight), dy @ weight, dy.T @ x))
        seconds, moving = (
            self._seconds(layer, *given),
            3 * sum(x.nbytes for x in given) / memory_rate,
        )
        return 6 * rows * depth * width / max(seconds - moving, seconds / 2)

    def _attention_flops(self, dtype: torch.dtype) -> float:
        heads, length, depth = 8 * self._scale, 512 * self._scale, 64 * (1 + self._is_gpu)
        given = [
            self._ones(1, heads, length, depth, dtype=dtype).requires_grad_() for _ in range(3)
        ]
        attend = compile(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True))

        def both_passes() -> None:
            torch.autograd.grad(output := attend(*given), given, output)

        return 3.5 * 2 * heads * length**2 * depth / self._seconds(both_passes)

    def _link(self, mesh: DeviceMesh, axis: str) -> tuple[float, float, float]:
        """Its latency, and its bandwidths for an all-gather and for an all-reduce."""

        def chain(x: torch.Tensor) -> torch.Tensor:
            total = x.sum(0)
            for _ in range(_CHAIN - 1):
                total = (x * total.tanh()).sum(0)
            return total

        team, count = mesh.axis_size(axis), (1 << 20) * self._scale**2
        small = shard(self._ones(team, 64), mesh, P(axis))
        latency = self._seconds(compile(chain), small) / _CHAIN
        large = shard(self._ones(team, count // team), mesh, P(axis))
        gathering = self._seconds(compile(lambda x: x, out_specs=P(), overlap=False), large)
        terms = shard(self._ones(1, 1).expand(team, count), mesh, P(axis))
        summing = self._seconds(compile(lambda x: x.sum(0), overlap=False), terms)
        moved = 4 * count * (1 - 1 / team)
        rates = (moved / max(x - latency, x / 2) for x in (gathering, summing / 2))
        return latency / math.ceil(math.log2(team)), next(rates), next(rates)

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self._device)

    def _seconds(self, function: Callable[..., Any], *given: torch.Tensor) -> float:
        def once() -> float:
            start = time.perf_counter()
            function(*given)
            if self._is_gpu:
                torch.cuda.synchronize()
            return time.perf_counter() - start

        once()
        count = round(_SECONDS_EACH / max(self._from_all(once())))
        times = [once() for _ in range(min(max(count, _FEWEST_CALLS), _MOST_CALLS))]
        return max(self._from_all(statistics.median(times)))

    def _from_all(self, number: float) -> list[float]:
        return list(map(float, self._job.control.exchange(str(number), "calibrating")))
