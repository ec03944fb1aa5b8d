"""The simulator catches each fault of a schedule that a CPU's transports might let through."""

import pytest
import torch

from shardfuse.errors import CommunicationError
from shardfuse.launch.transport import Collective, Kind
from shardfuse.multidevice.host import projection
from shardfuse.multidevice.host.host_ir import Post, Wait
from shardfuse.multidevice.simulator import simulate
from tests.multidevice.scheduling import test_streams


def gather(job, team=(0, 1), send=None):
    buffers = torch.ones(2) if send is None else send, torch.zeros(2 * len(team))
    return job.post(Collective(Kind.all_gather, team), *buffers), buffers


def test_a_result_is_not_there_before_its_wait():
    def run(job):
        wait, (_, receive) = gather(job)
        job.barrier()
        early = receive.clone()
        wait()
        return early.isnan().all() and receive.eq(1).all()

    assert all(simulate(2, run))


def test_waits_may_come_in_any_order():
    def run(job):
        posted = [gather(job, send=torch.full([2], float(n))) for n in range(3)]
        for wait, _ in posted[:: 1 - 2 * job.rank()]:
            wait()
        return [receive.sum().item() for _, (_, receive) in posted]

    assert simulate(2, run) == [[0, 4, 8]] * 2


def writes_in_flight(job, which):
    wait, buffers = gather(job)
    buffers[which][0] = 5
    wait()


def frees_in_flight(job):
    gather(job)[0]()


def crosses_teams(job):
    """Gloo and MPI would finish both. On one stream, each waits behind the other."""
    teams = [(0, 1), (1, 0)][:: 1 - 2 * job.rank()]
    for wait, _ in [gather(job, team) for team in teams]:
        wait()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda job: writes_in_flight(job, 0), "written before the wait"),
        (lambda job: writes_in_flight(job, 1), "written before the wait"),
        (frees_in_flight, "freed before the wait"),
        (crosses_teams, "deadlock"),
        (gather, "never waited"),
    ],
)
def test_planted_faults(program, message):
    with pytest.raises(CommunicationError, match=message):
        simulate(2, program)


def test_a_wait_that_comes_too_late_is_caught(monkeypatch):
    def all_at_the_end(steps, *_):
        return [*steps, *(Wait(x) for x in steps if isinstance(x, Post))]

    monkeypatch.delenv("NVFUSER_ENABLE")  # the verifier would see it first
    monkeypatch.setattr(projection, "with_waits", all_at_the_end)
    with pytest.raises(CommunicationError, match="written before the wait"):
        test_streams.test_an_input_is_not_updated_while_it_is_being_sent()
