"""Each process goes through a set of strings in its own order, as `in_own_order` does here."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardfuse as sf
from shardfuse import P, ShardfuseError
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.one_device import PAIR, filled, whole
from tests.frontend.pytorch.ranks import captures, drawn, on_ranks
from tests.launchers import launch, succeeded

NAMES = ("depth", "normal", "edges")
PLAN = {"*.0.weight": P("x", None), "*.2.weight": P(None, "x")}
(X,) = drawn([4, 6])


def in_own_order():
    turn = Communicator.instance().rank()
    return NAMES[turn:] + NAMES[:turn]


def mlp():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 6, bias=False))


class Heads(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.trunk = nn.Sequential(mlp(), mlp(), mlp())
        self.heads = nn.ModuleDict({name: mlp() for name in NAMES})
        self.names, self.run = in_own_order(), run

    def each(self, x):
        return {name: self.heads[name](x) for name in self.names}

    def forward(self, x):
        return self.run(self, self.trunk(x))


def joined(model, x):
    found = model.each(x)
    return found["depth"] * found["edges"] - found["normal"]


def after_a_break(model, x):
    y = joined(model, x)
    return y.sin() if y.sum() > 0 else y.cos()


def loss_of(result):
    if isinstance(result, dict):
        return sum(n * result[name].square().sum() for n, name in enumerate(NAMES, 1))
    return result.square().sum()


def compare_steps(model, parallel, x):
    for _ in range(3):
        found, expected = parallel(x), model(x)
        torch.testing.assert_close(found, expected)
        assert not isinstance(found, dict) or tuple(found) == model.names
        loss_of(found).backward()
        loss_of(expected).backward()
    for own, other in zip(parallel.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(whole(own.grad), other.grad)


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (Heads.each, {}),
        (joined, {}),
        (after_a_break, {}),
        (joined, {"recompute": "heads.*"}),
        (joined, {"microbatches": 2}),
        (lambda model, x: checkpoint(joined, model, x, use_reentrant=False), {}),
        (lambda model, x: checkpoint(joined, model, x, use_reentrant=True), {}),
    ],
)
@on_ranks(2)
def test_ranks_that_loop_in_different_orders(run, options):
    model = filled(Heads(run)).double()
    compare_steps(model, sf.parallelize(model, PAIR, PLAN, **options), X)


@on_ranks(4)
def test_replicas_whose_ranks_loop_in_different_orders():
    mesh = sf.DeviceMesh([[0, 3], [1, 2]], ["dp", "x"])  # the ranks 0 and 3 have one order
    model = filled(Heads(joined)).double()
    plan = {"*.0.weight": P("x", "dp"), "*.2.weight": P("dp", "x")}
    compare_steps(model, sf.parallelize(model, mesh, plan, data_parallel="dp"), X)


@on_ranks(2)
def test_check_comes_first():
    model = filled(Heads(joined)).double()
    parallel = sf.parallelize(model, PAIR, PLAN)
    parallel.check(X)
    torch.testing.assert_close(parallel(X), model(X))


@on_ranks(2)
def test_a_dict_of_arguments_in_different_orders():
    wholes = dict(zip(NAMES, drawn(*[[4, 6]] * 3), strict=True))
    shards = {name: sf.shard(x, PAIR, P("x")) * 2 for name, x in wholes.items()}
    totals = sf.compile(lambda given: {name: x.sum(0) for name, x in given.items()})
    found = totals({name: shards[name] for name in in_own_order()})
    assert tuple(found) == in_own_order()
    for name in NAMES:
        torch.testing.assert_close(found[name].full(), 2 * wholes[name].sum(0))


@on_ranks(2)
def test_a_long_list_of_arguments_that_ends_in_different_orders_is_refused():
    first = [sf.shard(x, PAIR, P("x")) for x in drawn(*[[4]] * 8)]
    last = {name: sf.shard(X * n, PAIR, P("x")) for n, name in enumerate(NAMES)}
    totals = sf.compile(lambda given: [x.sum() for x in given])
    with pytest.raises(ShardfuseError, match="shards of different tensors as input 8"):
        totals([*first, *map(last.get, in_own_order())])


@on_ranks(2)
def test_an_order_that_changes_the_result_is_refused():
    def chained(model, x):
        for name in model.names:
            x = model.heads[name](x)
        return x

    model = filled(Heads(chained)).double()
    parallel = sf.parallelize(model, PAIR, PLAN)
    with pytest.raises(ShardfuseError, match="the ranks disagree"):
        parallel(X)
    model.names = parallel.names = NAMES
    torch.testing.assert_close(parallel(X), model(X))


@on_ranks(2)
def test_ranks_that_agree_capture_once():
    model = filled(Heads(joined)).double()
    model.names = NAMES
    compare_steps(model, parallel := sf.parallelize(model, PAIR, PLAN), X)
    assert captures(parallel.forward) == 1


@on_ranks(2)
def test_buffers_registered_in_different_orders():
    model = filled(nn.Linear(6, 6)).double()
    for name in in_own_order():
        model.register_buffer(name, torch.full([2], len(name) + NAMES.index(name) / 2))
    parallel = sf.parallelize(copy.deepcopy(model), PAIR, {})
    for name in NAMES:
        assert torch.equal(getattr(parallel, name).full(), getattr(model, name))


GEMMA = """
import copy, torch, transformers, shardfuse as sf

config = transformers.Gemma3TextConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, head_dim=8,
    num_attention_heads=2, num_key_value_heads=2, sliding_window=3,
    layer_types=["sliding_attention", "full_attention"],
)
torch.manual_seed(0)
model, ids = transformers.Gemma3ForCausalLM(config), torch.randint(32, (2, 5))
parallel = sf.parallelize(model, sf.DeviceMesh([0, 1], ["tp"]), sf.plans.tensor_parallel(model))
for each in (model, parallel):
    each(ids, labels=ids).loss.backward()
for own, other in zip(parallel.parameters(), model.parameters()):
    torch.testing.assert_close(own.grad.full(), other.grad)
print(next(iter(set(config.layer_types))))
"""


@pytest.mark.exhaustive
def test_gemma_on_ranks_with_different_hash_seeds(tmp_path):
    (script := tmp_path / "gemma.py").write_text(GEMMA)
    with_own_seed = (
        "import os, sys; os.environ['PYTHONHASHSEED'] = str(1 + int(os.environ['PMI_RANK'])); "
        "os.execv(sys.executable, [sys.executable, sys.argv[1]])"
    )
    firsts = succeeded(launch("mpirun", 2, "-c", with_own_seed, script))
    assert "sliding_attention" in firsts and "full_attention" in firsts
