"""Large sums and gathers between the ranks of one host, through memory that they share.

MPI copies such a message through the kernel, and into memory that it has just allocated. Here it
passes in pieces that stay in the cache. In each *turn* every member fills its slot, says so, and
reads the others'. No member is more than one turn ahead, so two slots each are enough.
"""

import mmap
import platform
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from shardfuse.errors import CommunicationError
from shardfuse.launch.transport import Collective, Kind, as_bytes

SLOT_BYTES = 1 << 19
SMALLEST_BYTES = 1 << 16
# With more, a piece is too small to repay the Python around its copy.
LARGEST_TEAM = 8
_LINE = 64  # bytes, for each member's count of turns
_FIRST_PAUSE, _LONGEST_PAUSE = 2e-4, 1e-3
_DONE = object()

Array = numpy.ndarray[Any, Any]
Work = Iterator[None]  # it yields whenever it has to wait for a member


def is_suited(collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> bool:
    """The same on every member. A count of turns relies on x86's order of stores."""
    members = len(collective.team)
    if max(send.nbytes, receive.nbytes) < SMALLEST_BYTES or not 1 < members <= LARGEST_TEAM:
        return False
    is_sum = collective.reduction == "sum" and receive.dtype in (torch.float32, torch.float64)
    is_sum = is_sum and collective.kind in (Kind.all_reduce, Kind.reduce_scatter)
    return (is_sum or collective.kind is Kind.all_gather) and platform.machine() == "x86_64"


def bytes_needed(members: int) -> int:
    return members * (_LINE + 2 * SLOT_BYTES)


@dataclass
class Request:
    team: "SharedTeam"
    work: Work
    is_done: bool = False

    def Test(self) -> bool:  # as MPI's requests name it
        self.team.advance()
        return self.is_done


class SharedTeam:
    """Its collectives run in the order that they were started.

    A member that waits needs the others to take their turns, so a thread does that for a rank that
    is busy elsewhere.
    """

    def __init__(self, memory: mmap.mmap, members: int, place: int) -> None:
        self._members, self._place, self._turn = members, place, 0
        self._turns = memoryview(memory).cast("Q")[: members * _LINE // 8 : _LINE // 8]
        slots = numpy.frombuffer(memory, numpy.uint8, offset=members * _LINE)
        self._slots = slots.reshape(2, members, SLOT_BYTES)
        self._is_torn = False
        self._others = [member for member in range(members) if member != place]
        self._pending: deque[Request] = deque()
        self._lock, self._has_work = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_moving, name="shardfuse-host", daemon=True).start()

    def start(self, kind: Kind, send: torch.Tensor, receive: torch.Tensor) -> Request:
        if kind is Kind.all_gather:
            rows = as_bytes(receive).numpy().reshape(self._members, -1)
            work = self._all_gather(as_bytes(send).numpy(), rows)
        elif kind is Kind.reduce_scatter:
            work = self._reduce_scatter(send.numpy().reshape(self._members, -1), receive.numpy())
        else:
            work = self._all_reduce(receive.numpy().reshape(-1))
        self._pending.append(request := Request(self, work))
        self._has_work.set()
        return request

    def advance(self) -> None:
        """As far as it can without waiting."""
        with self._lock, numpy.errstate(all="ignore"):
            if self._is_torn:
                raise CommunicationError("a collective was interrupted; start the job again")
            self._is_torn = True  # work that has raised would seem to be done
            while self._pending and next(self._pending[0].work, _DONE) is _DONE:
                self._pending.popleft().is_done = True
            self._is_torn = False

    def _keep_moving(self) -> None:
        pause = _LONGEST_PAUSE
        while self._has_work.wait():
            time.sleep(pause)
            turn = self._turn
            self._has_work.clear()
            with suppress(CommunicationError):  # whoever waits gets it too
                self.advance()
            if self._pending:
                self._has_work.set()
            pause = _FIRST_PAUSE if self._turn > turn else min(2 * pause, _LONGEST_PAUSE)

    def _all_gather(self, own: Array, rows: Array) -> Work:
        for start in range(0, len(own), SLOT_BYTES):
            piece = slice(start, start + SLOT_BYTES)
            rows[self._place, piece] = own[piece]
            yield from self._gather(rows[:, piece])

    def _reduce_scatter(self, rows: Array, total: Array) -> Work:
        length = SLOT_BYTES // total.itemsize // self._members
        for start in range(0, len(total), length):
            piece = slice(start, start + length)
            yield from self._sum(rows[:, piece], total[piece])

    def _all_reduce(self, whole: Array) -> Work:
        """One member sums each element, so all get the same bits."""
        length = SLOT_BYTES // whole.itemsize // self._members
        for start in range(0, len(whole), length * self._members):
            shares = [whole[start + n * length :][:length] for n in range(self._members)]
            yield from self._sum(shares, shares[self._place])
            yield from self._gather(shares)

    def _sum(self, shares: Sequence[Array] | Array, total: Array) -> Work:
        """Each share goes to its member, and this one adds up those that it gets."""
        slots = self._slots[self._turn % 2].view(total.dtype)
        length = slots.shape[1] // self._members
        for member in self._others:
            slots[self._place, member * length :][: len(shares[member])] = shares[member]
        yield from self._meet()
        so_far = shares[self._place]
        for member in self._others:
            term = slots[member, self._place * length :][: len(total)]
            so_far = numpy.add(so_far, term, out=total)

    def _gather(self, shares: Sequence[Array] | Array) -> Work:
        """This member's share goes to all, and the others are filled in."""
        own = shares[self._place]
        slots = self._slots[self._turn % 2].view(own.dtype)
        slots[self._place, : len(own)] = own
        yield from self._meet()
        for member in self._others:
            shares[member][:] = slots[member, : len(shares[member])]

    def _meet(self) -> Work:
        self._turn += 1
        self._turns[self._place] = self._turn
        while min(self._turns) < self._turn:
            yield
