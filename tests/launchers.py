"""Starts real jobs on this host."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SAVED = ROOT / "tests/saved"
LAUNCHERS = ("mpirun", "torchrun")


def start(launcher, ranks, *arguments, cwd=ROOT, **environment):
    """Starts `python *arguments` on each rank. A variable given as None is unset."""
    commands = {
        "python": [sys.executable],
        "mpirun": ["mpirun", "-n", str(ranks), sys.executable],
        "torchrun": [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"),
            *("--local-addr", "127.0.0.1"),
        ],
    }
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # These jobs run on CPU ranks, of which a host has any number.
    defaults = {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    variables = os.environ | defaults | environment
    return subprocess.Popen(
        [*commands[launcher], *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=300):
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # the launcher ends its ranks
            raise AssertionError(f"the job hung: {process.communicate(timeout=60)}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def launch(launcher, ranks, *arguments, timeout=300, **environment):
    """Runs `python *arguments` on each rank, and returns the finished process."""
    return finish(start(launcher, ranks, *arguments, **environment), timeout)


def succeeded(job):
    assert job.returncode == 0, job.stdout[-6000:] + job.stderr[-6000:]
    return job.stdout
