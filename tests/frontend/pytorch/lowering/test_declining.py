"""A rule leaves an op to torch only by declining it."""

import pytest
import torch

import shardfuse as sf
from shardfuse.errors import DefinitionError
from shardfuse.frontend.pytorch.lowering import torch_calls
from shardfuse.frontend.pytorch.lowering.rules import RULES

BYTES, FLAGS = torch.tensor([0, 7, 255], dtype=torch.uint8), torch.tensor([True, False, False])
INDEX, ONE = torch.tensor([2, 0, 2]), torch.tensor(1.5)
DECLINED = {
    "a number that wraps": (lambda x: x + -1, BYTES),
    "a comparison that wraps": (lambda x: x == -1, BYTES),
    "a fill that wraps": (lambda x: torch.full_like(x, -1), BYTES),
    "a number past Int": (lambda x: x * 2**63, ONE),
    "decimals": (lambda x: x.round(decimals=1), ONE),
    "a complex variance": (torch.var, BYTES * 1j),
    "a sum of bools": (lambda x, i: x.scatter_add(0, i, x), FLAGS, INDEX),
    "bools put together": (lambda x, i: x.index_put((i,), x, accumulate=True), FLAGS, INDEX),
    "a 0-d sort": (lambda x: x.sort().values, ONE),
    "a 0-d top": (lambda x: x.topk(1).values, ONE),
    "a 0-d table": (lambda x, i: x.index_select(0, i), ONE, torch.tensor(0)),
    "a 0-d index": (lambda x, i: x.gather(0, i), BYTES, torch.tensor(1)),
    "an empty index": (lambda x, i: x.gather(0, i), torch.ones(2, 2), INDEX[:0]),
    "a narrower view": (lambda x: x.view(torch.int8) * 2, INDEX),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_our_op_does_not_take_runs_through_torch(name):
    function, *given = DECLINED[name]
    compiled = sf.compile(function)
    torch.testing.assert_close(compiled(*given), function(*given))
    assert any(call.op.startswith("aten.") for call in compiled.explain(*given).library_calls)


def test_an_op_with_no_factor_rule_warns(monkeypatch):
    monkeypatch.setattr(torch_calls, "_WARNED_OF", set())
    with pytest.warns(UserWarning, match="has no generated kernel"):
        sf.compile(torch.var)(BYTES * 1j)


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        (lambda at, x: at.ops.sum(x, [5]), "there is no axis 5"),
        (lambda at, x: at.ops.bitwise_not(x), "it does not take"),
    ],
)
def test_a_bug_in_a_rule_is_an_error(bug, complaint, monkeypatch):
    monkeypatch.setitem(RULES, "exp", bug)
    with pytest.raises(DefinitionError, match=complaint):
        sf.compile(lambda x: x.exp())(torch.ones(3))
