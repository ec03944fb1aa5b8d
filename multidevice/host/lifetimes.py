"""Frees each buffer after its last use. A loop frees what it made, step by step, and no other."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.multidevice.host.host_ir import (
    Carry,
    Drain,
    For,
    Free,
    Pause,
    Post,
    Step,
    Take,
    Wait,
    walk,
)
from shardfuse.runtime.scheduling.steps import Launch, LibraryCall


def with_frees(steps: Sequence[Step], kept: Collection[TensorView]) -> tuple[Step, ...]:
    """A collective that is a buffer's last reader may work in it."""
    return _Lifetimes(steps, kept).block(steps, 0)


class _Lifetimes:
    """It goes through the steps from the last."""

    def __init__(self, steps: Sequence[Step], kept: Collection[TensorView]) -> None:
        self._kept = kept
        self._depths: dict[TensorView, int] = {}  # the number of loops that each is made in
        # These may have another name too, or be in flight with no wait that says so.
        self._shared: set[TensorView] = set()
        for scope, step in walk(steps):
            made = step.post.written if isinstance(step, Wait) else getattr(step, "written", ())
            for buffer in made:
                self._depths.setdefault(buffer, len(scope))
            match step:
                case Carry(_, view):
                    self._shared.add(view.buffer)
                case Take(buffer):
                    self._shared.add(buffer)
                case Drain(post, keeps_results=False):
                    self._shared.update(post.buffers)
        self._later_uses: Counter[TensorView] = Counter()

    def block(self, steps: Sequence[Step], depth: int) -> tuple[Step, ...]:
        backwards: list[Step] = []
        computed, computed_at_wait = 0, {}
        for step in reversed(steps):
            buffers = list(dict.fromkeys(step.buffers))
            own = [x for x in buffers if self._depths.get(x, 0) == depth and x not in self._kept]
            if ending := [x for x in own if not self._later_uses[x]]:
                backwards.append(Free(ending))
            computed += isinstance(step, Launch | LibraryCall | Pause | For)
            if isinstance(step, Wait):
                computed_at_wait[step.post.communication.expr] = computed
            elif isinstance(step, Post):
                is_last = own == buffers and self._shared.isdisjoint(buffers)
                is_last &= all(self._later_uses[x] == 1 for x in buffers)  # its own wait
                is_overlapped = computed > computed_at_wait.get(step.communication.expr, -1)
                step = replace(step, may_overwrite=is_last, is_overlapped=is_overlapped)
            elif isinstance(step, For):
                tasks = {n: self.block(step.tasks[n], depth + 1) for n in sorted(step.tasks)[::-1]}
                step = replace(step, tasks=dict(reversed(tasks.items())))
            if not isinstance(step, For):
                self._later_uses.update(buffers)
            backwards.append(step)
        return tuple(reversed(backwards))
