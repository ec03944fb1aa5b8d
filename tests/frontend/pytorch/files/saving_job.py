"""Real ranks that save a state in which every number tells the step."""

import itertools
import multiprocessing
import os
import random
import shutil
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardfuse as sf

WIDTH = 512


def state(is_sharded):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2)))
    if is_sharded:
        model = sf.parallelize(model, sf.DeviceMesh([0, 1], ["x"]), {"*.weight": sf.P("x")})
    return model, torch.optim.SGD(model.parameters(), momentum=0.9)


def go_to(step, model, optimizer):
    for parameter in model.parameters():
        parameter.detach().fill_(step)
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach() * -1


def step_in(folder):
    model, optimizer = state(is_sharded=False)
    step = sf.load_checkpoint(folder, model, optimizer)["step"]
    theirs = {"model": state(is_sharded=False)[0].state_dict(), "step": None}
    dcp.load(theirs, checkpoint_id=folder, no_dist=True)
    momenta = [-optimizer.state[x]["momentum_buffer"] for x in model.parameters()]
    assert all(
        (x == step).all() for x in (*model.parameters(), *theirs["model"].values(), *momenta)
    )
    assert theirs["step"] == step
    return step


def slow(folder):
    """Rank 1's disk takes longer than SHARDFUSE_TIMEOUT."""
    go_to(1, *(saved := state(is_sharded=True)))
    delay = 7 * sf.multidevice.Communicator.instance().rank()
    with mock.patch("os.fsync", lambda descriptor: time.sleep(delay)):
        sf.save_checkpoint(folder, *saved, step=1)
    assert sf.load_checkpoint(folder, *state(is_sharded=True)) == {"step": 1}
    assert not torch.distributed.is_initialized()
    print("done")


def save_for_ever(rank, port, folder, finished):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    saved = state(is_sharded=True)
    start = sf.load_checkpoint(folder, *saved)["step"] if sf.has_checkpoint(folder) else 0
    for step in itertools.count(start + 1):
        go_to(step, *saved)
        sf.save_checkpoint(folder, *saved, step=step)
        if rank == 0:
            finished.send((step, time.monotonic()))


def kills(folder):
    """The ranks are forked, which spares each job its imports."""
    draw, forks = random.Random(0), multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    go_to(0, *state(is_sharded=False))
    for number in range(20):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        news, finished = forks.Pipe(duplex=False)
        given = (port, folder / "run", finished)
        ranks = [forks.Process(target=save_for_ever, args=(n, *given), daemon=True) for n in (0, 1)]
        for rank in ranks:
            rank.start()
        finished.close()
        (_, began), (step, ended) = news.recv(), news.recv()
        time.sleep(draw.uniform(0, ended - began))  # they do next to nothing but save
        for rank in draw.choice([ranks, ranks, ranks[:1], ranks[1:]]):
            rank.kill()
        for rank in ranks:
            rank.join(1)  # the other goes on for a while, until its launcher ends it
            rank.kill()
            rank.join()
        try:
            while True:
                step, _ = news.recv()
        except EOFError:
            shutil.copytree(folder / "run", folder / f"after-{number}")
            print(f"killed after step {step}", flush=True)


if __name__ == "__main__":
    {"slow": slow, "kills": kills}[sys.argv[1]](Path(sys.argv[2]))
