"""Every block layout of a 3-D tensor on a 2 x 2 mesh, to every other.

What a move needs is worked out here from sets of elements, with no help from the planner.
"""

import itertools

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from tests.programs import Program
from tests.traffic import traffic

X, Y = ParallelType.mesh_x, ParallelType.mesh_y
RANKS = range(4)
# Each is the cuts in order. Two on one axis nest, either way round.
LAYOUTS = [
    *(((Y, y), (X, x)) for y, x in itertools.product([None, 0, 1, 2], repeat=2)),
    *(((X, axis), (Y, axis)) for axis in range(3)),
]
TEAMS = [[(0, 1), (2, 3)], [(0, 2), (1, 3)], [(0, 1, 2, 3)]]


def name(layout):
    return "".join(f"{along.name[-1]}{axis}" for along, axis in layout if axis is not None) or "r"


def move(shape, source, target):
    data = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape)
        fd.add_output(y := fd.ops.set(x))
    for tensor, layout in ((x, source), (y, target)):
        tensor.set_device_mesh(DeviceMesh([[0, 1], [2, 3]]))
        rest = tensor.get_loop_domain()
        for along, axis in layout:
            if axis is not None:
                at = tensor.get_loop_domain().index(rest[axis])
                tensor.outer_split(at, 2).axis(at).parallelize(along)
                rest[axis] = tensor.axis(at + 1)
    return Program(fd, [data], [data])


def elements(data, layout, rank):
    for along, axis in layout:
        if axis is not None:
            data = data.chunk(2, axis)[rank % 2 if along is X else rank // 2]
    return set(data.flatten().tolist())


def standard_collective(held, wanted):
    def gathers(team):
        everything = [element for rank in team for element in held[rank]]
        return all(sorted(everything) == sorted(wanted[rank]) for rank in team)

    def exchanges(team):
        is_dealt = sorted(e for r in team for e in held[r]) == sorted(
            e for r in team for e in wanted[r]
        )
        pairs = itertools.product(team, repeat=2)
        return is_dealt and all(
            len(held[a] & wanted[b]) * len(team) == len(held[a]) for a, b in pairs
        )

    for kind, does_it in (("all_gather", gathers), ("all_to_all", exchanges)):
        if any(all(map(does_it, teams)) for teams in TEAMS):
            return kind
    return None


@pytest.mark.parametrize("source", LAYOUTS, ids=name)
def test_a_rank_receives_only_what_it_lacks(source):
    for target in LAYOUTS:
        case = move((4, 8, 4), source, target)
        held, wanted = (
            [elements(*case.inputs, side, r) for r in RANKS] for side in (source, target)
        )
        kind = standard_collective(held, wanted)
        for rank, calls in enumerate(traffic(case, 4)):
            assert sum(n for _, n in calls) == 4 * len(wanted[rank] - held[rank]), name(target)
            assert len(calls) == any(map(set.difference, wanted, held)), name(target)
            assert kind is None or calls[0][0] == kind, name(target)


@pytest.mark.parametrize(
    "source",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * bool(n % 6)) for n, x in enumerate(LAYOUTS)],
    ids=name,
)
def test_uneven_and_empty_shards(source):
    for target in LAYOUTS:
        assert all(len(calls) <= 1 for calls in traffic(move((5, 2, 7), source, target), 4))
