"""The order in which a pipeline's tasks take their microbatches.

Each task has a time for each microbatch, which rises with both. So the order is valid whatever the
program, and the formulas only decide how long stages wait, and how much they hold. With p stages:

    one forward, one backward     F0 F1 F2 B0 F3 B1 B2 B3        a microbatch enters every 2 hops
    interleaved                   p microbatches at a time, through each of a rank's stages in turn
    zero bubble                   F0 F1 B0 F2 B1 W0 F3 B2 W1     stage n's W is n microbatches late
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardfuse.ir.mesh import DeviceMesh


class Slot(NamedTuple):
    hops: int  # between meshes, on the way to the task
    mesh: DeviceMesh | None
    is_weight_gradient: bool


def arrange(
    tasks: Mapping[Slot, bool], count: int
) -> tuple[list[Slot], tuple[tuple[int, int], ...]]:
    """Takes whether each task has a library call. Returns the tasks, and their Loop's order."""
    working = sorted((x for x in tasks if tasks[x]), key=lambda slot: slot.hops)
    visits = Counter(mesh for _, mesh in dict.fromkeys(slot[:2] for slot in working))
    places = {mesh: place for place, mesh in enumerate(visits)}
    stages, turns = len(visits), (max(visits.values(), default=1) + 1) // 2
    interval = 2 if turns == 1 else 1

    def start(slot: Slot) -> tuple[int, bool]:
        delay = interval * places.get(slot.mesh, 0) * slot.is_weight_gradient
        return slot.hops + delay, slot.is_weight_gradient

    def entry(microbatch: int) -> int:
        if turns == 1:
            return interval * microbatch
        group, place = divmod(microbatch, stages)
        return group * stages * turns + place

    slots = sorted(tasks, key=start)
    starts, entries = [start(slot)[0] for slot in slots], list(map(entry, range(count)))
    times = ((a + b, task, step) for task, a in enumerate(starts) for step, b in enumerate(entries))
    return slots, tuple((task, step) for _, task, step in sorted(times))
