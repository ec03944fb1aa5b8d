"""Posts each collective early, and waits for it late.

Posts never pass one another, so every rank keeps the one global order. Wherever the waits then
are, a rank only waits for what all its team will post before they wait for anything later.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.host.host_ir import (
    CountRows,
    Drain,
    For,
    Pause,
    Post,
    Step,
    Verdict,
    Wait,
    walk,
)
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall

# A round is the posts between two library calls. A collective in flight holds memory, such as a
# whole gradient, so it is waited for before this many more rounds have begun.
ROUNDS_IN_FLIGHT = 3


def with_waits(steps: Sequence[Step], pauses: bool) -> list[Step]:
    ordered = _Waiter(steps).program(steps)
    if pauses:
        waits = (place for place, step in enumerate(ordered) if isinstance(step, Wait))
        ordered.insert(next(waits, len(ordered)), Pause())
    return ordered


def _posted_early(steps: Sequence[Step]) -> list[Step]:
    """What this rank computed leaves after the last step that uses it. Others have their place."""
    ordered: list[Step] = []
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


def _may_pass(post: Post, earlier: Step) -> bool:
    is_fixed = isinstance(earlier, Post | CountRows | Verdict | For)
    return not is_fixed and set(post.buffers).isdisjoint(earlier.buffers)


class _Waiter:
    """A collective of a loop may outlast its task. The task that reads its result then waits, for
    the same step. One whose result this rank does not read has until it is posted again."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._read = {x for _, step in walk(steps) for x in step.buffers}
        self._open: list[Post] = []  # of earlier tasks

    def program(self, steps: Sequence[Step]) -> list[Step]:
        ordered, left = self._block(steps, 0)
        return [*ordered, *map(Wait, left)]

    def _block(self, steps: Sequence[Step], depth: int) -> tuple[list[Step], list[Post]]:
        """Also returns its own collectives that are still in flight."""
        ordered: list[Step] = []
        in_flight: dict[int, tuple[Post, int]] = {}  # by place, with its round
        rounds, has_called = 0, False
        for place, step in enumerate(_posted_early(steps)):
            if isinstance(step, Post):
                rounds, has_called = rounds + has_called, False
            for post in [x for x in self._open if _depth(x) == depth and _is_needed(x, step)]:
                self._open.remove(post)
                ordered.append(Wait(post))
            for start, (post, posted) in list(in_flight.items()):
                if _is_needed(post, step) or rounds - posted >= ROUNDS_IN_FLIGHT:
                    ordered.append(Wait(in_flight.pop(start)[0]))
            ordered += self._loop(step, depth) if isinstance(step, For) else [step]
            has_called |= isinstance(step, LibraryCall | For)
            if isinstance(step, Post):
                in_flight[place] = step, rounds
        return ordered, [post for post, _ in in_flight.values()]

    def _loop(self, loop: For, depth: int) -> Iterator[Step]:
        tasks: dict[int, tuple[Step, ...]] = {}
        unread: list[Post] = []
        for number, steps in loop.tasks.items():
            ordered, left = self._block(steps, depth + 1)
            for post in left:
                (self._open if post.target in self._read else unread).append(post)
                # The earlier chunk of a gather is needed first, and should not share the link.
                if post.target not in self._read or post.communication.kind is Kind.all_gather:
                    ordered.insert(ordered.index(post), Drain(post, post.target in self._read))
            tasks[number] = tuple(ordered)
        yield replace(loop, tasks=tasks)
        yield from (Drain(post, keeps_results=False) for post in unread)


def _depth(post: Post) -> int:
    return len(post.communication.expr.scope)


def _is_needed(post: Post, step: Step) -> bool:
    written = step.written if isinstance(step, Alloc | Launch) else []
    return post.target in step.buffers or any(x in written for x in post.buffers)
