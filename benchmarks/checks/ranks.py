"""Starts a check's ranks. With one GPU, they share it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import torch

from benchmarks.checks import Unavailable

ROOT = Path(__file__).resolve().parents[2]
SECONDS_FOR_A_JOB = 200
SECONDS_AFTER_A_FAILURE = 10

BARE_ALL_REDUCE = """
import os, sys, torch, torch.distributed as dist
if sys.argv[1] == "cuda":
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if sys.argv[1] == "cuda" else "gloo", init_method=sys.argv[2],
                        rank=int(os.environ["RANK"]), world_size=2)
dist.all_reduce(ones := torch.ones(1, device=sys.argv[1]))
assert ones.item() == 2
dist.destroy_process_group()
"""


def succeed_on_ranks(ranks, device, *arguments, **environment):
    """Runs `python *arguments`, and returns the output."""
    codes, output = run_on_ranks(ranks, device, *arguments, **environment)
    assert not any(codes), f"the ranks ended with {codes}: {_cause(output)}"
    return output


def run_on_ranks(ranks, device, *arguments, **environment):
    """Returns each rank's exit code, and the output."""
    if ranks > 1 and (obstacle := _obstacle_to_two_ranks(device)):
        raise Unavailable(f"torch itself cannot run 2 ranks here: {obstacle}")
    return _run(ranks, device, arguments, environment)


@cache
def _obstacle_to_two_ranks(device):
    with tempfile.TemporaryDirectory() as folder:
        arguments = ("-c", BARE_ALL_REDUCE, device.type, f"file://{folder}/store")
        codes, output = _run(2, device, arguments, {}, seconds=60)
    return f"{codes}: {_cause(output)}" if any(codes) else None


def _cause(output):
    errors = [line for line in output.splitlines() if "Error" in line]
    return errors[0] if errors else output[-200:]


def _run(ranks, device, arguments, environment, seconds=SECONDS_FOR_A_JOB):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | _variables(rank, ranks, port, device) | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + seconds
        while None in (codes := [x.poll() for x in processes]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
            time.sleep(0.05)
        for process in processes:
            process.kill()
            process.wait()
        log.seek(0)
        output = log.read()
    if codes != [0] * ranks:
        print(output, file=sys.stderr)
    return ["a hang" if code is None else code for code in codes], output


def _variables(rank, ranks, port, device):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if device.type == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif torch.cuda.device_count() < ranks:
        # NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
        variables["NCCL_HOSTID"] = f"host{rank}"
        variables |= {f"NCCL_{way}_DISABLE": 1 for way in ("P2P", "SHM", "IB")}
    return {name: str(value) for name, value in variables.items()}
