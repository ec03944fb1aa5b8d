"""How long a call takes, and what it runs."""

import statistics
import time
import traceback
from contextlib import contextmanager
from unittest import mock

import torch


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def milliseconds(function, device, calls=20):
    """The median over batches of calls, each queued without waiting. The first warms up."""
    calls, batches = (calls, 6) if device.type == "cuda" else (1, 2)
    times = []
    for _ in range(batches):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize(device)
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[1:])


def compile_backend(device):
    """Inductor would take most of a dry run's time."""
    return "inductor" if device.type == "cuda" else "eager"


def beside_torch_compile(line, measure, device):
    """Adds its time to a line. On a GPU, its failure is shown, and does not fail our check."""
    print(line, flush=True)  # in case it runs out of time
    try:
        return f"{line}, torch.compile {measure():.2f}"
    except Exception as error:
        if device.type == "cpu":
            raise
        traceback.print_exc()
        return f"{line}, torch.compile raised {type(error).__name__}"
    finally:
        torch.compiler.reset()


def ops_run_by(function):
    """The names of the ATen ops, those of a backward too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name.removeprefix("aten::") for event in profile.events()]


@contextmanager
def counting_replays():
    """Yields a list that gains an entry whenever a CUDA graph made meanwhile is replayed."""
    replays, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        replays.append(None)
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        yield replays


@contextmanager
def never_waiting(device):
    """Inside, torch raises where the host would wait for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")
