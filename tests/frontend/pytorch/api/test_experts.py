"""Mixtures of experts, each as a sharding of an unchanged program."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardfuse as sf
from shardfuse.errors import InputError
from shardfuse.multidevice.decomposition import routing
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks
from tests.frontend.pytorch.training_step import trained
from tests.schedules import backward_plan

P, exhaustive = sf.P, pytest.mark.exhaustive
LONG = routing.LONGEST_GATHERED_ROUTING + 1


@pytest.fixture(params=[True, pytest.param(False, marks=exhaustive)], ids=["gathered", "sharded"])
def is_gathered(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(routing, "LONGEST_GATHERED_ROUTING", 0)
    return request.param


class Mixture(nn.Module):
    """With `unsorts`, results go back by the inverse permutation, and otherwise by index_add."""

    def __init__(self, bias, unsorts):
        super().__init__()
        self.router, self.unsorts = nn.Linear(4, len(bias)), unsorts
        self.router.bias.data = torch.tensor(bias).float()
        self.up, self.down = (
            nn.Parameter(torch.randn(len(bias), *n) / 2) for n in ((4, 8), (8, 4))
        )

    def forward(self, x, y):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        experts, order = chosen.flatten().sort(stable=True)
        ends = F.one_hot(experts, len(self.up)).sum(0).cumsum(0).int()
        hidden = F.grouped_mm(x[order // 2], self.up, offs=ends).tanh()
        rows = F.grouped_mm(hidden, self.down, offs=ends)
        if self.unsorts:
            mixed = (rows[order.argsort()].view(-1, 2, 4) * weights[..., None]).sum(1)
        else:
            mixed = x.index_add(0, order // 2, rows * weights.flatten()[order, None])
        return F.mse_loss(mixed, y)


@pytest.mark.parametrize("unsorts", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize("bias", [[0] * 8, [-30, -30, 0, 0, 0, 3, 0], [9, 9, 0]])
def test_experts_with_uneven_and_empty_loads(bias, unsorts, is_gathered):
    def parallelize(model):
        mesh = sf.DeviceMesh(range(4), ["ep"])
        return sf.parallelize(model, mesh, {"up": P("ep"), "down": P("ep")}, in_specs=P("ep"))

    torch.manual_seed(0)
    model, batch = Mixture(bias, unsorts), drawn([21, 4], [21, 4], dtype=torch.float32)
    for forward, loss in trained(4, model, batch, parallelize):
        for plan in (forward, backward_plan(loss)):
            assert kinds(plan)["all_to_all"] and not kinds(plan)["reduce_scatter"], plan
            gathers = [c.cause for c in plan.collectives if c.kind == "all_gather"]
            assert all(is_gathered and "for topk" in cause for cause in gathers), plan


@pytest.mark.parametrize("names", [("dp", "ep"), ("ep", "tp")])
def test_experts_beside_another_mesh_axis(names, is_gathered):
    def parallelize(model):
        mesh, tp = sf.DeviceMesh([[0, 1], [2, 3]], names), "tp" if "tp" in names else None
        plan = {"up": P("ep", None, tp), "down": P("ep", tp)}
        return sf.parallelize(model, mesh, plan, in_specs=P("ep" if tp else names))

    torch.manual_seed(0)
    batch = drawn([21, 4], [21, 4], dtype=torch.float32)
    for forward, _ in trained(4, Mixture([0, 1, 0, -9], False), batch, parallelize):
        assert kinds(forward)["all_to_all"] == (3 if is_gathered else 4)


@pytest.mark.parametrize(
    ("shape", "bias"),
    [
        ((2, 2), [0, 1, 0, -9, 0, 0, 2]),
        pytest.param((2, 3), [0] * 12, marks=exhaustive),
        pytest.param((3, 2), [9, -9, 0, 0], marks=exhaustive),
    ],
)
def test_experts_over_two_mesh_axes(shape, bias, is_gathered):
    def parallelize(model):
        mesh, both = (
            sf.DeviceMesh(torch.arange(math.prod(shape)).view(shape), ["a", "b"]),
            ("a", "b"),
        )
        return sf.parallelize(model, mesh, {"up": P(both), "down": P(both)}, in_specs=P(both))

    torch.manual_seed(0)
    model, batch = Mixture(bias, False), drawn([21, 4], [21, 4], dtype=torch.float32)
    for forward, loss in trained(math.prod(shape), model, batch, parallelize):
        for plan in (forward, backward_plan(loss)):
            exchanges = [c.mesh_axes for c in plan.collectives if c.kind == "all_to_all"]
            assert set(exchanges) == {("a", "b")} and not kinds(plan)["reduce_scatter"], plan
            gathers = [c.cause for c in plan.collectives if c.kind == "all_gather"]
            assert all(is_gathered and "for topk" in cause for cause in gathers), plan


@on_ranks(2)
def test_loads_change_from_call_to_call_and_bad_routes_are_refused():
    def experts(x, weights, picks, ends):
        return F.grouped_mm(x[picks], weights, offs=ends)

    mesh, compiled = sf.DeviceMesh([0, 1], ["ep"]), sf.compile(experts)
    wholes = drawn([5, 4], [2, 4, 4], dtype=torch.float32)
    shards, picks = [sf.shard(x, mesh, P("ep")) for x in wholes], torch.tensor([4, 0, 0, 3, 1, 2])
    for first in (0, 6, 2, 2, 5):
        ends = torch.tensor([first, 6]).int()
        found = compiled(*shards, picks, ends).full()
        torch.testing.assert_close(found, experts(*wholes, picks, ends))
    with pytest.raises(InputError, match="rising from 0 to at most 6"):
        compiled(*shards, picks, ends + 1)
    with pytest.raises(InputError, match="out of range"):
        compiled(*shards, picks + 1, ends)


def sorted_by_expert(x, weights, chosen):
    ids, order = chosen.sort(stable=True)
    ends = torch.histc(ids.double(), len(weights), 0, len(weights) - 1).cumsum(0).int()
    rows = F.grouped_mm(x[order], weights, offs=ends)
    return rows[order.argsort()], ids, order


@on_ranks(2)
def test_a_long_routing_is_never_gathered():
    mesh, compiled = sf.DeviceMesh([1, 0], ["ep"]), sf.compile(sorted_by_expert)
    for tokens in (7, LONG, 2 * LONG):
        chosen = torch.randint(5, [tokens], generator=torch.Generator().manual_seed(tokens))
        wholes = *drawn([tokens, 4], [5, 4, 4], dtype=torch.float32), chosen
        shards = [sf.shard(x, mesh, P("ep")) for x in wholes]
        found = [x.full() for x in compiled(*shards)]
        torch.testing.assert_close(found, list(sorted_by_expert(*wholes)))
        assert bool(kinds(compiled.explain(*shards))["all_gather"]) == (tokens < LONG)


@exhaustive
@pytest.mark.parametrize("ranks", [[2, 0, 1], [[3, 1], [0, 2]], range(8)])
@pytest.mark.parametrize("tokens", [2, 5, 33])
@pytest.mark.parametrize(("low", "high"), [(0, 6), (5, 6), (0, 2)])
def test_sorts_across_ranks(ranks, tokens, low, high, monkeypatch):
    monkeypatch.setattr(routing, "LONGEST_GATHERED_ROUTING", 0)
    grid = torch.tensor(ranks)
    names, chosen = ("a", "b")[: grid.ndim], torch.randint(low, high, [tokens], dtype=torch.int32)
    wholes = *drawn([tokens, 4], [6, 4, 4], dtype=torch.float32), chosen

    def run(job):
        mesh, compiled = sf.DeviceMesh(grid, names), sf.compile(sorted_by_expert)
        for tokens_over in (names, names[:1], names[::-1]):
            specs = P(tokens_over), P(names), P(tokens_over)
            shards = [sf.shard(x, mesh, spec) for x, spec in zip(wholes, specs, strict=True)]
            found = [x.full() for x in compiled(*shards)]
            torch.testing.assert_close(found, list(sorted_by_expert(*wholes)))
            assert "routed_sort" in str(compiled.explain(*shards))

    simulate(grid.numel(), run)


@on_ranks(2)
def test_a_bad_route_in_one_ranks_shard_is_refused_by_all():
    mesh = sf.DeviceMesh([0, 1], ["ep"])
    compiled = sf.compile(
        lambda x, weights, picks, ends: F.grouped_mm(x[picks], weights, offs=ends)
    )
    shards = [sf.shard(x, mesh, P("ep")) for x in drawn([5, 4], [2, 4, 4], dtype=torch.float32)]
    picks, ends = torch.arange(LONG) % 5, torch.tensor([9, LONG]).int()
    picks[-1] = 5
    with pytest.raises(InputError, match="out of range"):
        compiled(*shards, sf.shard(picks, mesh, P("ep")), ends)
    assert not kinds(compiled.explain(*shards, sf.shard(picks, mesh, P("ep")), ends))["all_gather"]


@exhaustive
def test_a_mixtral_over_two_mesh_axes_gathers_no_routing():
    config = transformers.MixtralConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, experts_implementation="grouped_mm",
    )  # fmt: skip
    torch.manual_seed(0)
    model, tokens = transformers.MixtralForCausalLM(config), torch.randint(32, (LONG // 50, 32))

    def parallelize(model):
        mesh, both = sf.DeviceMesh([[0, 1], [2, 3]], ["dp", "ep"]), P(("dp", "ep"))
        return sf.parallelize(model, mesh, {"*.experts.*": both}, in_specs=both)

    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    for forward, loss in trained(4, model, batch, parallelize, lambda result: result.loss):
        for plan in (forward, backward_plan(loss)):
            in_experts = {c.kind for c in plan.collectives if "moe.py" in c.cause}
            assert "all_to_all" in in_experts and "all_gather" not in in_experts, plan


@on_ranks(1)
def test_the_gradients_of_float32_experts_lie_in_memory_as_their_weights_do():
    config = transformers.MixtralConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, experts_implementation="grouped_mm",
    )  # fmt: skip
    model, tokens = transformers.MixtralForCausalLM(config), torch.randint(32, (2, 8))
    parallel = sf.parallelize(model, sf.DeviceMesh([0]), {})
    for own in (parallel, model):
        own(tokens, labels=tokens, use_cache=False).loss.backward()
    for ours, theirs in zip(parallel.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.local, theirs.grad, check_stride=True)
