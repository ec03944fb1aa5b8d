"""Runs the ops whose data says where it goes: gathers and scatters of rows, and sorts."""

from collections.abc import Callable, Sequence

import torch

from shardfuse.ir import ops
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import operands, results
from shardfuse.launch.transport import Collective, Kind, Transport
from shardfuse.multidevice.host.failures import Failures
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.runtime.cpu.memory import pooled_empty
from shardfuse.runtime.kernels.errors import out_of_range

Pieces = Sequence[torch.Tensor]  # one for each member of the team


class _Routed:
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
        self._selects, self._place = expr.op is ops.ROUTED[ops.INDEX_SELECT], team.index(rank)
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

    def _post(
        self, send: torch.Tensor, sent: Sequence[int], received: Sequence[int], overlaps: bool
    ) -> Callable[[], torch.Tensor]:
        """An all-to-all of rows, with their counts by member."""
        row = send.shape[1:]
        receive = pooled_empty(send, (sum(received), *row))
        sends, receives = (tuple(n * row.numel() for n in side) for side in (sent, received))
        collective = Collective(Kind.all_to_all, self._team, None, None, sends, receives, overlaps)
        flat = send.contiguous().view(-1), receive.view(-1)
        wait = self._transport.post(collective, *flat)

        def finish(held_until_now: object = flat) -> torch.Tensor:
            wait()
            return receive

        return finish

    def _traded(self, pieces: Pieces) -> Pieces:
        """What each member has for this rank, which does not know how much that is."""
        sent, one_each = list(map(len, pieces)), [1] * len(pieces)
        counts = torch.tensor(sent, device=pieces[0].device)
        received = self._post(counts, one_each, one_each, False)().tolist()
        return torch.split(self._post(torch.cat(list(pieces)), sent, received, False)(), received)


class RoutedExchange(_Routed):
    """The rows travel by one all-to-all.

    A rank that has all the indices works out by itself what it sends and receives. One that has a
    shard of them first tells each member which of that member's rows they name.
    """

    def post(
        self, rows: torch.Tensor, indices: torch.Tensor, start: torch.Tensor | None = None
    ) -> Callable[[], torch.Tensor]:
        is_shard = layout_of(operands(self._expr)[1]).axes[0]
        sent, received = (self._by_shard if is_shard else self._by_all)(indices.long())
        picks, places = torch.cat(list(sent)), torch.cat(list(received))
        send = pooled_empty(rows, (len(picks), *rows.shape[1:]))
        torch.index_select(rows, 0, picks, out=send)
        arrived = self._post(send, [*map(len, sent)], [*map(len, received)], self._is_overlapped)

        def finish() -> torch.Tensor:
            if start is None:
                result = pooled_empty(send, self._shape)
                result.flatten(0, -send.ndim).index_copy_(0, places, arrived())
                return result
            result = pooled_empty(start, start.shape).copy_(start)
            adds = self._expr.op is ops.ROUTED[ops.SCATTER_ADD]
            return (result.index_add_ if adds else result.index_copy_)(0, places, arrived())

        return finish

    def _by_all(self, indices: torch.Tensor) -> tuple[Pieces, Pieces]:
        """The rows that go to each member and those that come from each, as places in shards."""
        picks, masks = [], []
        for held, wanted in (*self._outgoing, *self._incoming):
            listed, named = (wanted, held) if self._selects else (held, wanted)
            picks.append(indices[listed.start : listed.stop].flatten() - named.start)
            masks.append((picks[-1] >= 0) & (picks[-1] < len(named)))
        counts = self._on_host(torch.stack([mask.sum() for mask in masks]), indices)
        matches = []
        for picked, mask, count in zip(picks, masks, counts, strict=True):
            places = mask.nonzero_static(size=count)[:, 0]
            matches.append((picked[places], places) if self._selects else (places, picked[places]))
        members = len(self._team)
        return [x for x, _ in matches[:members]], [x for _, x in matches[members:]]

    def _by_shard(self, indices: torch.Tensor) -> tuple[Pieces, Pieces]:
        """The same. The sort is stable, so that a scatter's updates to one row keep their order."""
        if self._selects:
            named = [held for held, _ in self._incoming]
        else:
            named = [wanted if held else range(0) for held, wanted in self._outgoing]
        picks, places = indices.flatten().sort(stable=True)
        bounds = picks.new_tensor([end for rows in named for end in (rows.start, rows.stop)])
        found = self._on_host(torch.searchsorted(picks, bounds), indices)
        runs = list(map(slice, found[::2], found[1::2]))
        own = [places[run] for run in runs]
        told = self._traded([picks[run] - x.start for run, x in zip(runs, named, strict=True)])
        return (told, own) if self._selects else (own, told)

    def _on_host(self, numbers: torch.Tensor, indices: torch.Tensor) -> list[int]:
        """It checks the indices too, so that the host waits for the device once."""
        is_stray = (indices < 0) | (indices >= self._bound)
        strays, *found = torch.cat([is_stray.sum()[None], numbers]).tolist()
        if strays:
            if self._failures is None:
                raise out_of_range([self._expr])
            self._failures.met.append(out_of_range([self._expr]))  # those rows go nowhere
        return found


class RoutedSort(_Routed):
    """For keys with few distinct values. The ranks trade how many they have of each, which tells
    every key its place, and then send it there with its position."""

    def post(self, keys: torch.Tensor) -> Callable[[], torch.Tensor]:
        shards = [held for held, _ in self._incoming]
        in_order = sorted(range(len(shards)), key=lambda member: shards[member].start)
        values, positions = keys.long().sort(stable=True)
        own = torch.stack(torch.unique_consecutive(values, return_counts=True), 1)
        tallies = self._traded([own] * len(shards))

        # Runs of equal keys follow one another by value, and then by shard.
        distinct, lengths = torch.cat([tallies[member] for member in in_order]).unbind(1)
        order = distinct.argsort(stable=True)
        ends = torch.empty_like(lengths).index_copy_(0, order, lengths[order].cumsum(0))
        first = sum(len(tallies[member]) for member in in_order[: in_order.index(self._place)])
        starts = (ends - lengths)[first : first + len(own)]
        bounds = values.new_tensor([(rows.start, rows.stop) for _, rows in self._outgoing])
        cuts = (bounds[..., None] - starts).clamp(min=0).minimum(own[:, 1]).sum(-1).tolist()

        pairs = torch.stack([values, positions + shards[self._place].start], 1)
        pieces = self._traded([pairs[start:stop] for start, stop in cuts])
        arrived = torch.cat([pieces[member] for member in in_order])
        result = arrived[arrived[:, 0].argsort(stable=True)]
        return lambda: result
