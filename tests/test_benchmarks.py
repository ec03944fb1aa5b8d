"""The benchmarks' logic, at small sizes on the CPU. No time is judged."""

import json
import re
import sys
import time

import pytest
import torch

from benchmarks import cpu_kernels, gpu_check, planning
from benchmarks.checks import attention
from benchmarks.device_checks import all_checks
from benchmarks.programs import PROGRAMS
from tests.launchers import ROOT, launch, succeeded

TINY_LLAMA = "--layers 1 --width 128 --vocabulary 64 --tokens 8"


def dry_run(*patterns, **environment):
    """Returns the exit code, and each check's status."""
    arguments = ("benchmarks/gpu_check.py", "--dry-run", "--only", *patterns)
    job = launch("python", 1, *arguments, timeout=1500, **environment)
    return job.returncode, dict(re.findall(r"^(\S+:\S+) +(\w+)", job.stdout, re.M))


def test_a_dry_run_of_a_few_checks():
    names = ["values:transpose", "one:collectives", "two:collectives", "speed:softmax:float32"]
    assert dry_run(*names) == (0, dict.fromkeys(names, "ok"))


@pytest.mark.exhaustive
@pytest.mark.timeout(1600)
def test_the_whole_dry_run():
    assert dry_run("*") == (0, dict.fromkeys(all_checks(), "ok"))


WRONG_KERNELS = """
from shardfuse.codegen.printing.spelling import SPELLINGS
(rsqrt,) = (op for op in SPELLINGS if op.name == "rsqrt")
SPELLINGS[rsqrt] = "sf::rsqrt({all} * 1.25f)"
"""


@pytest.fixture
def wrong_kernels(tmp_path):
    """The environment of processes that generate them."""
    (tmp_path / "sitecustomize.py").write_text(WRONG_KERNELS)
    return {"PYTHONPATH": f"{tmp_path}:{ROOT}"}


def test_a_wrong_kernel_fails_its_check(wrong_kernels):
    assert dry_run("values:rms_norm", **wrong_kernels) == (1, {"values:rms_norm": "FAILED"})


@pytest.mark.exhaustive
@pytest.mark.timeout(1600)
def test_a_wrong_kernel_fails_the_whole_dry_run(wrong_kernels):
    code, statuses = dry_run("*", **wrong_kernels)
    assert code == 1 and statuses.keys() == all_checks().keys()
    failed = {name for name, status in statuses.items() if status == "FAILED"}
    assert {"values:rms_norm", "llama:decode", "llama:train", "two:decode", "two:train"} <= failed
    assert not failed & {"values:transpose", "two:collectives", "speed:adamw:float32"}


WORKER = """
import os, sys, time
from benchmarks.checks import TooSlow
from benchmarks.gpu_check import work
def slow(device):
    raise TooSlow("2 ms")
checks = {"good": str, "slow": slow, "wrong": lambda _: 1 / 0, "crash": lambda _: os.abort()}
checks["hang"] = lambda _: time.sleep(1000)
work(checks, "fine", open(int(sys.argv[2]), "w"))
"""


def test_gpu_check_goes_on_past_failures():
    command, names = [sys.executable, "-c", WORKER], ["wrong", "slow", "good", "crash", "good"]
    rows = gpu_check.supervise(command, names, time.monotonic() + 400)
    assert [row[:3] for row in rows] == [
        ("wrong", "FAILED", "ZeroDivisionError: division by zero"),
        ("slow", "SLOW", "2 ms"),
        ("good", "ok", "fine"),
        ("crash", "FAILED", "it crashed"),
        ("good", "ok", "fine"),
    ]
    late = gpu_check.supervise(command, ["hang", "good"], time.monotonic() + 1)
    assert [row[2] for row in late] == ["it ran out of time", "no time was left for it"]


def test_gpu_check_goes_on_past_a_hang():
    """These workers start at once, as they import nothing."""
    report = """echo '["ok", ""]' > /dev/fd/$2"""
    worker = f"while read name; do [ $name = good ] || sleep 1000; {report}; done"
    command, names = ["bash", "-c", worker, "worker"], ["hang", "good", "hang", "good"]
    rows = gpu_check.supervise(command, names, time.monotonic() + 400, limit=2, at_once=2)
    hung, good = ("hang", "FAILED", "it ran out of time"), ("good", "ok", "")
    assert sorted(row[:3] for row in rows) == [good, good, hung, hung]


@pytest.mark.parametrize(
    ("wrong_from", "failure"),
    [("backward", "gradient is off by"), ("forward", "of weights are dropped")],
)
def test_the_check_of_dropout_can_fail(monkeypatch, wrong_from, failure):
    """With a backward that draws another mask, and with the wrong share."""

    def attend(case, query, key, value, mask, dropout):
        dropout *= 1.2 if wrong_from == "forward" else 1
        draws = torch.rand(2, *query.shape[:-1], key.shape[-2])
        first, second = (
            case.formula(query, key, value, mask, x / (1 - dropout)) for x in draws > dropout
        )
        return first.detach() + (second - second.detach())

    monkeypatch.setattr(attention.Case, "attend", attend)
    monkeypatch.setattr(attention.sf, "compile", lambda function: function)
    monkeypatch.setattr(attention, "_sharded", dict)
    with pytest.raises(AssertionError, match=failure):
        attention.dropout(torch.device("cpu"))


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


@pytest.mark.exhaustive
def test_a_checkout_against_itself():
    sizes = ("--width", 16, "--layers", 1, "--rounds", 2)
    job = launch("python", 1, "benchmarks/against.py", ROOT, *sizes, timeout=300)
    assert re.findall(r"^(\w+) +\d", job.stdout, re.M) == ["tiny", "token", "step"], job.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "command", "report"),
    [
        (2, "memory.py dp", "MiB of parameters"),
        (1, "fsdp_memory.py --layers 1 --width 64 --tokens 8 --checkpoint", "of FSDP2's memory"),
        (1, f"training.py {TINY_LLAMA} --rounds 1 --only DDP FSDP floor", "fastest peer's speed"),
        (1, "decoding.py --model distilbert/distilgpt2 --tokens 2 --rounds 1", "times its speed"),
        (2, "optimizer.py --tensors 3 --rounds 1", "times"),
        (2, "overlap.py --rows 64 --width 16 --share 8 --rounds 1", "overlap=ring"),
        (2, "endurance.py --calls 50 --shapes 5", "open files"),
        (2, "models.py first --model distilbert/distilgpt2", "to the first result"),
        (2, "models.py load --model distilbert/distilgpt2", "logits within"),
        (1, "growth.py --only tiny --scale 2", "tiny"),
        (1, "schedules.py", "the busiest rank"),
        (1, "estimates.py --only mlp --scale 0.1 --rounds 1", "memory: median error"),
        (1, "published.py --only 8B --layers 1", "tokens/s a GPU"),
        (1, "published.py --autoplan --layers 2", "32 FSDP x 8 tensor"),
    ],
)
def test_a_benchmark_runs(ranks, command, report):
    job = launch("mpirun" if ranks > 1 else "python", ranks, *f"benchmarks/{command}".split())
    assert report in succeeded(job)


@pytest.mark.exhaustive
def test_the_benchmark_of_peers(tmp_path):
    options = ["--only", "tiny", "--rounds", 2, "--no-chart", "--out", tmp_path]
    job = launch("mpirun", 2, "benchmarks/peers.py", *options, "--peers", "by hand", "DTensor")
    assert "geometric mean" in succeeded(job)
    (tiny,) = json.loads((tmp_path / "peers.json").read_text())["workloads"].values()
    assert [x["median_ms"] > 0 for x in tiny["contenders"].values()] == [True] * 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["first_step", "microbatches", "ring"])
def test_the_benchmark_of_loops(case):
    launcher, ranks = ("mpirun", 2) if case == "first_step" else ("python", 1)
    printed = succeeded(launch(launcher, ranks, "benchmarks/loops.py", case, "4"))
    assert len(list(map(float, printed.split()))) == ranks


@pytest.mark.exhaustive
def test_a_pipeline_of_large_layers_sends_one_tensor_each_way():
    script = ["benchmarks/explain/llama_405b.py", "--layers", "14", "--stages", "4"]
    printed = succeeded(launch("python", 1, "-m", "shardfuse", "explain", "-n", "64", *script))
    assert "32 steps of t1" in printed and printed.count("send_recv") == 2
