"""What a collective costs besides its bytes: communicators, and copies into and out of buffers."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardfuse.multidevice.host.exchange import Exchange
from shardfuse.multidevice.host.staging import Staging
from shardfuse.multidevice.resharding.communication import Pieces
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.multidevice.simulator import simulate
from tests.collectives import numbered, program
from tests.programs import run_on_rank

aten = torch.ops.aten


def test_each_set_of_ranks_is_one_team():
    data = numbered((4, 6))
    there_and_back = [(([0],), ([1],)), (([1],), ([0],)), (([1, 0], 0), ([1, 0],))]
    cases, teams = [program(data, *pair) for pair in there_and_back], []

    def run(communicator):
        post = communicator.post
        communicator.post = lambda call, *x: teams.append(call.team) or post(call, *x)
        for case in cases:
            run_on_rank(case, communicator)

    simulate(2, run)
    assert teams == [(0, 1)] * 6


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        self.count += op in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
        return op(*arguments, **named or {})


EIGHT = list(range(8))
GRID = torch.arange(8).reshape(2, 4)


@pytest.mark.parametrize(
    ("shape", "source", "target", "reduce", "expected"),
    [
        ((3, 16), (EIGHT, 1), (EIGHT,), None, 1),
        ((3, 13), (EIGHT, 1), (EIGHT,), None, 3),  # into a padded slot, and out for the short shard
        ((8, 3, 16), (EIGHT, 0), (EIGHT, 2), "sum", 1),
        ((16, 24), (EIGHT, 0), (EIGHT, 1), None, 1),
        ((4, 8), (GRID, 0, 1), (GRID,), None, 1),
        ((3, 16), ([3, 1, 7, 0, 2, 6, 5, 4], 1), ([3, 1, 7, 0, 2, 6, 5, 4],), None, 2),
        ((16, 3), (EIGHT[::-1], 0), (EIGHT[::-1],), None, 2),
    ],
)
def test_copies_do_not_grow_with_the_team(monkeypatch, shape, source, target, reduce, expected):
    counts, post = [], Exchange.post

    def counted(self, tensor):
        transport_post, launches = self._transport.post, Launches()

        def unseen(function, *arguments):
            """The simulator's own copies do not count."""
            before, result = launches.count, function(*arguments)
            launches.count = before
            return result

        def posted(*arguments):
            wait = unseen(transport_post, *arguments)
            return lambda: unseen(wait)

        self._transport.post = posted
        with launches:
            shard = post(self, tensor)()
        counts.append(launches.count)
        return lambda: shard

    monkeypatch.setattr(Exchange, "post", counted)
    case = program(numbered(shape), source, target, reduce)
    simulate(8, lambda communicator: run_on_rank(case, communicator))
    assert 0 < max(counts) <= expected


def random_region(draw, shape):
    def ranges(size):
        cuts = sorted(draw.sample(range(size + 1), 2 * draw.randint(1, (size + 1) // 2)))
        return tuple(map(range, cuts[::2], cuts[1::2]))

    return Region(tuple(map(ranges, shape)))


def test_staging_agrees_with_indexing():
    draw = random.Random(0)
    for _ in range(200):
        shape = [draw.randint(1, 9) for _ in range(draw.randint(0, 3))]
        regions = [random_region(draw, shape) for _ in range(draw.randint(1, 4))]
        slots = [region.count + draw.randint(0, 2) for region in regions]
        whole = torch.arange(1.0, 2 * torch.Size(shape).numel() + 1).view(*shape[::-1], 2)
        tensor = whole[..., 1].permute(list(reversed(range(len(shape)))))
        buffer = torch.zeros(sum(slots))
        Staging(Pieces(regions, slots), shape).pack(tensor, buffer)
        for region, slot in zip(regions, buffer.split(slots), strict=True):
            index = region.index(tensor.device)
            assert torch.equal(slot[: region.count], tensor[index].flatten())
            assert not slot[region.count :].any()
            unpacked, expected = torch.zeros(shape), torch.zeros(shape)
            Staging(Pieces([region], [len(slot)]), shape).unpack(slot, unpacked)
            expected[index] = tensor[index]
            assert torch.equal(unpacked, expected)
