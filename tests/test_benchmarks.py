"""The benchmarks' logic, at small sizes on the CPU. No time is judged."""

import sys
import time

import pytest
import torch

from benchmarks import cpu_kernels, gpu_check, planning
from benchmarks.programs import PROGRAMS
from tests.launchers import launch, succeeded


@pytest.mark.parametrize(
    ("patterns", "count"),
    [
        (["values:t*", "side*", "cuda_graph", "coll*", "demo:2_ranks", "speed:softmax:*"], 8),
        pytest.param(["*"], 47, marks=pytest.mark.exhaustive),
    ],
)
def test_gpu_check(patterns, count):
    arguments = ("benchmarks/gpu_check.py", "--device", "cpu", "--small", "--only", *patterns)
    output = succeeded(launch("python", 1, *arguments))
    assert output.count(" ok ") == count and f"{count} checks, 0 failed" in output


WORKER = """
import os, sys, time
from benchmarks.gpu_check import work
checks = {"good": lambda: "fine", "wrong": lambda: 1 / 0, "crash": os.abort}
checks["hang"] = lambda: time.sleep(1000)
work(checks, sys.argv[4:], open(int(sys.argv[2]), "w"))
"""


def test_gpu_check_goes_on_past_failures():
    command = [sys.executable, "-c", WORKER]
    rows = gpu_check.supervise(command, ["wrong", "good", "crash", "good"], time.monotonic() + 200)
    assert list(rows) == [
        ("wrong", "FAILED", "ZeroDivisionError: division by zero"),
        ("good", "ok", "fine"),
        ("crash", "FAILED", "it crashed"),
        ("good", "ok", "fine"),
    ]
    late = gpu_check.supervise(command, ["hang", "good"], time.monotonic() + 1)
    assert [detail for _, _, detail in late] == ["it ran out of time", "no time was left for it"]


def test_the_kernel_benchmark_times_its_contenders():
    assert all(ms > 0 for ms in cpu_kernels.compare(PROGRAMS["softmax"], (4, 8), repeats=2))


def test_the_check_of_results_can_fail():
    program = PROGRAMS["softmax"]
    inputs = program.inputs(4, 8, torch.float32, "cpu")
    with pytest.raises(AssertionError):
        program.check([inputs[0].softmax(-1) * 1.00001], inputs)


def test_identical_layers_share_their_kernels():
    few, many = (planning.planned(planning.mlp_layer, ops)[2] for ops in (100, 400))
    assert len(many.kernels) > 3 * len(few.kernels)
    assert {k.cpu_source for k in many.kernels} == {k.cpu_source for k in few.kernels}
