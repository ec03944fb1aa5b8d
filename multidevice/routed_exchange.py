"""Runs a gather or a scatter of rows that lie on other ranks, as one all-to-all.

Every rank has all the indices, so each works out by itself what it sends and receives.
"""

from collections.abc import Callable, Sequence

import torch

from shardfuse.errors import InputError
from shardfuse.ir import ops
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.layout import Layout
from shardfuse.ir.tensor_view import operands, results
from shardfuse.launch.transport import Collective, Kind, Transport
from shardfuse.multidevice.communication import Communication
from shardfuse.multidevice.regions import Region


class RoutedExchange:
    def __init__(
        self, communication: Communication, sizes: Sizes, transport: Transport, is_overlapped: bool
    ) -> None:
        expr, rank, team = communication.expr, communication.rank, communication.team
        self._expr, self._team, self._transport = expr, team, transport
        self._is_overlapped = is_overlapped
        self._selects = expr.op is ops.ROUTED[ops.INDEX_SELECT]
        source, target = (
            evaluate_all(x[0].extents, sizes) for x in (operands(expr), results(expr))
        )
        self._shape = Region.held(communication.target, target, rank, sizes).shape
        self._bound = source[0] if self._selects else target[0]

        def rows(layout: Layout, shape: Sequence[int], member: int) -> range:
            return next(iter(Region.held(layout, shape, member, sizes).axes[0]), range(0))

        def pair(sender: int, receiver: int) -> tuple[range, range]:
            """The rows that one has, and those that the other is to have."""
            held = rows(communication.source, source, sender)
            wanted = rows(communication.target, target, receiver)
            return held if communication.serves(sender, receiver) else range(0), wanted

        self._outgoing = [pair(rank, peer) for peer in team]
        self._incoming = [pair(peer, rank) for peer in team]

    def post(
        self, rows: torch.Tensor, indices: torch.Tensor, start: torch.Tensor | None = None
    ) -> Callable[[], torch.Tensor]:
        if indices.numel() and not 0 <= indices.min() <= indices.max() < self._bound:
            raise InputError(
                f"{self._expr.op} at {self._expr.source}: an index is out of range; indices must "
                "be at least 0 and less than the size of the axis that they index"
            )
        sent = [self._matches(indices, *pair)[0] for pair in self._outgoing]
        received = [self._matches(indices, *pair)[1] for pair in self._incoming]
        row, places = rows.shape[1:], torch.cat(received)
        send, receive = rows.index_select(0, torch.cat(sent)), rows.new_empty(len(places), *row)
        sends, receives = (tuple(len(x) * row.numel() for x in side) for side in (sent, received))
        collective = Collective(
            Kind.all_to_all, self._team, None, None, sends, receives, self._is_overlapped
        )
        flat = send.contiguous().view(-1), receive.view(-1)
        wait = self._transport.post(collective, *flat)

        def finish(held_until_now: object = flat) -> torch.Tensor:
            wait()
            if start is None:
                return torch.empty_like(receive).index_copy_(0, places, receive).view(self._shape)
            result = start.clone(memory_format=torch.contiguous_format)
            adds = self._expr.op is ops.ROUTED[ops.SCATTER_ADD]
            return (result.index_add_ if adds else result.index_copy_)(0, places, receive)

        return finish

    def _matches(
        self, indices: torch.Tensor, held: range, wanted: range
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows that go from one rank to another, as places in each one's shard."""
        listed, named = (wanted, held) if self._selects else (held, wanted)
        picks = indices[listed.start : listed.stop].flatten().long() - named.start
        places = ((picks >= 0) & (picks < len(named))).nonzero()[:, 0]
        return (picks[places], places) if self._selects else (places, picks[places])
