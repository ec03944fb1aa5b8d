"""One rank goes wrong. The job must end by itself, soon, non-zero, and say who did what."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.launchers import LAUNCHERS, finish, start, succeeded

SCRIPT = Path(__file__).with_name("faulty_job.py")
TIMEOUT = 4
# Only a stall should need the timeout. The other faults must be found without it.
TIMED = ("stalls", "rank 0 freezes", "absent", "compiles")
TIMED += ("gpu sticks", "gpu sticks at exit", "gpu lags")


def line_of(comment):
    lines = SCRIPT.read_text().splitlines()
    return f"faulty_job.py:{next(n for n, line in enumerate(lines, 1) if comment in line)}"


WAITS = rf"rank 0[^\n]*waiting in a call of[^\n]*\n +called from \S*{line_of('of the wait')}"
THREE = r"rank 0 is in a call[^\n]*float32 of global shape \[\d, 3\]"
GPU_WAITS = r"waited 4 s on its GPU.*rank 0[^\n]*its GPU is waiting in all_reduce"
REPORTS = {
    "raises": [r"rank 1 failed:\nTraceback.*faulty_job.py.*ValueError: planted"],
    "raises at once": ["ValueError: planted", "rank 1 failed|rank +: 1"],
    "exits": ["held up by rank 1:.*rank 1 is at the end of its program", WAITS],
    "exits with 3": ["rank 1 is at the end of its program", WAITS],
    "killed": [r"[sS]ignal 9\b"],
    "stalls": ["held up by rank 1:", rf"rank 1: [^\n]*\n[^\n]*{line_of('of the stall')}", WAITS],
    "dtype": [r"rank 1 failed:.*defined as DataType.Float, but got torch.int32"],
    "shape": [THREE, r"rank 1 is in a call[^\n]*float32 of global shape \[\d, 4\]"],
    "other plan": ["on rank 0 it runs neg.*on rank 1 it runs abs", THREE, "rank 1 is in a call"],
    "other sizes": [THREE, r"rank 1 is in a call[^\n]*global shape \[\d, 5000\]"],
    "rank 0 freezes": ["rank 0, which holds the job's store|held up by rank 0:"],
    "gpu sticks": [GPU_WAITS, line_of("of the synchronization")],
    "gpu sticks at exit": [GPU_WAITS],
    "absent": [r"rank 0 waited 4 s for (rank 1 to join|the others to start MPI)|rank 1 with PID"],
}
# Of each kind, the launcher that does least about it.
QUICK = {
    "raises": "mpirun",
    "exits": "mpirun",
    "killed": "torchrun",
    "stalls": "torchrun",
    "dtype": "mpirun",
    "shape": "mpirun",
    "other plan": "mpirun",
    "other sizes": "torchrun",
    "interrupted": "mpirun",
    "gpu sticks": "mpirun",
}


def cases(*faults):
    return pytest.mark.parametrize(
        ("launcher", "fault"),
        [
            pytest.param(
                launcher, fault, marks=[pytest.mark.exhaustive] * (QUICK.get(fault) != launcher)
            )
            for fault in faults
            for launcher in LAUNCHERS
        ],
    )


def run_job(launcher, fault, folder):
    compiler = folder / "slow-compiler"
    compiler.write_text(f'#!/bin/sh\nsleep {TIMEOUT}\nexec g++ "$@"\n')
    compiler.chmod(0o700)
    timeout = TIMEOUT if fault in TIMED else 1000
    process = start(launcher, 2, SCRIPT, fault, folder, SHARDFUSE_TIMEOUT=timeout)
    if fault == "interrupted":
        while process.poll() is None and not (folder / "time").exists():
            time.sleep(0.1)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
    job, ended = finish(process, timeout=200), time.time()
    assert (folder / "time").exists(), job.stderr
    seconds = ended - float((folder / "time").read_text())
    return SimpleNamespace(job=job, seconds=seconds, pids=[p.stem for p in folder.glob("*.pid")])


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """These jobs mostly wait, so those of all chosen tests run side by side."""
    chosen = [
        item.callspec.params for item in request.session.items if item.module is request.module
    ]
    with ThreadPoolExecutor(3) as pool:
        yield {
            (case["launcher"], case["fault"]): pool.submit(
                run_job, **case, folder=tmp_path_factory.mktemp("job")
            )
            for case in chosen
        }


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def assert_ended(outcome):
    assert outcome.job.returncode != 0
    assert outcome.seconds < TIMEOUT + 10
    deadline = time.monotonic() + 2  # a launcher may return just after it has sent SIGKILL
    while any(map(is_running, outcome.pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(outcome.pids) == 2 and not any(map(is_running, outcome.pids))


@cases("compiles")
def test_a_slow_compiler_is_no_stall(outcomes, launcher, fault):
    assert succeeded(outcomes[launcher, fault].result().job).count("[-2.0, -2.0, -2.0]") == 2


@cases("gpu lags")
def test_a_gpu_that_is_always_behind_is_no_stall(outcomes, launcher, fault):
    succeeded(outcomes[launcher, fault].result().job)


@cases(*REPORTS)
def test_a_fault_ends_the_job_and_is_named(outcomes, launcher, fault):
    outcome = outcomes[launcher, fault].result()
    output = outcome.job.stdout + outcome.job.stderr
    for pattern in REPORTS[fault]:
        assert re.search(pattern, output, re.S), output
    assert_ended(outcome)


@cases("interrupted")
def test_ctrl_c_leaves_no_process(outcomes, launcher, fault):
    assert_ended(outcomes[launcher, fault].result())
