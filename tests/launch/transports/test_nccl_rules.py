"""The checker catches each misuse that Gloo would let through."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from shardfuse.launch.job import Job
from shardfuse.launch.transports.distributed import gloo_backends
from tests.nccl_rules import BrokenRule, checked

SUM = dist.ReduceOp.SUM


def on_two_ranks(program):
    """Each rank gets two teams of the same two ranks."""
    store = dist.HashStore()

    def run(rank):
        make = checked(gloo_backends(Job("python", rank, 2, rank, 2), 60), patience=2)
        teams = [make(dist.PrefixStore(f"{n}", store), rank, (n, n + 1)) for n in range(2)]
        return program(rank, *teams)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_results_are_garbage_until_the_wait():
    def program(rank, team, _):
        work = team.allreduce(total := torch.ones(2), SUM)
        early = total.tolist()
        work.wait()
        return early, total.tolist()

    assert on_two_ranks(program) == [([77, 77], [2, 2])] * 2


def overwrite_in_flight(rank, team, _):
    work = team._allgather_base(torch.empty(2), given := torch.ones(1))
    given += 1
    work.wait()


def exchange(team, sends, receives):
    buffers = torch.empty(sum(receives)), torch.ones(sum(sends))
    return team.alltoall_base(*buffers, receives, sends, dist.AllToAllOptions())


def batch(rank, team, length, is_first=False):
    if not is_first:
        team.allreduce(torch.ones(1), SUM).wait()
    team._start_coalescing()
    (team.recv if rank else team.send)([torch.ones(length)], 1 - rank, 0)
    team._end_coalescing().wait()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda rank, team, _: team.allreduce(torch.ones(4)[::2], SUM), "not contiguous"),
        (lambda rank, team, _: team.allreduce(torch.ones(2).short(), SUM), "dtypes"),
        (lambda rank, team, _: team.allreduce(torch.ones(2).bool(), SUM), "no such reduction"),
        (lambda r, team, _: team.allreduce(torch.ones(2).int(), dist.ReduceOp.BOR), "no such"),
        (lambda rank, team, _: team.allreduce(torch.ones(2 + rank), SUM), "sizes differ"),
        (lambda rank, team, _: exchange(team, [0, 2 * (1 - rank)], [3 * rank, 0]), "sizes differ"),
        (lambda rank, team, _: team.broadcast(torch.ones(2), rank), "in order differ"),
        (lambda r, team, _: team.allreduce([torch.ones(2), torch.ones(2).int()][r], SUM), "differ"),
        (lambda rank, team, _: team.send([torch.ones(1)], 1 - rank, 0), "one batch"),
        (lambda rank, team, _: batch(rank, team, 2 + rank), "sizes differ"),
        (lambda rank, team, _: batch(rank, team, 2, is_first=True), "first call"),
        (
            lambda r, *teams: [teams[n ^ r].allreduce(torch.ones(1), SUM) for n in (0, 1)],
            "same order",
        ),
        (lambda rank, *teams: teams[rank].allreduce(torch.ones(1), SUM), "same order"),
        (overwrite_in_flight, "in flight"),
    ],
)
def test_planted_misuse(program, message):
    with pytest.raises(BrokenRule, match=message):
        on_two_ranks(program)
