"""A resharding Expr, as the collective that one rank takes part in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardfuse.errors import VerificationError
from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, Sizes, evaluate, evaluate_all
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.tiling import mesh_axes, varying_axes
from shardfuse.launch.transport import Collective, Kind
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.multidevice.resharding.reshard import movement, reduction_kind


@dataclass(frozen=True)
class Pieces:
    """A buffer: regions of a local tensor, in order, each at the start of a slot of given size."""

    regions: Sequence[Region | None]
    slots: Sequence[int]

    @staticmethod
    def tight(regions: Sequence[Region | None]) -> Pieces:
        return Pieces(regions, [0 if region is None else region.count for region in regions])


@dataclass(frozen=True)
class Transfer:
    """At known sizes. In-place collectives have what the rank starts with as `sent`."""

    collective: Collective
    sent: Pieces
    received: Pieces
    is_empty: bool  # on every rank of the team


@dataclass(frozen=True)
class Communication:
    expr: Expr
    kind: Kind
    source: Layout  # without the axes of partial results
    target: Layout
    spanned: tuple[ParallelType, ...]
    rank: int

    @staticmethod
    def of(expr: Expr, rank: int) -> Communication:
        source, target = layout_of(operands(expr)[0]), layout_of(results(expr)[0])
        if expr.op is ops.SET:
            kind, spanned = movement(source, target)
        elif expr.op.is_routed:
            cutting = mesh_axes((*source.axes[0], *target.axes[0]))
            kind, spanned = Kind.all_to_all, [axis for axis in source.mesh.axes if axis in cutting]
        else:
            parts = len(expr.axes)
            spanned = Layout(source.mesh, source.axes[:parts]).mesh_axes
            source = Layout(source.mesh, source.axes[parts:])
            kind = reduction_kind(source, target)
        return Communication(expr, kind, source, target, tuple(spanned), rank)

    @cached_property
    def root(self) -> int | None:
        senders, receivers = self.source.mesh, self.target.mesh
        if self.kind in (Kind.gather, Kind.reduce):
            return receivers.ranks[0]
        if self.kind in (Kind.broadcast, Kind.scatter):
            return next((rank for rank in senders.ranks if rank in receivers), senders.ranks[0])
        return None

    @cached_property
    def team(self) -> tuple[int, ...]:
        """The ranks in this rank's collective. It may be none of them.

        They ascend, as each order would be a communicator of its own, with its GPU memory.
        """
        senders, receivers = self.source.mesh, self.target.mesh
        if self.spanned:
            members = senders.team(self.rank, self.spanned) if self.rank in senders else ()
        elif self.root is not None and self.kind is not Kind.gather:
            members = (*receivers.ranks, self.root)
        else:
            members = (*senders.ranks, *receivers.ranks)
        return tuple(sorted(set(members)))

    @property
    def is_streamed(self) -> bool:
        return bool(self.source.streams or self.target.streams)

    @property
    def is_routed(self) -> bool:
        return self.expr.op.is_routed

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        return tuple(map(self.source.mesh.axis_name, self.spanned))

    @property
    def cause(self) -> str:
        return self.cause_at({})

    def cause_at(self, indices: Sizes) -> str:
        source, target = (str(x.at_steps(indices)) for x in (self.source, self.target))
        if self.expr.op.kind is ops.OpKind.REDUCTION:
            source += f" partial over {', '.join(self.mesh_axes)}"
        if self.source.mesh != self.target.mesh:
            source, target = (
                f"{source} on {_brief(self.source.mesh)}",
                f"{target} on {_brief(self.target.mesh)}",
            )
        return f"{self.expr.op} {source} -> {target} at {self.expr.source}"

    def is_idle(self, sizes: Sizes) -> bool:
        """Whether it is a ring's hop that stays on its rank in this step."""
        return self._hop is not None and not evaluate(self._hop[1], sizes)

    @cached_property
    def _hop(self) -> tuple[ParallelType, Extent] | None:
        """If it only takes a ring on: along which mesh axis, and by how many steps."""
        pairs = zip(self.source.streams, self.target.streams, strict=False)
        before, after = next(((a, b) for a, b in pairs if a != b), (None, None))
        if before is None or after is None or before.ring is None:
            return None
        taken_on = replace(before, step=after.step)
        axes = (tuple(taken_on if x == before else x for x in axis) for axis in self.source.axes)
        is_all = Layout(self.source.mesh, tuple(axes)) == self.target and self.expr.op is ops.SET
        return (before.ring, after.step - before.step) if is_all else None

    def _partners(self, sizes: Sizes) -> Sequence[int]:
        """This rank, and all that it may deal with. A ring's hop has few, however large its team,
        and so has a tensor that keeps its layout from one stage to the next."""
        meshes = self.source.mesh, self.target.mesh
        if self.kind is Kind.send_recv and self.source.axes == self.target.axes:
            are_alike = meshes[0].shape == meshes[1].shape
            if are_alike and set(meshes[0].ranks).isdisjoint(meshes[1].ranks):
                place = next(x.ranks.index(self.rank) for x in meshes if self.rank in x)
                return [mesh.ranks[place] for mesh in meshes]
        if self._hop is None:
            return self.team
        ring = self.source.mesh.team(self.rank, self._hop[:1])
        place, steps = ring.index(self.rank), evaluate(self._hop[1], sizes)
        return [ring[(place + n) % len(ring)] for n in (-steps, 0, steps)]

    def transfer(self, sizes: Sizes, is_overlapped: bool = False) -> Transfer:
        shape = evaluate_all(results(self.expr)[0].extents, sizes)
        team, kind = self.team, self.kind
        ranks = self._partners(sizes)
        held, wanted = (
            {n: Region.held(layout, shape, n, sizes, True) for n in ranks if n in layout.mesh}
            for layout in (self.source, self.target)
        )

        def outgoing(peer: int) -> Region | None:
            both = self.rank in held and peer in wanted
            return wanted[peer].part_of(held[self.rank]) if both else None

        def incoming(peer: int) -> Region | None:
            both = peer in held and self.rank in wanted
            return held[peer].part_of(wanted[self.rank]) if both else None

        if kind in (Kind.all_to_all, Kind.send_recv):
            sends = [
                outgoing(n) if n in wanted and self.serves(self.rank, n) else None for n in team
            ]
            receives = [
                incoming(n) if n in held and self.serves(n, self.rank) else None for n in team
            ]
            sent, received = Pieces.tight(sends), Pieces.tight(receives)
            if self.rank in wanted and sum(received.slots) != wanted[self.rank].count:
                raise VerificationError(f"{self.cause}: rank {self.rank} would lack some elements")
            counts = tuple(sent.slots), tuple(received.slots)
            counted = Collective(kind, team, None, None, *counts, is_overlapped)
            return Transfer(counted, sent, received, is_empty=0 in shape)

        # Uneven shards are padded to the largest, as NCCL and Gloo need.
        scatters = kind in (Kind.reduce_scatter, Kind.scatter)
        slot = max(region.count for region in (wanted if scatters else held).values())

        def whole(own: Region | None) -> Pieces:
            return Pieces([own and own.part_of(own)], [slot])

        def by_member(region_of: Callable[[int], Region | None]) -> Pieces:
            """Where there is a root, only it has such a buffer."""
            members = team if self.root in (None, self.rank) else ()
            return Pieces(list(map(region_of, members)), [slot] * len(members))

        gathers = kind in (Kind.all_gather, Kind.gather)
        sent = by_member(outgoing) if scatters else whole(held.get(self.rank))
        received = by_member(incoming) if gathers else whole(wanted.get(self.rank))
        reduction = None if self.expr.op is ops.SET else self.expr.op.name
        collective = Collective(kind, team, self.root, reduction, is_overlapped=is_overlapped)
        return Transfer(collective, sent, received, slot == 0)

    def serves(self, sender: int, receiver: int) -> bool:
        """Of the ranks that hold the same shard, exactly one serves each receiver.

        It is the one in line with the receiver, so a rank serves itself when it can.
        """
        mesh = self.source.mesh
        if sender not in mesh or receiver not in self.target.mesh:
            return False
        if receiver not in mesh:
            receiver = mesh.ranks[self.target.mesh.ranks.index(receiver) % mesh.size]
        here, there = mesh.coordinates(sender), mesh.coordinates(receiver)
        sharded = [axis for levels in self.source.axes for axis in varying_axes(levels)]
        return all(here[axis] == there[axis] for axis in mesh.axes if axis not in sharded)


def _brief(mesh: DeviceMesh) -> str:
    return str(mesh) if mesh.size <= 16 else f"DeviceMesh{{{mesh.ranks[0]} ... {mesh.ranks[-1]}}}"
