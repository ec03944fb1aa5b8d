"""Checks and times shardfuse on one GPU, from the source tree, and prints one table.

    python benchmarks/gpu_check.py [--only PATTERN] [--minutes 7.5]

It needs torch, CuPy and numpy, and no network. A fault can spoil a CUDA context, so checks run in
a worker process, which is replaced after each failure. Exits non-zero unless every check passed.
"""

import argparse
import fnmatch
import json
import os
import select
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from benchmarks.device_checks import Unavailable, all_checks

SECONDS_FOR_ONE_CHECK = 150


def work(checks, names, report):
    for name in names:
        try:
            status, detail = "ok", checks[name]()
        except Unavailable as reason:
            status, detail = "unavailable", str(reason)
        except Exception as error:
            traceback.print_exc()
            status, detail = "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:200]
        report.write(json.dumps([status, detail]) + "\n")
        report.flush()
        if status == "FAILED":
            return


def supervise(command, names, deadline):
    """Yields (name, status, detail) for each check, starting workers as they are needed."""
    pending = list(names)
    while pending and time.monotonic() < deadline:
        reader, writer = os.pipe()
        worker = subprocess.Popen(
            [*command, "--report-to", str(writer), "--checks", *pending],
            pass_fds=[writer],
            stdout=sys.stderr,
            start_new_session=True,
        )
        os.close(writer)
        try:
            with open(reader, "rb", buffering=0) as reports:
                status = "ok"
                while pending and status != "FAILED":
                    patience = max(0, min(SECONDS_FOR_ONE_CHECK, deadline - time.monotonic()))
                    if not select.select([reports], [], [], patience)[0]:
                        status, detail = "FAILED", "it ran out of time"
                    else:
                        line = reports.readline()
                        status, detail = json.loads(line) if line else ("FAILED", "it crashed")
                    yield pending.pop(0), status, detail
        finally:
            os.killpg(worker.pid, signal.SIGKILL)  # with any ranks that it started
            worker.wait()
    for name in pending:
        yield name, "FAILED", "no time was left for it"


def main():
    parser = argparse.ArgumentParser(description="Check and time shardfuse on one GPU.")
    parser.add_argument("--only", nargs="+", default=["*"], help="such as 'values:*'")
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="small sizes, and no speed targets")
    parser.add_argument("--report-to", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--checks", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu --small runs the same checks on the CPU")
    checks = all_checks(torch.device(arguments.device), arguments.small)
    if arguments.checks:
        with open(arguments.report_to, "w") as report:
            return work(checks, arguments.checks, report)

    names = [name for name in checks if any(fnmatch.fnmatch(name, p) for p in arguments.only)]
    if not names:
        parser.error(f"--only matches none of: {', '.join(checks)}")
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}", flush=True)
    command = [sys.executable, __file__, "--device", arguments.device] + [
        "--small"
    ] * arguments.small
    failures = 0
    for name, status, detail in supervise(
        command, names, time.monotonic() + 60 * arguments.minutes
    ):
        print(f"{name:<{max(map(len, names))}}  {status:<11}  {detail}", flush=True)
        failures += status == "FAILED"
    print(f"{len(names)} checks, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
