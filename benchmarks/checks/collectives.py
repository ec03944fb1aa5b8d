"""NCCL: each collective, the watchdog's view of one, and graphs that have captured some."""

import time

import torch

import shardfuse as sf
from benchmarks.checks import random_tensors, whole_job
from benchmarks.checks.observing import counting_replays, synchronize
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.flight_recorder import WatchedTransport
from shardfuse.launch.transport import Collective, Kind

PIECE = 3
_KEPT_UNTIL_EXIT = []


def each_kind(device):
    """They are posted by hand, as a plan for one rank has none."""
    job = Communicator.instance()
    rank, size = job.rank(), job.size()
    transport = WatchedTransport(job.transport(device), job.recorder, lambda: "in a check")
    # By sender and receiver.
    pieces = torch.arange(float(size * size * PIECE), device=device).view(size, size, PIECE)
    own, nothing, is_root = pieces[rank], pieces.new_empty(0), rank == 0
    # What this rank gives, and what it must get. First is the batch that has to connect the team.
    cases = {
        Kind.send_recv: (own, pieces[:, rank]),
        Kind.all_to_all: (own, pieces[:, rank]),
        Kind.all_reduce: (own, pieces.sum(0)),
        Kind.reduce: (own, pieces.sum(0) if is_root else None),
        Kind.broadcast: (own, pieces[0]),
        Kind.reduce_scatter: (own, pieces.sum(0)[rank]),
        Kind.all_gather: (own, pieces),
        Kind.gather: (own, pieces if is_root else nothing),
        Kind.scatter: (own if is_root else nothing, pieces[0, rank]),
    }
    assert cases.keys() == set(Kind)
    for kind, (given, expected) in cases.items():
        if kind in (Kind.all_reduce, Kind.reduce, Kind.broadcast):
            send, receive = nothing, given.flatten().clone()
        else:
            send, receive = given.flatten(), pieces.new_full([expected.numel()], -1)
        reduction, counts = "sum" if "reduce" in kind else None, (PIECE,) * size
        _occupy(device, seconds=0.05)  # so that the wait returns before the collective ends
        collective = Collective(kind, tuple(range(size)), 0, reduction, counts, counts)
        transport.post(collective, send, receive)()
        assert expected is None or torch.equal(receive, expected.flatten()), f"{kind}: {receive}"
    synchronize(device)
    deadline = time.monotonic() + 10
    while job.recorder.queued:
        assert time.monotonic() < deadline, "the watchdog never hears that a collective has ended"
        time.sleep(0.05)
    return f"{len(Kind)} kinds through {transport.name}"


def _occupy(device, seconds):
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))  # in cycles
    else:
        time.sleep(seconds)


def stick(device):
    """Every rank posts an all-reduce, and rank 1's GPU never reaches it."""
    total = sf.compile(torch.sum, out_specs=sf.P())
    x = sf.shard(torch.ones(8, device=device), whole_job(), sf.P("x"))
    for _ in range(3):
        total(x).local.item()
    if Communicator.instance().rank() == 1:
        _occupy(device, seconds=100)
    return f"the all-reduce gave {total(x).local.item()}"


def graphs_at_exit(device):
    """NCCL's shutdown waits for such graphs. torch's default group is shut down at exit too."""
    mesh = whole_job()
    Communicator.instance().process_group()
    up, down, *batches = random_tensors(device, torch.float32, (64, 128), (128, 64), *[(8, 64)] * 6)
    shards = sf.shard(up, mesh, sf.P(None, "x")), sf.shard(down, mesh, sf.P("x"))

    def mlp(x, up, down):
        return (x @ up / 8).tanh() @ down / 8

    with counting_replays() as replays:
        compiled = sf.compile(mlp, out_specs=sf.P(), cuda_graph=True)
        outputs = [compiled(x, *shards).local for x in batches]
    assert compiled.explain(batches[0], *shards).collectives
    torch.testing.assert_close(outputs, [mlp(x, up, down) for x in batches], rtol=0, atol=1e-4)
    assert replays or device.type == "cpu", "no graph was replayed"
    _KEPT_UNTIL_EXIT.append(compiled)
    return f"a clean exit after {len(replays)} replays with an all-reduce"
