"""Places a program's handoffs: as late as it can take an input, and as early as it can let go."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.multidevice.host.host_ir import Carry, Fetch, For, Free, Handoff, Post, Step, walk
from shardfuse.runtime.scheduling.steps import LibraryCall

Fetches = Mapping[TensorView, Fetch]


def with_handoffs(steps: list[Step], handoffs: Sequence[Handoff]) -> list[Step]:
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


def only_in_microbatches(steps: Sequence[Step], fetches: Sequence[Fetch]) -> Fetches:
    """Those whose buffers nothing needs between two tasks of a pipeline."""
    lasting = [step for step in steps if not _is_pipeline(step)]
    lasting += (step for _, step in walk(steps) if isinstance(step, Post | Carry))
    held = {buffer for step in lasting for buffer in step.buffers}
    return {fetch.buffer: fetch for fetch in fetches if fetch.buffer not in held}


def with_fetches_in_tasks(steps: Sequence[Step], fetches: Fetches) -> list[Step]:
    return [
        replace(step, tasks={n: _fetching(own, fetches) for n, own in step.tasks.items()})
        if isinstance(step, For) and _is_pipeline(step)
        else step
        for step in steps
    ]


def _is_pipeline(step: Step) -> bool:
    return isinstance(step, For) and step.loop.is_pipeline


def _fetching(steps: Sequence[Step], fetches: Fetches) -> tuple[Step, ...]:
    """Uses share a fetch unless another weight's product lies between them."""
    before: dict[int, list[Step]] = defaultdict(list)
    latest: dict[TensorView, tuple[int, int]] = {}  # the last use, and the products up to it
    products = 0
    for place, step in enumerate(steps):
        used = [buffer for buffer in dict.fromkeys(step.buffers) if buffer in fetches]
        for buffer in used:
            last, then = latest.get(buffer, (None, -1))
            if then < products:
                before[place].append(fetches[buffer])
                if last is not None:
                    before[last + 1].insert(0, Free([buffer]))
        products += bool(used) and isinstance(step, LibraryCall | For)
        latest |= dict.fromkeys(used, (place, products))
    for buffer, (last, _) in latest.items():
        before[last + 1].insert(0, Free([buffer]))
    merged = [x for place, step in enumerate(steps) for x in (*before[place], step)]
    return (*merged, *before[len(steps)])
