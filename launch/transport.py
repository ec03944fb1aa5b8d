"""What a transport is asked to do."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Protocol

import torch

from shardfuse.errors import CommunicationError


class Kind(StrEnum):
    all_reduce = auto()
    all_gather = auto()
    reduce_scatter = auto()
    all_to_all = auto()
    broadcast = auto()
    gather = auto()
    scatter = auto()
    reduce = auto()
    send_recv = auto()


@dataclass(frozen=True)
class Collective:
    """One call that every rank of `team` makes, in the same order as its other calls.

    Buffers are contiguous, and flat but for all_reduce's. One that has a piece for each member has
    them in the team's order, and of one size, but for all_to_all and send_recv, which give counts.
    all_reduce and reduce work in place, as does broadcast: they use only the receive buffer. A rank
    with nothing to send or to receive passes an empty one.
    """

    kind: Kind
    team: tuple[int, ...]
    root: int | None = None
    reduction: str | None = None  # sum, prod, max or min
    send_counts: tuple[int, ...] = ()
    receive_counts: tuple[int, ...] = ()
    # This rank computes before it waits, so the transport should go on by itself.
    is_overlapped: bool = False

    @property
    def root_position(self) -> int:
        assert self.root is not None
        return self.team.index(self.root)


IsDone = Callable[[], bool]
# A wait that holds up only the GPU returns a test of its end, which any thread may call.
Wait = Callable[[], IsDone | None]


class Transport(Protocol):
    name: str

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        """Starts a collective. The caller keeps both buffers until it has called the result."""


class Renumbered:
    """For a part of a job, whose rank n is the job's `ranks[n]`."""

    def __init__(self, transport: Transport, ranks: Sequence[int]) -> None:
        self.name, self._transport, self._ranks = transport.name, transport, ranks

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        team = tuple(self._ranks[rank] for rank in collective.team)
        root = None if collective.root is None else self._ranks[collective.root]
        return self._transport.post(replace(collective, team=team, root=root), send, receive)


def failure(collective: Collective, rank: int, error: Exception) -> CommunicationError:
    team = list(collective.team)
    return CommunicationError(f"{collective.kind} with ranks {team} failed on rank {rank}: {error}")


def as_bytes(buffer: torch.Tensor) -> torch.Tensor:
    """Data that is only moved travels as bytes, which every library takes."""
    if buffer.numel() == 1:  # it counts as contiguous at any stride
        buffer = buffer.as_strided((1,), (1,))
    return buffer.view(torch.uint8) if buffer.numel() else buffer.new_empty(0, dtype=torch.uint8)


def messages(buffer: torch.Tensor, counts: Sequence[int]) -> dict[int, torch.Tensor]:
    """The pieces of a buffer that are not empty, as bytes, by their members' positions."""
    spans = enumerate(zip(counts, itertools.accumulate(counts), strict=True))
    return {peer: as_bytes(buffer[end - count : end]) for peer, (count, end) in spans if count}
