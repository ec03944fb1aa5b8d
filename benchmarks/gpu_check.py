"""Checks and times shardfuse on one GPU, from the source tree, and prints one table.

    python benchmarks/gpu_check.py [--only PATTERN ...] [--minutes 9] [--list] [--dry-run]

It needs torch, CuPy, numpy and transformers, and no network. A fault can spoil a CUDA context, so
checks run in a worker process, which is replaced after each failure. Exits 1 if any failed.
"""

import argparse
import contextlib
import fnmatch
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from benchmarks.checks import TooSlow, Unavailable
from benchmarks.device_checks import RANK_PROGRAMS, RESULT, all_checks
from shardfuse.multidevice import Communicator

SECONDS_FOR_ONE_CHECK = 240


def work(checks, device, report):
    for name in map(str.strip, sys.stdin):
        try:
            status, detail = "ok", checks[name](device)
        except Unavailable as reason:
            status, detail = "unavailable", str(reason)
        except TooSlow as line:
            status, detail = "SLOW", str(line)
        except Exception as error:
            traceback.print_exc()
            status, detail = "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:600]
        sys.stdout.flush()
        report.write(json.dumps([status, detail]) + "\n")
        report.flush()


class Worker:
    """A process that reads the names of checks, and reports on each."""

    def __init__(self, command):
        reader, writer = os.pipe()
        self._process = subprocess.Popen(
            [*command, "--report-to", str(writer)],
            pass_fds=[writer],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            bufsize=0,
            start_new_session=True,
        )
        os.close(writer)
        self._reports = os.fdopen(reader, "rb", buffering=0)

    def fileno(self):
        return self._reports.fileno()

    def start(self, name):
        self.name, self.started = name, time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `result` will say so
            self._process.stdin.write(f"{name}\n".encode())

    def result(self):
        return json.loads(self._reports.readline() or '["FAILED", "it crashed"]')

    def end(self):
        os.killpg(self._process.pid, signal.SIGKILL)  # with any ranks that it started
        self._process.communicate()
        self._reports.close()


def supervise(command, names, deadline, limit=SECONDS_FOR_ONE_CHECK, at_once=1):
    """Yields (name, status, detail, seconds) for each check, as it ends."""
    pending, idle, busy = list(names), [], []
    try:
        while True:
            while pending and len(busy) < at_once and time.monotonic() < deadline:
                busy.append(idle.pop() if idle else Worker(command))
                busy[-1].start(pending.pop(0))
            if not busy:
                break
            patience = min(deadline, busy[0].started + limit) - time.monotonic()
            ready = select.select(busy, [], [], max(patience, 0))[0]
            busy.remove(worker := (ready or busy)[0])
            status, detail = worker.result() if ready else ("FAILED", "it ran out of time")
            if status == "FAILED":
                worker.end()
            else:
                idle.append(worker)
            yield worker.name, status, detail, time.monotonic() - worker.started
    finally:
        for worker in idle + busy:
            worker.end()
    for name in pending:
        yield name, "FAILED", "no time was left for it", 0


def run_as_rank(name):
    job = Communicator.instance()
    line = RANK_PROGRAMS[name](job.device())
    if job.rank() == 0:
        print(RESULT + line, flush=True)


def main():
    parser = argparse.ArgumentParser(description="Check and time shardfuse on one GPU.")
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'llama:*'")
    add("--list", action="store_true", help="print the names, and run nothing")
    add("--minutes", type=float, help="when to stop: 9, or for a dry run, never")
    add("--dry-run", action="store_true", help="on the CPU, at small sizes, with no speed targets")
    add("--as-rank", help=argparse.SUPPRESS)
    add("--report-to", type=int, help=argparse.SUPPRESS)
    arguments, checks = parser.parse_args(), all_checks()
    if arguments.as_rank:
        return run_as_rank(arguments.as_rank)
    if is_dry := arguments.dry_run:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")  # for the workers
    if arguments.report_to:
        with open(arguments.report_to, "w") as report:
            return work(checks, torch.device("cpu" if is_dry else "cuda"), report)

    for pattern in arguments.only:
        if not fnmatch.filter(checks, pattern):
            parser.error(f"{pattern!r} matches none of: {', '.join(checks)}")
    names = [name for name in checks if any(fnmatch.fnmatch(name, p) for p in arguments.only)]
    if arguments.list:
        return print(*names, sep="\n")
    if not is_dry and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --dry-run runs the same checks on the CPU")
    print(f"{'CPU' if is_dry else torch.cuda.get_device_name()}, torch {torch.__version__}")
    command = [sys.executable, __file__, *["--dry-run"] * is_dry]
    minutes = arguments.minutes or (math.inf if is_dry else 9)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the worker is ended too
    # On a GPU, two checks at once would spoil each other's times.
    rows = supervise(command, names, time.monotonic() + 60 * minutes, at_once=2 if is_dry else 1)
    statuses, width = Counter(), max(map(len, names))
    for name, status, detail, seconds in rows:
        print(f"{name:<{width}}  {status:<11} {seconds:4.0f} s  {detail}", flush=True)
        statuses[status] += 1
    # A dry run is there to take every check through its code.
    failures = len(names) - statuses["ok"] - (0 if is_dry else statuses["unavailable"])
    print(f"{len(names)} checks, {failures} failed, {statuses['unavailable']} unavailable")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
