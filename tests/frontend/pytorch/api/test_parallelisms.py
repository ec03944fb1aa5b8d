"""Overlap, FSDP, pipelines and rings, each as a sharding of an unchanged program."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardfuse as sf
from examples.training import Regressor
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks
from tests.frontend.pytorch.training_step import trained
from tests.schedules import (
    backward_plan,
    live_tensors,
    most_microbatches_live,
    most_remote_blocks,
    outline,
)

P, exhaustive = sf.P, pytest.mark.exhaustive


def seeded(make):
    torch.manual_seed(0)
    return make().double()


def mlp(x, up, down):
    return x + F.linear(F.gelu(F.linear(x, up)), down)


@pytest.mark.parametrize(
    ("overlap", "spec", "expected"),
    [
        (False, P(None, "tp"), "()cc()"),
        ("auto", P(None, "tp"), "()cc()"),
        (2, P(None, "tp"), "()(cc()cc())"),
        (" Ring", P(None, "tp"), "(c)(c)cc(c)(c)"),
        (2, P(), "cc(c())"),
    ],
)
@on_ranks(3)
def test_overlap(overlap, spec, expected):
    mesh, compiled = sf.DeviceMesh(range(3), ["tp"]), sf.compile(mlp, overlap=overlap)
    for tokens in (12, 11, 2):
        wholes = [x.requires_grad_() for x in drawn([2, tokens, 4], [9, 4], [4, 9])]
        specs = (spec, P("tp"), P(None, "tp"))
        shards = [sf.shard(x, mesh, spec) for x, spec in zip(wholes, specs, strict=True)]
        found, wanted = compiled(*shards).full(), mlp(*wholes)
        gradients = [x.full() for x in torch.autograd.grad(found.square().sum(), shards)]
        expected_gradients = torch.autograd.grad(wanted.square().sum(), wholes)
        torch.testing.assert_close([found, *gradients], [wanted, *expected_gradients])
        assert outline(compiled.explain(*shards)) == expected


def gathered_matrices(plan):
    """The most that a rank holds at once."""

    def is_one(x):
        source = x.producer.inputs[0]
        return x.ndim == 2 and x.producer.op.name == "set" and source.producer is None

    return max(sum(is_one(x) for x, _ in live) for live in live_tensors(plan))


@pytest.mark.parametrize("ranks", [4, pytest.param(64, marks=exhaustive)])
def test_fsdp_gathers_one_layer_ahead_and_scatters_gradients(ranks):
    def parallelize(model):
        mesh = sf.DeviceMesh(range(ranks), ["dp"])
        return sf.parallelize(model, mesh, {"*": P("dp", stored="dp")}, in_specs=P("dp"))

    model, batch = seeded(lambda: Regressor(3, 6)), drawn([10, 6], [10, 6])
    for forward, loss in trained(ranks, model, batch, parallelize):
        backward = backward_plan(loss)
        assert gathered_matrices(forward) == gathered_matrices(backward) == 2
        assert kinds(forward) == {"all_gather": 18, "all_reduce": 1}
        assert kinds(backward)["reduce_scatter"] == 18 and not kinds(backward)["all_reduce"]
        # Each layer's elementwise values are made again in its turn, and not all at the start.
        opening = backward.steps[: backward.steps.index(backward.library_calls[0])]
        assert sum(step in backward.kernels for step in opening) <= 2
        is_matrix = [c for c in forward.collectives if c.nbytes == 6 * 24 * 8]
        assert len(is_matrix) == 6 and all(c.is_overlapped for c in is_matrix)


@on_ranks(2)
def test_a_whole_step_gathers_a_stored_weight_again_for_its_backward():
    def step(weights, x):
        def loss(weights):
            y = x
            for weight in weights:
                y = F.linear(y, weight).tanh()
            return y.sum()

        return [w - g for w, g in zip(weights, torch.func.grad(loss)(weights), strict=True)]

    mesh, stored = sf.DeviceMesh([0, 1], ["dp"]), P("dp", stored="dp")
    x, *weights = drawn([64, 4], *[[4, 4]] * 6)
    given = [sf.shard(w, mesh, stored) for w in weights], sf.shard(x, mesh, P("dp"))
    compiled = sf.compile(step, out_specs=stored)
    torch.testing.assert_close([w.full() for w in compiled(*given)], step(weights, x))
    plan = compiled.explain(*given)
    assert gathered_matrices(plan) == 2 and kinds(plan) == {"all_gather": 10, "reduce_scatter": 6}


@pytest.mark.parametrize(
    ("microbatches", "rows"),
    [(5, 14), pytest.param(2, 6, marks=exhaustive), pytest.param(6, 3, marks=exhaustive)],
)
def test_a_pipeline_keeps_no_more_microbatches_than_stages(microbatches, rows):
    def parallelize(model):
        plan = {f"blocks.{n}.*": (P(), sf.DeviceMesh([n])) for n in range(4)}
        parallel = sf.parallelize(model, sf.DeviceMesh(range(4)), plan, microbatches=microbatches)
        held = sum(weight.local.numel() for weight in parallel.parameters())
        assert 4 * held == sum(weight.numel() for weight in model.parameters())
        return parallel

    model, batch = seeded(lambda: Regressor(4, 4)), drawn([rows, 4], [rows, 4])
    for stage, (plan, _) in enumerate(trained(4, model, batch, parallelize)):
        assert most_microbatches_live(plan) <= 4
        assert stage or most_microbatches_live(plan) == min(microbatches, 4)
        # One activation and one gradient cross each boundary, and the loss goes to all.
        assert len(plan.collectives) == 2 * microbatches * (1 + (stage in (1, 2))) + 1
        assert outline(plan).count("c") == 6 * microbatches


@pytest.mark.parametrize("first", [nn.Linear, nn.Embedding])
def test_a_stage_of_one_layer_makes_its_own_gradient(first):
    """The next stage could, as it has the batch too."""

    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().sum()

    def parallelize(model):
        plan = {f"{n}.*": (P(), sf.DeviceMesh([n])) for n in range(2)}
        return sf.parallelize(model, sf.DeviceMesh([0, 1]), plan)

    model = seeded(lambda: Model(first(7, 5), nn.Linear(5, 2)))
    batch = drawn([4, 7]) if first is nn.Linear else [torch.tensor([[1, 6], [1, 0]])]
    for _, loss in trained(2, model, batch, parallelize):
        # The first stage's saved result, and its gradient.
        assert [c.nbytes for c in backward_plan(loss).collectives] == [4 * 5 * 8] * 2


def test_only_activations_cross_stages_in_a_backward_of_its_own():
    def parallelize(model):
        plan = {f"blocks.{n}.*": (P(), sf.DeviceMesh([n])) for n in range(3)}
        return sf.parallelize(model, sf.DeviceMesh(range(3)), plan)

    model, batch = seeded(lambda: Regressor(3, 4)), drawn([7, 4], [7, 4])
    for stage, (_, loss) in enumerate(trained(3, model, batch, parallelize)):
        plan = backward_plan(loss)
        assert {collective.nbytes for collective in plan.collectives} == {7 * 4 * 8}
        assert len(plan.collectives) <= 2 * (1 + (stage == 1)) and len(plan.library_calls) == 4


@on_ranks(2)
def test_another_stages_parameters_move_between_devices_too():
    module = nn.Linear(2, 2, device="meta")
    parallel = sf.parallelize(module, sf.DeviceMesh([1]), {}).to_empty(device="cpu")
    assert all(weight.local.is_cpu for weight in parallel.parameters())


@exhaustive
def test_data_tensor_and_pipeline_parallelism_combine():
    def parallelize(model):
        grid, plan = torch.arange(8).view(2, 2, 2), {}
        for stage, ranks in enumerate(grid):
            mesh = sf.DeviceMesh(ranks, ["dp", "tp"])
            specs = {"up.*": P("tp"), "down.weight": P(None, "tp"), "*": P()}
            plan |= {f"blocks.{stage}.{name}": (spec, mesh) for name, spec in specs.items()}
        mesh = sf.DeviceMesh(grid, ["pp", "dp", "tp"])
        return sf.parallelize(model, mesh, plan, in_specs=P("dp"), microbatches=3)

    model, batch = seeded(lambda: Regressor(2, 6)), drawn([13, 5, 6], [13, 5, 6])
    for rank, (plan, _) in enumerate(trained(8, model, batch, parallelize)):
        found = [(c.kind, *c.mesh_axes) for c in plan.collectives]
        assert found.count(("all_reduce", "tp")) == found.count(("send_recv",)) == 6
        # The gradients are summed once, and on the last stage the loss, which then goes to all.
        assert found.count(("all_reduce", "dp")) == len(found) - 13 == 1 + rank // 4
        assert most_microbatches_live(plan) <= 2


def small_gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 19, "n_positions": 16}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        **sizes, **dropouts, use_cache=False, tie_word_embeddings=False
    )
    return transformers.GPT2LMHeadModel(config)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = small_gpt2()

    def forward(self, tokens, targets):
        return F.cross_entropy(self.model(tokens).logits.flatten(0, 1), targets.flatten())


def token_batch():
    tokens, targets = torch.randint(19, [2, 10, 7], generator=torch.Generator().manual_seed(0))
    return tokens, targets.where(targets > 3, -100)


@exhaustive
def test_a_transformer_in_stages_with_every_other_parallelism():
    """Each stage has data and context parallelism, and keeps its weights in shards."""

    def parallelize(model):
        grid, stored = torch.arange(8).view(2, 2, 2), P("dp", stored="dp")
        first, last = (sf.DeviceMesh(ranks, ["dp", "cp"]) for ranks in grid)
        plan = dict.fromkeys(["*.w[tp]e.*", "*.h.0.*"], (stored, first)) | {"*": (stored, last)}
        mesh = sf.DeviceMesh(grid, ["pp", "dp", "cp"])
        return sf.parallelize(model, mesh, plan, in_specs=P("dp", "cp"), microbatches=2)

    for plan, _ in trained(8, seeded(Language), token_batch(), parallelize):
        assert sum(call.op == "attention_block_backward" for call in plan.library_calls) == 4


@exhaustive
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mean_over_all_targets_does_not_stall_the_pipeline(ranks):
    def parallelize(model):
        first, last = sf.DeviceMesh([0]), sf.DeviceMesh([ranks - 1])
        plan = dict.fromkeys(["*.w[tp]e.*", "*.h.0.*"], (P(), first)) | {"*": (P(), last)}
        return sf.parallelize(model, sf.DeviceMesh(range(ranks)), plan, microbatches=3)

    for plan, _ in trained(ranks, seeded(Language), token_batch(), parallelize):
        assert most_microbatches_live(plan) <= ranks


class TwoResults(Regressor):
    def forward(self, x, y):
        return F.mse_loss(hidden := self.blocks(x), y), hidden


@pytest.mark.parametrize(
    "loss_of", [lambda r: 3 * r[0], lambda r: r[0] + r[1].sum(), lambda r: r[1].square().sum()]
)
def test_any_result_of_a_pipeline_can_be_differentiated(loss_of):
    def parallelize(model):
        plan = {f"blocks.{n}.*": (P(), sf.DeviceMesh([n])) for n in range(2)}
        return sf.parallelize(model, sf.DeviceMesh([0, 1]), plan, microbatches=2)

    trained(2, seeded(lambda: TwoResults(2, 4)), drawn([5, 4], [5, 4]), parallelize, loss_of)


def test_microbatches_that_need_one_another_are_still_right():
    class Centred(Regressor):
        def forward(self, x, y):
            hidden = self.blocks[0](x)
            return F.mse_loss(self.blocks[1](hidden - hidden.mean(0)), y).sqrt()

    def parallelize(model):
        plan = {f"blocks.{n}.*": (P(), sf.DeviceMesh([n])) for n in range(2)}
        return sf.parallelize(model, sf.DeviceMesh([0, 1]), plan, microbatches=4)

    trained(2, seeded(lambda: Centred(2, 4)), drawn([9, 4], [9, 4]), parallelize)


@on_ranks(4)
def test_a_ring_takes_keys_from_a_mesh_of_another_size():
    wholes, spec = [x.requires_grad_() for x in drawn(*[[1, 2, 9, 4]] * 3)], P(None, None, "cp")
    meshes = (sf.DeviceMesh(range(size), ["cp"]) for size in (4, 3, 2))
    shards = [sf.shard(x, mesh, spec) for x, mesh in zip(wholes, meshes, strict=True)]

    def loss(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=True).square().sum()

    gradients = torch.autograd.grad(sf.compile(loss)(*shards), shards)
    expected = torch.autograd.grad(loss(*wholes), wholes)
    torch.testing.assert_close([x.full() for x in gradients], expected)


RINGS = [(4, 16, 16, None), (4, 5, 13, None), (3, 11, 4, torch.bool), (2, 7, 7, torch.float64)]


@pytest.mark.parametrize(
    ("ranks", "queries", "keys", "mask", "causal"),
    [
        *((*ring, causal) for ring in RINGS for causal in (False, True)),
        pytest.param(64, 150, 150, None, True, marks=exhaustive),
    ],
)
def test_attention_over_a_sharded_sequence(ranks, queries, keys, mask, causal, monkeypatch):
    monkeypatch.setenv("SHARDFUSE_TIMEOUT", str(30 * ranks + 60))
    *wholes, gradient, bias = drawn(
        [2, queries, 3], [2, keys, 3], [2, keys, 5], [2, queries, 5], [queries, keys]
    )
    masks = [] if mask is None else [bias > 0.5 if mask is torch.bool else bias]
    both = bias * 0 if mask is None else bias if mask is not torch.bool else masks[0].double().log()
    both = both.where(torch.ones_like(bias).tril() > 0, -math.inf) if causal else both
    expected = F.scaled_dot_product_attention(*(x.requires_grad_() for x in wholes), both)
    expected = [expected, *torch.autograd.grad(expected, wholes, gradient)]

    def run(job):
        mesh = sf.DeviceMesh(range(ranks), ["cp"])
        attend = sf.compile(lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal))
        shards = [sf.shard(x, mesh, P(None, "cp")) for x in wholes]
        output = attend(*shards, *masks)
        found = torch.autograd.grad(output, shards, sf.shard(gradient, mesh, P(None, "cp")))
        torch.testing.assert_close([x.full() for x in (output, *found)], expected)
        if 2 <= job.rank() < ranks - 2:  # the plans of those between differ only in their peers
            return
        forward, backward = attend.explain(*shards, *masks), backward_plan(output)
        assert kinds(forward) == {"send_recv": 2 * (ranks - 1)}
        assert all(collective.is_overlapped for collective in forward.collectives)
        assert set(kinds(backward)) == {"send_recv"}
        assert most_remote_blocks(forward) == most_remote_blocks(backward) == min(2, ranks - 1)

    simulate(ranks, run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(4)
def test_a_ring_beside_sharded_heads_at_a_size_that_tiles(dtype):
    mesh = sf.DeviceMesh([[0, 1], [2, 3]], ["tp", "cp"])
    wholes = drawn(*[[1, 4, 301, 16]] * 3, dtype=dtype)
    attend = sf.compile(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    found = attend(*(sf.shard(x, mesh, P(None, "tp", "cp")) for x in wholes))
    assert found.spec == P(None, "tp", "cp")
    expected = F.scaled_dot_product_attention(*(x.double() for x in wholes), is_causal=True)
    torch.testing.assert_close(found.full(), expected.to(dtype))
