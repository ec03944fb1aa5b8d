"""Microbatches and rings are loops, and the schedules that are built on them."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import shardfuse as sf
from benchmarks import schedules
from examples.training import Regressor
from shardfuse.errors import OptionError
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.multidevice.host.emit import EmittedProgram
from shardfuse.multidevice.host.host_ir import Take, walk
from shardfuse.multidevice.host.projection import project
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.multidevice.scheduling.phases import in_their_order, phases
from shardfuse.multidevice.simulator import simulate
from shardfuse.segmenter import SegmentCandidateFinder, SegmentCandidateFinderOptions
from tests.frontend.pytorch.api.test_parallelisms import seeded
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks
from tests.frontend.pytorch.training_step import trained
from tests.schedules import backward_plan, most_microbatches_live

P, exhaustive = sf.P, pytest.mark.exhaustive
SCHEDULES = schedules.formulas(4, 8)


def emitted_lines(plan):
    return len(EmittedProgram(plan._program).source.splitlines())


def staged(model, ranks, **options):
    """Layer n is on rank n, counting round."""
    plan = {f"blocks.{n}.*": (P(), sf.DeviceMesh([n % ranks])) for n in range(len(model.blocks))}
    return sf.parallelize(model, sf.DeviceMesh(range(ranks)), plan, **options)


def test_more_microbatches_make_no_longer_a_program():
    with dry_run(1, 3, print):
        batch = torch.ones(128, 4), torch.ones(128, 4)
        few, many = (staged(Regressor(3, 4), 3, microbatches=n).explain(*batch) for n in (4, 64))
    assert emitted_lines(few) == emitted_lines(many)
    assert len(str(few).splitlines()) == len(str(many).splitlines())
    assert "64 steps of t1" in str(many) and "64 steps of t1" in many.html()
    assert len(many.library_calls) == 16 * len(few.library_calls) == 6 * 64
    assert f"{len(many.kernels)} kernels, 384 library calls, 257 collectives" in str(many)
    steps = [c.cause.split("step ")[1].split()[0] for c in many.collectives if "step " in c.cause]
    assert Counter(steps) == dict.fromkeys(map(str, range(64)), 4)


def test_more_ranks_make_no_longer_a_ring():
    def plans(ranks):
        with dry_run(1, ranks, print):
            mesh, spec = sf.DeviceMesh(range(ranks), ["cp"]), P(None, "cp")
            heads = [sf.shard(torch.ones(1, 128, 4), mesh, spec).requires_grad_() for _ in range(3)]
            plan = sf.compile(F.scaled_dot_product_attention).explain(*heads)
            return plan, plan.backward

    for few, many in zip(plans(4), plans(64), strict=True):
        assert emitted_lines(few) == emitted_lines(many)
        assert len(many.library_calls) == 64


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_is_idle_as_its_formula_says(name):
    options, formula = SCHEDULES[name]
    assert schedules.idle_share(schedules.pipeline_plans(4, 8, **options)) == pytest.approx(formula)


@exhaustive
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 3), (3, 2), (5, 7), (16, 17), (64, 64)])
def test_a_schedule_runs_to_its_end(name, ranks, microbatches, monkeypatch):
    """The simulator would report a deadlock under NCCL's order of matching."""
    monkeypatch.setenv("SHARDFUSE_TIMEOUT", "900")  # the ranks take turns to plan
    options = dict(SCHEDULES[name][0])
    x, *weights = drawn([2 * microbatches, 3], *[[3, 3]] * ranks * options.pop("turns", 1))
    expected = schedules.chain(x, *(weight.requires_grad_() for weight in weights))
    gradients = torch.autograd.grad(expected, weights)

    def run(job):
        shards = [sf.shard(x, sf.DeviceMesh([n % ranks]), P()) for n, x in enumerate(weights)]
        shards = list(map(torch.nn.Parameter, shards))
        loss = sf.compile(schedules.chain, microbatches=microbatches, **options)(x, *shards)
        found = torch.autograd.grad(loss, shards)[job.rank() :: ranks]
        torch.testing.assert_close([x.local for x in found], gradients[job.rank() :: ranks])

    simulate(ranks, run)


@exhaustive
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_on_64_ranks_has_no_deadlock(name):
    """One plan is projected onto each rank, as 64 simulated ones would each make it for itself."""
    options, formula = schedules.formulas(64, 128)[name]
    with dry_run(0, 64, print):
        plan = schedules.pipeline_plan(64, 128, **options)
    fusion, rules = plan._fusion, SegmentCandidateFinderOptions(only_segment_resharding_exprs=True)
    order = {"phases": phases(fusion, ()), "ordered": in_their_order(fusion, ())}
    segmented = SegmentCandidateFinder.segment(fusion, options=rules, **order)
    given = [None] * len(fusion.inputs()), PlanOptions(), rules, None
    programs = (project(segmented, rank, *given, verify=True) for rank in range(64))
    plans = [replace(plan, _program=program) for program in programs]
    assert schedules.idle_share(plans) == pytest.approx(formula)


@pytest.mark.parametrize(("layers", "schedule"), [(4, "1F1B"), (4, "zero-bubble")])
def test_stages_that_share_a_rank_match_one_device(layers, schedule):
    model, batch = seeded(lambda: Regressor(layers, 4)), drawn([13, 4], [13, 4])
    trained(2, model, batch, lambda model: staged(model, 2, microbatches=5, schedule=schedule))


def test_zero_bubble_holds_no_more_microbatches_than_stages():
    for rank in range(3):
        with dry_run(rank, 3, print):
            model = staged(Regressor(3, 4), 3, microbatches=8, schedule="zero_bubble")
            plan = model.explain(torch.ones(16, 4), torch.ones(16, 4))
        assert most_microbatches_live(plan) <= 3 + (rank > 0)  # one is on its way in


def test_a_wrong_schedule_is_refused():
    with pytest.raises(OptionError, match="'1f1b' or 'zero_bubble'"):
        sf.compile(torch.neg, schedule="gpipe")


def test_fsdp_scatters_each_microbatchs_gradients():
    def parallelize(model):
        mesh, stored = sf.DeviceMesh([0, 1], ["dp"]), P("dp", stored="dp")
        return sf.parallelize(model, mesh, {"*": stored}, in_specs=P("dp"), microbatches=3)

    model, batch = seeded(lambda: Regressor(4, 4)), drawn([14, 4], [14, 4])
    for plan, _ in trained(2, model, batch, parallelize):
        assert kinds(plan)["reduce_scatter"] == 3 * len(list(model.parameters()))
        totals = (step.buffer for _, step in walk(plan._program.steps) if isinstance(step, Take))
        elements = sum(math.prod(total.extents) for total in totals)
        assert elements == sum(x.numel() for x in model.parameters()) // 2 + 1  # and the loss


def test_a_batch_norm_between_stages_sees_the_whole_batch():
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x).tanh().sum()

    def parallelize(model):
        plan = {"0.*": (P(), sf.DeviceMesh([0])), "*": (P(), sf.DeviceMesh([1]))}
        return sf.parallelize(model, sf.DeviceMesh([0, 1]), plan, microbatches=3)

    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    trained(2, seeded(lambda: Model(*layers)), drawn([8, 3]), parallelize)


def test_a_causal_ring_is_balanced_and_its_backward_goes_round_once():
    forward, backward = schedules.ring_plans(8, 256, dropout=0.1)
    assert schedules.imbalance(forward) < 1.05 and schedules.imbalance(backward) < 1.05
    assert Counter(call.op for call in backward[0].library_calls) == {"attention_block_backward": 8}


@pytest.mark.parametrize(
    ("ranks", "queries", "keys", "has_mask", "dropout"),
    [
        (5, 259, 259, True, 0.25),
        pytest.param(2, 256, 256, False, 0.0, marks=exhaustive),
        pytest.param(3, 300, 257, True, 0.0, marks=exhaustive),
        pytest.param(4, 258, 311, False, 0.5, marks=exhaustive),
        pytest.param(64, 300, 300, False, 0.0, marks=exhaustive),
    ],
)
def test_a_ring_in_stripes_matches_one_device(ranks, queries, keys, has_mask, dropout, monkeypatch):
    monkeypatch.setenv("SHARDFUSE_TIMEOUT", "600")
    *wholes, gradient, bias = drawn(
        [2, queries, 3], [2, keys, 3], [2, keys, 5], [2, queries, 5], [queries, keys]
    )
    hidden = bias.where(torch.ones_like(bias).tril() > 0, -math.inf)

    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, mask is not hidden)

    def results(attend, heads, mask, gradient):
        torch.manual_seed(0)
        output = attend(*(x.requires_grad_() for x in heads), mask)
        return [output, *torch.autograd.grad(output, heads, gradient)]

    mask = bias if has_mask else None
    if dropout:  # torch's own draws are others
        expected = results(sf.compile(attend), wholes, mask, gradient)
    else:
        expected = results(attend, wholes, hidden if has_mask else None, gradient)

    def run(job):
        mesh = sf.DeviceMesh(range(ranks), ["cp"])
        *heads, own = (sf.shard(x.detach(), mesh, P(None, "cp")) for x in (*wholes, gradient))
        found = results(sf.compile(attend), heads, mask, own)
        torch.testing.assert_close([x.full() for x in found], expected)
        assert found[0].spec == P(None, "cp") and kinds(backward_plan(found[0]))["all_to_all"]

    simulate(ranks, run)


@on_ranks(2)
def test_a_loop_leaves_its_inputs_as_they_were_and_updates_after_it():
    def step(x, weight, total):
        total.add_(weight.sum())
        return F.linear(x + total, weight).sum(0)

    mesh = sf.DeviceMesh([0, 1], ["x"])
    x, weight, total = drawn([6, 4], [2, 4], [4])
    own, shards = total.clone(), [sf.shard(x, mesh, P(None, "x")), sf.shard(weight, mesh, P("x"))]
    compiled = sf.compile(step, microbatches=3, overlap="ring")
    for _ in range(2):
        torch.testing.assert_close(compiled(*shards, own).full(), step(x, weight, total))
    torch.testing.assert_close([own, *(shard.full() for shard in shards)], [total, x, weight])


def test_a_residual_follows_its_layers_through_many_stages():
    """In halves, the residual's cast is recorded after the layer's result, and must not lead."""
    with dry_run(0, 3, print):
        model, stages = Regressor(48, 4).bfloat16(), [sf.DeviceMesh([n]) for n in range(3)]
        plan = {f"blocks.{n}.*": (P(), stages[n // 16]) for n in range(48)}
        model = sf.parallelize(model, sf.DeviceMesh(range(3)), plan, microbatches=2)
        batch = torch.ones(2, 64, 4, dtype=torch.bfloat16)
        assert len(model.explain(*batch).collectives) == 2 * 2 + 1  # and the loss
