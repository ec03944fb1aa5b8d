"""Posts each collective early, waits for it late, and frees each buffer after its last use.

Posts never pass one another, so every rank keeps the one global order. Wherever the waits then
are, a rank only waits for what all its team will post before they wait for anything later.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.host.host_ir import (
    CountRows,
    Fetch,
    Free,
    Handoff,
    Pause,
    Post,
    Step,
    Verdict,
    Wait,
)
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall

Work = Alloc | Launch | LibraryCall | Post | CountRows | Verdict

# A round is the posts between two library calls. A collective in flight holds memory, such as a
# whole gradient, so it is waited for before this many more rounds have begun.
ROUNDS_IN_FLIGHT = 3


def with_waits_and_frees(
    steps: Sequence[Work], kept: set[TensorView], handoffs: Sequence[Handoff], pauses: bool
) -> tuple[Step, ...]:
    ordered = _with_handoffs(list(_with_waits(_posted_early(steps))), handoffs)
    if pauses:
        waits = (place for place, step in enumerate(ordered) if isinstance(step, Wait))
        ordered.insert(next(waits, len(ordered)), Pause())
    return _with_frees(ordered, kept)


def _posted_early(steps: Sequence[Work]) -> list[Work]:
    """What this rank computed leaves after the last step that uses it. Others have their place."""
    ordered: list[Work] = []
    computed: set[TensorView] = set()
    for step in steps:
        place = len(ordered)
        if isinstance(step, Alloc | LibraryCall):
            computed.update(step.written)
        elif isinstance(step, Post) and not computed.isdisjoint(step.buffers):
            while not step.communication.is_streamed and _may_pass(step, ordered[place - 1]):
                place -= 1
        ordered.insert(place, step)
    return ordered


def _may_pass(post: Post, earlier: Work) -> bool:
    is_fixed = isinstance(earlier, Post | CountRows | Verdict)
    return not is_fixed and set(post.buffers).isdisjoint(earlier.buffers)


def _with_waits(steps: Sequence[Work]) -> Iterator[Step]:
    in_flight: dict[int, tuple[Post, int]] = {}  # by place, with its round
    rounds, has_called = 0, False
    for place, step in enumerate(steps):
        if isinstance(step, Post):
            rounds, has_called = rounds + has_called, False
        written = step.written if isinstance(step, Alloc | Launch) else []
        for start, (post, posted) in list(in_flight.items()):
            is_needed = post.target in step.buffers or any(x in written for x in post.buffers)
            # A stage lets go of one microbatch before it takes in another.
            makes_room = post.target is None and isinstance(step, Post) and step.source is None
            is_needed |= isinstance(step, Post) and _is_next_chunk(step, post)
            if is_needed or rounds - posted >= (1 if makes_room else ROUNDS_IN_FLIGHT):
                yield Wait(in_flight.pop(start)[0])
        yield step
        has_called |= isinstance(step, LibraryCall)
        if isinstance(step, Post):
            in_flight[place] = step, rounds
    yield from (Wait(post) for post, _ in in_flight.values())


def _is_next_chunk(post: Post, earlier: Post) -> bool:
    """The earlier chunk of a gather is needed first, and should not have to share the link."""
    ours, theirs = post.communication, earlier.communication
    is_gather = ours.kind is theirs.kind is Kind.all_gather and ours.team == theirs.team
    is_streamed = ours.is_streamed and theirs.is_streamed
    return is_gather and is_streamed and ours.target.streams != theirs.target.streams


def _with_handoffs(steps: list[Step], handoffs: Sequence[Handoff]) -> list[Step]:
    """A fetch comes just before its buffer's first use, and the others after the last."""
    if not handoffs:
        return steps
    uses = [(buffer, place) for place, step in enumerate(steps) for buffer in step.buffers]
    first, last = dict(reversed(uses)), dict(uses)
    before: dict[int, list[Step]] = defaultdict(list)
    for parting in (x for x in handoffs if not isinstance(x, Fetch)):
        ends = (last[buffer] + 1 for buffer in parting.buffers if buffer in last)
        before[next(ends, len(steps))].append(parting)
    for fetch in (x for x in handoffs if isinstance(x, Fetch) and x.buffer in first):
        before[first[fetch.buffer]].append(fetch)
    merged = [x for place, step in enumerate(steps) for x in (*before[place], step)]
    return merged + before[len(steps)]


def _with_frees(steps: Sequence[Step], kept: set[TensorView]) -> tuple[Step, ...]:
    """A collective that is a buffer's last reader may work in it."""
    backwards: list[Step] = []
    computed, computed_at_wait = 0, {}
    later_uses: dict[TensorView, int] = defaultdict(int)
    for step in reversed(steps):
        buffers = list(dict.fromkeys(step.buffers))
        if ending := [x for x in buffers if not later_uses[x] and x not in kept]:
            backwards.append(Free(ending))
        computed += isinstance(step, Launch | LibraryCall | Pause)
        if isinstance(step, Wait):
            computed_at_wait[id(step.post)] = computed
        elif isinstance(step, Post):
            is_last = all(later_uses[x] == 1 and x not in kept for x in buffers)  # its own wait
            is_overlapped = computed > computed_at_wait[id(step)]
            step = replace(step, may_overwrite=is_last, is_overlapped=is_overlapped)
        for buffer in buffers:
            later_uses[buffer] += 1
        backwards.append(step)
    return tuple(reversed(backwards))
