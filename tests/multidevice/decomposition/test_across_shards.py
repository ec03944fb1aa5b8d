"""Many sharded updates of a small table are added up where they lie."""

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse import P, Split
from shardfuse.errors import InputError
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks

GRID = sf.DeviceMesh([[0, 1], [2, 3]], ["x", "y"])


def indices(*shape, below):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [11, 24])
@pytest.mark.parametrize(
    ("of_table", "of_updates"),
    [
        (P(), P(None, "x")),
        (P(None, "x"), P(None, "x")),
        (P(None, ("y", "x")), P(None, "x")),
        (P(None, ("x", "y")), P(None, "x")),
        (P("y"), P("y", Split("x", block=2))),
        (P("x"), P(None, ("x", "y"))),
    ],
    ids=str,
)
@on_ranks(4)
def test_no_update_is_gathered(of_table, of_updates, count):
    (table, updates), places = drawn([3, 5], [3, count]), indices(3, count, below=5)
    given = (table, of_table), (places, of_updates), (updates, of_updates)
    sharded = [sf.shard(x, GRID, spec) for x, spec in given]
    add = sf.compile(lambda a, b, c: a.scatter_add(1, b, c), out_specs=of_table)
    torch.testing.assert_close(add(*sharded).full(), table.scatter_add(1, places, updates))
    moved = [x.nbytes for x in add.explain(*sharded).collectives if "for scatter_add" in x.cause]
    assert max(moved) <= table.nbytes


@on_ranks(2)
def test_few_updates_are_gathered_and_a_bad_index_is_refused_either_way():
    mesh, add = sf.DeviceMesh([0, 1], ["x"]), sf.compile(lambda a, b, c: a.index_add(0, b, c))
    for count, kind in [(4, "all_gather"), (40, "all_reduce"), (6, "all_gather")]:
        (table, rows), places = drawn([8, 3], [count, 3]), indices(count, below=8)
        given = [table, *(sf.shard(x, mesh, P("x")) for x in (places, rows))]
        torch.testing.assert_close(add(*given).full(), table.index_add(0, places, rows))
        assert set(kinds(add.explain(*given))) == {kind}
        places[-1] = 8
        with pytest.raises(InputError, match="out of range"):
            add(table, sf.shard(places, mesh, P("x")), given[2])


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("spec", [P(), P("x", stored="x"), P("y"), P(None, "y")], ids=str)
@on_ranks(4)
def test_an_embeddings_gradient_moves_no_more_than_its_table(spec, microbatches):
    def loss(table, tokens):
        return F.embedding(tokens, table, padding_idx=1).sin().mean()

    (table,), tokens = drawn([6, 4]), indices(8, 9, below=6)
    given = sf.shard(table, GRID, spec).requires_grad_(), sf.shard(tokens, GRID, P("x"))
    compiled = sf.compile(loss, microbatches=microbatches)
    compiled(*given).backward()
    loss(table.requires_grad_(), tokens).backward()
    torch.testing.assert_close(given[0].grad.full(), table.grad)
    if microbatches == 1:
        assert max(x.nbytes for x in compiled.explain(*given).backward.collectives) <= table.nbytes
