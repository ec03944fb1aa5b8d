"""How long a step takes on a Cluster, and how much memory it needs, from its host programs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfuse.errors import OptionError, VerificationError
from shardfuse.garbage import collector_paused
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.cost import can_overlap, link_of
from shardfuse.multidevice.diagnostics.playback import (
    GRADIENTS,
    STATE,
    Awaited,
    Buffer,
    Buffers,
    Busy,
    Call,
    Change,
    Event,
    Memory,
    Player,
    Posted,
)
from shardfuse.multidevice.diagnostics.reports import in_units
from shardfuse.runtime.cpu.memory import SLACK, SMALLEST_BLOCK

COLLECTIVES, IDLE, HOST, OPTIMIZER = "collectives", "other stages", "host", "optimizer"
IDLE_MEMORY = "kept for reuse"
_BARS, _WIDTH = " ▁▂▃▄▅▆▇█", 60


class Optimizer(NamedTuple):
    """In multiples of the parameters' bytes."""

    state: int
    moved: int  # in a step


# The rates are those of fused steps.
OPTIMIZERS = {"adamw": Optimizer(2, 7), "adam": Optimizer(2, 7), "sgd": Optimizer(0, 3)}
_LAUNCHES_A_PARAMETER = 2


class Span(NamedTuple):
    start: float
    end: float
    kind: str
    module: str = ""


@dataclass
class Timeline:
    """One rank's. It stands for all that are in the same meshes."""

    rank: int
    device: list[Span] = field(default_factory=list)  # with no gaps
    transfers: list[Span] = field(default_factory=list)  # that run beside those
    memory: list[tuple[float, int]] = field(default_factory=list)  # the bytes from each time on
    at_peak: Counter[str] = field(default_factory=Counter)  # by role

    @property
    def seconds(self) -> float:
        return self.device[-1].end if self.device else 0.0

    @property
    def peak_bytes(self) -> int:
        return self.at_peak.total()


@dataclass(frozen=True, repr=False)
class Estimate:
    """`seconds` are those of the slowest rank, and `peak_bytes` those of the fullest."""

    seconds: float
    peak_bytes: int
    # What they are made of.
    seconds_by_kind: Mapping[str, float]
    bytes_by_role: Mapping[str, int]
    cluster: Cluster
    timelines: Sequence[Timeline] = field(compare=False)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.cluster.memory_bytes

    @property
    def heading(self) -> str:
        return (
            f"Estimate: {in_time(self.seconds)}, and {in_units(self.peak_bytes)} of a device's "
            f"{in_units(self.cluster.memory_bytes)}{'' if self.fits else ', which does not fit'}"
        )

    def __repr__(self) -> str:
        times = ((x, in_time(n), n / self.seconds) for x, n in self.seconds_by_kind.items())
        sizes = ((x, in_units(n), n / self.peak_bytes) for x, n in self.bytes_by_role.items())
        lines = [self.heading]
        for title, rows in (("time", times), ("memory", sizes)):
            for place, (name, amount, share) in enumerate(rows):
                lines.append(f"  {'' if place else title:8}{name:22}{amount:>11}{share:6.0%}")
        fullest = max(self.timelines, key=lambda timeline: timeline.peak_bytes)
        levels = highest_in_slices(fullest, self.seconds, _WIDTH)
        bars = (_BARS[-(-n * (len(_BARS) - 1) // max(self.peak_bytes, 1))] for n in levels)
        return "\n".join([*lines, f"  memory over time  {''.join(bars)}"])


def in_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def highest_in_slices(timeline: Timeline, seconds: float, count: int) -> list[int]:
    """The memory, in equal slices of time."""
    levels, latest = [0], 0
    for time, nbytes in timeline.memory:
        place = min(int(time / seconds * count), count - 1) if seconds else 0
        levels += [latest] * (place + 1 - len(levels))
        levels[place], latest = max(levels[place], nbytes), nbytes
    return levels + [latest] * (count - len(levels))


def optimizer_named(name: str | None) -> Optimizer | None:
    if name is not None and str(name).strip().lower() not in OPTIMIZERS:
        raise OptionError(f"optimizer is {name!r}; give None, or one of {', '.join(OPTIMIZERS)}")
    return None if name is None else OPTIMIZERS[name.strip().lower()]


@collector_paused()
def estimate(
    forward: Call, backward: Call | None, cluster: Cluster, optimizer: str | None
) -> Estimate:
    if not isinstance(cluster, Cluster):
        raise TypeError(f"expected a Cluster, such as Cluster.h100(8), not {cluster!r}")
    chosen, replica = optimizer_named(optimizer), forward.replica
    ranks = sorted({*forward.ranks(), *(backward.ranks() if backward else ())})
    in_job = {rank: replica.ranks[rank] if replica else rank for rank in ranks}
    if (needed := forward.devices) > cluster.devices:
        raise OptionError(
            f"the plan needs {needed} devices, and the cluster has {cluster.devices}; "
            f"give dataclasses.replace(cluster, devices={needed})"
        )
    events = {in_job[n]: _events(forward, backward, n, cluster, chosen) for n in ranks}
    for own in () if cluster.is_gpu else events.values():
        own.insert(0, Change(Memory(_idle_bytes(own), IDLE_MEMORY), 1))
    timelines = _Clock(cluster, events).timelines()
    slowest = max(timelines, key=lambda timeline: timeline.seconds)
    fullest = max(timelines, key=lambda timeline: timeline.peak_bytes)
    by_kind: Counter[str] = Counter()
    for span in slowest.device:
        by_kind[span.kind] += span.end - span.start  # type: ignore[assignment]
    parts = (dict((+counts).most_common()) for counts in (by_kind, fullest.at_peak))
    return Estimate(
        slowest.seconds, fullest.peak_bytes, next(parts), next(parts), cluster, timelines
    )


def _idle_bytes(events: Sequence[Event]) -> int:
    """What the CPU's pool keeps for reuse."""
    freed = (x.memory.nbytes for x in events if isinstance(x, Change) and x.sign < 0)
    return min(sum(nbytes for nbytes in freed if nbytes >= SMALLEST_BLOCK), SLACK)


def _events(
    forward: Call, backward: Call | None, rank: int, cluster: Cluster, optimizer: Optimizer | None
) -> list[Event]:
    """The caller holds the results, and starts with no gradients."""
    player, part = Player(cluster), forward.part(rank)
    ranks = forward.replica.ranks if forward.replica else ()
    couriers = forward.replica.couriers(ranks[rank], player) if forward.replica else [None] * 2
    inputs, state = player.inputs(part), player.hold(0, STATE)
    for earlier in (own(rank) for own in forward.earlier):
        player.play(earlier, [None] * len(earlier.program.inputs), ranks)
    outputs = player.play(part, inputs, ranks, couriers[0])
    if backward is None:
        return list(player.events)
    later, first = backward.part(rank), backward.first_taken
    given: Buffers = [None] * len(later.program.inputs)
    for place in later.program.donated:
        given[place] = outputs.pop(first)
    made: list[Any] = player.play(later, given, ranks, couriers[1])
    made += (vars(x).get("buffer") for own in couriers if own for x in own.averages.values())
    gradients = {buffer.memory for buffer in made if buffer is not None}
    for memory in gradients:
        memory.role = GRADIENTS
    if optimizer is not None:
        nbytes = sum(memory.nbytes for memory in gradients)
        state.memory.nbytes = optimizer.state * nbytes
        # On a GPU, torch's default step keeps one more tensor for each parameter.
        made.append(Buffer(player.events, nbytes * (cluster.is_gpu and optimizer.state > 0), STATE))
        seconds = optimizer.moved * nbytes / cluster.memory_rate
        player.events.append(Busy(OPTIMIZER, seconds, _LAUNCHES_A_PARAMETER * len(made)))
    return list(player.events)


class _Clock:
    """Gives the ranks' events their times. A collective starts once all its team have posted it."""

    def __init__(self, cluster: Cluster, events: Mapping[int, Sequence[Event]]) -> None:
        self._cluster, self._events = cluster, events
        self._posts: dict[Hashable, dict[int, float]] = defaultdict(dict)
        self._members: dict[tuple[int, ...], tuple[int, ...]] = {}

    def timelines(self) -> list[Timeline]:
        timelines = list(map(Timeline, self._events))
        running = list(map(self._run, timelines))
        while running:
            before = len(running), self._count_posts()
            running = [own for own in running if next(own, True) is None]
            if before == (len(running), self._count_posts()):
                raise VerificationError("the ranks of this plan wait for one another")
        return timelines

    def _count_posts(self) -> int:
        return sum(map(len, self._posts.values()))

    def _run(self, timeline: Timeline) -> Iterator[None]:
        """It yields while it waits for another rank's post. A GPU's host runs ahead of it."""
        cluster, rank, spans = self._cluster, timeline.rank, timeline.device
        host = now = 0.0
        held: Counter[str] = Counter()
        total = peak = 0
        link_is_free: dict[bool, float] = defaultdict(float)
        in_flight: dict[Hashable, tuple[Posted, Any, float]] = {}

        def advance(end: float, kind: str, module: str = "") -> None:
            nonlocal now
            if end > now:
                spans.append(Span(now, end, kind, module))
                now = end

        for event in self._events[rank]:
            if isinstance(event, Change):
                held[event.memory.role] += (nbytes := event.sign * event.memory.nbytes)
                timeline.memory.append((now, total := total + nbytes))
                if total > peak:
                    peak, timeline.at_peak = total, held.copy()
            elif isinstance(event, Busy):
                host = (host if cluster.is_gpu else now) + event.launches * cluster.launch_seconds
                advance(host, HOST)
                advance(now + event.seconds, event.kind, event.module)
            elif isinstance(event, Posted):
                members, start = self._members_of(event.team), now
                if members[1:]:
                    self._posts[members, event.key][rank] = now
                elif can_overlap(cluster, link := link_of(cluster, event.team)):
                    start = max(now, link_is_free[link.is_within_host])
                    link_is_free[link.is_within_host] = start + event.seconds
                in_flight[event.key] = event, members, start
            elif isinstance(event, Awaited) and event.key in in_flight:
                posted, members, start = in_flight.pop(event.key)
                while members[1:] and len(posts := self._posts[members, event.key]) < len(members):
                    yield
                if members[1:]:
                    advance(start := max(posts.values()), IDLE)
                if can_overlap(cluster, link_of(cluster, posted.team)):
                    timeline.transfers.append(Span(start, start + posted.seconds, posted.kind))
                else:
                    start = now
                advance(start + posted.seconds, COLLECTIVES)

    def _members_of(self, team: tuple[int, ...]) -> tuple[int, ...]:
        """Those that are played. Each of the others is taken to keep pace with one of them."""
        if team not in self._members:
            self._members[team] = tuple(rank for rank in team if rank in self._events)
        return self._members[team]
