"""Runs a gather or a scatter of rows that lie on other ranks, as one all-to-all.

Every rank has all the indices, so each works out by itself what it sends and receives.
"""

from collections.abc import Callable, Sequence

import torch

from shardfuse.ir import ops
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.graph.tensor_view import operands, results
from shardfuse.launch.transport import Collective, Kind, Transport
from shardfuse.multidevice.host.failures import Failures
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.runtime.kernels.errors import out_of_range


class RoutedExchange:
    def __init__(
        self,
        communication: Communication,
        sizes: Sizes,
        transport: Transport,
        is_overlapped: bool,
        failures: Failures | None = None,
    ) -> None:
        expr, rank, team = communication.expr, communication.rank, communication.team
        self._expr, self._team, self._transport = expr, team, transport
        self._is_overlapped, self._failures = is_overlapped, failures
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
        matches = self._matches(indices, [*self._outgoing, *self._incoming])
        sent = [source for source, _ in matches[: len(self._team)]]
        received = [target for _, target in matches[len(self._team) :]]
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
                result = receive.new_empty(self._shape)
                result.flatten(0, -1 - len(row)).index_copy_(0, places, receive)
                return result
            result = start.clone(memory_format=torch.contiguous_format)
            adds = self._expr.op is ops.ROUTED[ops.SCATTER_ADD]
            return (result.index_add_ if adds else result.index_copy_)(0, places, receive)

        return finish

    def _matches(
        self, indices: torch.Tensor, pairs: Sequence[tuple[range, range]]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each pair, the rows that go from one rank to the other, as places in their shards.

        The host waits for the device once, for all the counts.
        """
        indices, picks, masks = indices.long(), [], []
        for held, wanted in pairs:
            listed, named = (wanted, held) if self._selects else (held, wanted)
            picks.append(indices[listed.start : listed.stop].flatten() - named.start)
            masks.append((picks[-1] >= 0) & (picks[-1] < len(named)))
        is_stray = (indices < 0) | (indices >= self._bound)
        strays, *counts = torch.stack([mask.sum() for mask in (is_stray, *masks)]).tolist()
        if strays:
            if self._failures is None:
                raise out_of_range([self._expr])
            self._failures.met.append(out_of_range([self._expr]))  # those rows go nowhere
        matches = []
        for picked, mask, count in zip(picks, masks, counts, strict=True):
            places = mask.nonzero_static(size=count)[:, 0]
            matches.append((picked[places], places) if self._selects else (places, picked[places]))
        return matches
