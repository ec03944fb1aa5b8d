"""Jobs that stay up and take turns, so that they meet the same noise but share no memory."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def start(stack, ranks, arguments, **environment):
    """Runs this script again as a job. Returns a function from an order to its answer."""
    pipes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for rank in range(ranks):
        os.mkfifo(pipes / str(rank))
    command = ["mpirun", "-n", str(ranks), sys.executable, *sys.argv, *arguments, "--pipes", pipes]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **environment}
    job = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
    stack.enter_context(job)
    # Opened for reading too, a pipe does not wait for a rank that may have failed.
    orders = [stack.enter_context(pipe.open("r+b", buffering=0)) for pipe in pipes.iterdir()]

    def turn(order):
        for pipe in orders:
            pipe.write(f"{order}\n".encode())
        return json.loads(job.stdout.readline() or sys.exit(f"a job failed: {command}"))

    return turn


def serve(pipes, rank, answer):
    """As a rank. It sleeps on its pipe between turns."""
    with open(pipes / str(rank)) as orders:
        for order in orders:
            answered = answer(order.strip())
            if rank == 0:
                print(json.dumps(answered), flush=True)
