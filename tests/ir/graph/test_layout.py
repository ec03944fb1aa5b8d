import random

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.errors import ShardingError
from shardfuse.ir.extent import evaluate, symbol
from shardfuse.ir.graph.layout import Layout, check_sharding, layout_of, set_layout
from shardfuse.ir.tiling import (
    LocalLevel,
    MeshLevel,
    canonical,
    flatten,
    local_length,
    owned_ranges,
    source_position,
    unflatten,
)
from shardfuse.multidevice.execution.sharding import shard_for_rank
from tests.programs import shard

X, Y = ParallelType.mesh_x, ParallelType.mesh_y
LINE, GRID = DeviceMesh(range(4)), DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))


def tensor(*shape):
    return FusionDefinition().define_tensor(shape)


def shards(tv, length):
    return [shard_for_rank(torch.arange(length), tv, rank).tolist() for rank in tv.mesh.ranks]


def test_mesh():
    assert (GRID.size, GRID.shape, GRID.axis_size("tp")) == (4, (2, 2), 2)
    assert str(GRID) == "DeviceMesh{{0 1}{2 3}}" and str(LINE) == "DeviceMesh{0 1 2 3}"
    assert DeviceMesh(torch.arange(4).reshape(2, 2)) == GRID != LINE
    assert GRID.team(2, [X]) == (2, 3) and GRID.team(3, [Y]) == (1, 3)
    assert DeviceMesh(torch.arange(16).reshape(2, 2, 2, 2)).team(0, [ParallelType.mesh_w]) == (0, 8)


@pytest.mark.parametrize("devices", [[], [0, 0], [-1], [[0, 1], [2]], [[[[[0]]]]]])
def test_bad_mesh(devices):
    with pytest.raises(ShardingError, match=r"[mM]esh"):
        DeviceMesh(devices)


@pytest.mark.parametrize("declared", [5, -1])
def test_an_outer_split_cuts_as_chunk_does(declared):
    assert shards(shard(tensor(declared), LINE, 0), 5) == [[0, 1], [2, 3], [4], []]


def test_a_nested_split_cuts_what_the_first_left():
    assert shards(shard(tensor(5), GRID, 0, 0), 5) == [[0, 1], [2], [3], [4]]


def test_splitting_the_outer_piece_is_flat():
    tv = tensor(5).outer_split(0, 4).outer_split(0, 2)
    tv.set_device_mesh(GRID)
    tv.axis(0).parallelize(Y)
    tv.axis(1).parallelize(X)
    assert shards(tv, 5) == [[0, 1], [2, 3], [4], []]


@pytest.mark.parametrize(
    ("transform", "loop", "owners"),
    [
        (lambda tv: tv.inner_split(0, 2), 1, "010101010101"),
        (lambda tv: tv.inner_split(0, 3).inner_split(0, 2), 1, "000111000111"),
        (lambda tv: tv.outer_split(0, 3).outer_split(1, 2), 1, "001100110011"),
        (lambda tv: tv.inner_split(0, 4).outer_split(0, 2), 0, "000000001111"),
        (lambda tv: tv.outer_split(0, 2).reorder({0: 1}), 1, "000000111111"),
    ],
)
def test_patterns(transform, loop, owners):
    tv = transform(tensor(12))
    tv.set_device_mesh(DeviceMesh([0, 1]))
    tv.axis(loop).parallelize(X)
    assert shards(tv, 12) == [[i for i, owner in enumerate(owners) if owner == r] for r in "01"]


def test_equal_shardings_have_equal_layouts():
    in_heads = tensor(768).inner_split(0, 64).outer_split(0, 4)
    unsplit = tensor(4)
    for tv in (in_heads, unsplit):
        tv.set_device_mesh(LINE)
        tv.axis(0).parallelize(X)
    assert layout_of(in_heads) == layout_of(unsplit) == layout_of(shard(tensor(768), LINE, 0))
    assert layout_of(shard(tensor(8), DeviceMesh([0]), 0)).axes == ((),)


def random_levels(rng):
    levels = []
    for axis in rng.sample([X, Y], rng.randint(0, 2)):
        levels += [LocalLevel(rng.randint(1, 9))] * rng.randint(0, 1)
        levels.append(MeshLevel(axis, 2, rng.choice([1, 1, 2, 3])))
    return tuple(levels)


def owned(levels, length, rank):
    return [i for run in owned_ranges(levels, length, GRID.coordinates(rank), {}) for i in run]


@pytest.mark.parametrize("seed", range(4))
def test_the_closed_forms_agree_with_enumeration(seed):
    rng, n, i = random.Random(seed), symbol("n"), symbol("i")
    for _ in range(100):
        levels, length, rank = random_levels(rng), rng.randrange(30), rng.randrange(4)
        at, mine = GRID.coordinates(rank), owned(levels, length, rank)
        assert owned(canonical(levels, length), length, rank) == mine
        assert evaluate(local_length(levels, n, at), {"n": length}) == len(mine)
        formula = source_position(levels, 0, n, at, i)
        assert [evaluate(formula, {"n": length, "i": k}) for k in range(len(mine))] == mine
        tv = tensor(length)
        set_layout(tv, layout := Layout(GRID, (canonical(levels, length),)))
        assert layout_of(tv) == layout


@pytest.mark.parametrize("seed", range(4))
def test_flattening_keeps_each_ranks_elements(seed):
    rng = random.Random(seed)
    for _ in range(200):
        rows, columns, rank = rng.randint(1, 9), rng.randint(1, 9), rng.randrange(4)
        levels = canonical(random_levels(rng), rows * columns)
        if (axes := unflatten(levels, (rows, columns))) is not None:
            box = [
                r * columns + c
                for r in owned(axes[0], rows, rank)
                for c in owned(axes[1], columns, rank)
            ]
            assert box == owned(levels, rows * columns, rank)
            assert flatten(axes, (rows, columns)) == levels


def test_uneven_heads_unflatten_but_cut_heads_do_not():
    heads = canonical((MeshLevel(X, 2, 64),), 9 * 64)
    assert unflatten(heads, (9, 64)) == ((MeshLevel(X, 2),), ())
    assert unflatten((MeshLevel(X, 2),), (9, 64)) is None


@pytest.mark.parametrize(
    ("transform", "loops", "along", "message"),
    [
        (
            lambda tv: tv.outer_split(0, 3),
            [0],
            X,
            r"T0.*3 steps.*4 ranks; use outer_split\(axis, 4",
        ),
        (lambda tv: tv, [0], X, r"T0.*12 steps"),
        (lambda tv: tv.outer_split(0, 4), [0], Y, "T0.*no mesh_y; use mesh_x"),
        (lambda tv: tv.outer_split(1, 4).outer_split(0, 4), [0, 2], X, "T0.*shards two axes"),
        (lambda tv: tv.merge(0, 1).outer_split(0, 4), [0], X, "T0.*comes from a merge"),
    ],
)
def test_a_split_that_does_not_fit(transform, loops, along, message):
    tv = transform(tensor(12, 8))
    tv.set_device_mesh(LINE)
    for loop in loops:
        tv.axis(loop).parallelize(along)
    with pytest.raises(ShardingError, match=message):
        check_sharding(tv)


def test_bad_transforms():
    tv = tensor(12).outer_split(0, 4)
    tv.axis(0).parallelize(X)
    for attempt, message in [
        (lambda: check_sharding(tv), "no mesh; call set_device_mesh"),
        (lambda: tv.split(0, 2), "already parallel"),
        (lambda: tv.split(1, 0), "positive factor"),
        (lambda: tv.axis(2), "no axis 2"),
        (lambda: tv.axis(1).parallelize(ParallelType.block_x), "by hand"),
    ]:
        with pytest.raises(ShardingError, match=message):
            attempt()
