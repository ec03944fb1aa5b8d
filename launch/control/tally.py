"""Tells whether ranks hold the same numbers, from one word that each adds to a sum.

A rank's *share* is each of its numbers times a weight. The weights of a team cancel, so the shares
add up to 0 modulo a prime if every team agrees, and almost never otherwise. One word thus serves
any count of numbers, each with a team of its own.
"""

import itertools
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from shardfuse.launch.control.flight_recorder import Describe, FlightRecorder, WatchedTransport
from shardfuse.launch.job import Job
from shardfuse.launch.transport import Collective, Kind, Transport

PRIME = 2**47 - 115  # the shares of 65,536 ranks add up within an int64
# Takes this rank's share, below PRIME, and returns the sum once all ranks have given theirs. The
# watchdog follows the wait if it is described.
Tally = Callable[[int, Describe | None], int]

_RANK_BASE, _PLACE_BASE = 0x5DEE_CE66_D0B3, 0x2545_F491_4F6D
_MARK = 1 << 62
_SPINS = range(16)
# In seconds. A wait sleeps for a part of the time that it has lasted, so it wakes little too late.
_YIELDING, _LONGEST_SLEEP = 4e-3, 2e-3


def rank_weight(rank: int, team: Sequence[int]) -> int:
    """0 for a rank that is alone, or outside the team."""
    if rank not in team:
        return 0
    before = team[team.index(rank) - 1]
    return (pow(_RANK_BASE, rank, PRIME) - pow(_RANK_BASE, before, PRIME)) % PRIME


def place_weights() -> Iterator[int]:
    """One for each of a list's numbers, so that their order counts."""
    return itertools.accumulate(itertools.repeat(_PLACE_BASE), lambda a, b: a * b % PRIME)


def collective_tally(job: Job, transport: Transport, recorder: FlightRecorder) -> Tally:
    """Through an all-reduce between the hosts, which waits for no GPU."""
    everyone = Collective(Kind.all_reduce, tuple(range(job.size)), reduction="sum")

    def tally(share: int, describe: Describe | None) -> int:
        via = WatchedTransport(transport, recorder, describe) if describe else transport
        total = torch.tensor([share], device="cpu")
        via.post(everyone, total.new_empty(0), total)()
        return int(total)

    return tally


def memory_tally(job: Job, memory: mmap.mmap, recorder: FlightRecorder) -> Tally:
    """Through 16 bytes a rank that all share, which costs far less than the smallest collective.

    No rank is more than one turn ahead, so two rows of words take turns. A word's mark flips at
    each use. It is written in one store with the share, so no order of writes is relied on.
    """
    rank, size, words = job.rank, job.size, memoryview(memory).cast("Q")
    rows = words[:size], words[size:]
    turns = itertools.cycle([(row, mark, size * mark) for mark in (_MARK, 0) for row in rows])

    def tally(share: int, describe: Describe | None) -> int:
        row, mark, marks = next(turns)
        row[rank] = mark + share
        for _ in _SPINS:
            if 0 <= (total := sum(row) - marks) < _MARK:
                return total
        return recorder.waiting(describe, _wait, row, marks) if describe else _wait(row, marks)

    return tally


def _wait(row: memoryview, marks: int) -> int:
    start = time.monotonic()
    while not 0 <= (total := sum(row) - marks) < _MARK:
        if (waited := time.monotonic() - start) < _YIELDING:
            os.sched_yield()  # the rank that we wait for may need this core
        else:
            time.sleep(min(waited / 128, _LONGEST_SLEEP))
    return total
