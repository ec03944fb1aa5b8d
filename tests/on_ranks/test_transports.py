import time

import pytest
import torch

from shardfuse.launch.transport import Collective, Kind
from shardfuse.launch.transports import mpi
from tests.collectives import collective_program, numbered
from tests.programs import run_on_rank

CPU = torch.device("cpu")
LIMIT = 7


class LimitedTeam:
    """Refuses what an MPI whose largest count is LIMIT would."""

    def __init__(self, team):
        self._team, self.rank = team, team.rank

    def __getattr__(self, name):
        def start(*arguments):
            buffers = [x[0] if isinstance(x, list) else x for x in arguments]
            assert all(x.size <= LIMIT for x in buffers if hasattr(x, "size")), name
            return getattr(self._team, name)(*arguments)

        return start


@pytest.mark.parametrize("kind", Kind)
def test_mpi_sends_large_buffers_in_pieces(communicator, monkeypatch, kind):
    """Under torchrun, this is one more shape for Gloo."""
    if (transport := communicator.transport(CPU)).name == "mpi":
        monkeypatch.setattr(mpi, "_LARGEST_COUNT", LIMIT, raising=False)
        monkeypatch.setattr(transport, "_teams", {})
        new_team = transport._new_team

        def limited(ranks):
            transport._teams[ranks] = LimitedTeam(new_team(ranks))
            return transport._teams[ranks]

        monkeypatch.setattr(transport, "_new_team", limited)
    case = collective_program(kind, communicator.size(), numbered((9, 37)))
    assert [c.kind for c in run_on_rank(case, communicator).collectives] == [kind]


def test_the_private_transport_has_teams_of_its_own(communicator):
    private, everyone = communicator.transport(CPU, is_private=True), range(communicator.size())
    assert (
        private is communicator.transport(CPU, is_private=True) is not communicator.transport(CPU)
    )
    seed, ones = torch.tensor([2**62 + communicator.rank()]), torch.ones(1)
    waits = [
        private.post(Collective(Kind.broadcast, tuple(everyone), root=0), seed[:0], seed),
        communicator.transport(CPU).post(
            Collective(Kind.all_reduce, tuple(everyone), reduction="sum"), ones[:0], ones
        ),
    ]
    for wait in reversed(waits):
        wait()
    assert (seed.item(), ones.item()) == (2**62, len(everyone))


def test_a_rank_that_is_done_still_delivers_its_messages(communicator):
    """MPICH queues what its 64 cells of shared memory have no room for, and calls it done."""
    transport, rank = communicator.transport(CPU), communicator.rank()
    broadcast = Collective(Kind.broadcast, tuple(range(communicator.size())), root=0)
    for count in range(60, 100, 2) if transport.name == "mpi" else [4]:
        buffers = [torch.full([2048], float(rank or n)) for n in range(count)]
        time.sleep(0.01 * bool(rank))
        for wait in [transport.post(broadcast, buffer[:0], buffer) for buffer in buffers]:
            wait()
        communicator.barrier()  # which makes no MPI call
        assert [buffer[-1] for buffer in buffers] == list(range(count))


@pytest.mark.parametrize("count", [1 << 14, 300_007])
def test_large_sums_and_gathers_on_one_host(communicator, count):
    """They take several turns, are awaited in any order, and end while a rank is elsewhere."""
    transport, rank, size = communicator.transport(CPU), communicator.rank(), communicator.size()
    team = tuple(range(size))
    everyones = torch.arange(size * size * count).remainder(1009).float().view(size, size, count)
    summed, share = everyones[rank, 0].clone(), torch.empty(count)
    gathered = torch.empty(size * count, dtype=torch.bfloat16)
    given = [
        (Collective(Kind.all_reduce, team, reduction="sum"), summed[:0], summed),
        (Collective(Kind.reduce_scatter, team, reduction="sum"), everyones[rank].view(-1), share),
        (Collective(Kind.all_gather, team), everyones[rank, 1].bfloat16(), gathered),
    ]
    waits = [transport.post(*arguments) for arguments in given]
    if rank:
        communicator.barrier()
    for wait in reversed(waits):
        wait()
    if not rank:
        communicator.barrier()
    assert torch.equal(summed, everyones[:, 0].sum(0))
    assert torch.equal(share, everyones[:, rank].sum(0))
    assert torch.equal(gathered, everyones[:, 1].bfloat16().flatten())
    assert transport.name != "mpi" or transport._shared[team] is not None
