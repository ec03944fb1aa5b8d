import random

import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, FusionExecutorCache, ShardfuseError
from shardfuse.ir.assignment import is_resharding
from shardfuse.multidevice.propagation.propagate import propagate
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.reference.evaluate import evaluate_reference
from shardfuse.segmenter import (
    SegmentCandidateFinder,
    SegmentCandidateFinderOptions,
    SegmentedFusion,
)
from shardfuse.segmenter.groups import Part
from shardfuse.segmenter.rules import RULE_NAMES
from tests.programs import random_program, run_on_rank, seeds, shard

RESHARDING = SegmentCandidateFinderOptions(only_segment_resharding_exprs=True)


def op_names(segmented):
    return [[expr.op.name for expr in group.exprs] for group in segmented.groups]


def residual_around_a_gather():
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        before = fd.ops.exp(fd.ops.neg(x))
        gathered = fd.ops.set(before)
        cut = fd.ops.set(whole := fd.ops.tanh(gathered))
        fd.add_output(fd.ops.add(cut, before))
        shard(x, mesh, 0)
        shard(gathered, mesh)
        shard(whole, mesh)
        shard(cut, mesh, 0)
    return propagate(fd.fusion)


def test_a_resharding_is_alone_and_all_else_merges():
    segmented = SegmentCandidateFinder.segment(residual_around_a_gather(), options=RESHARDING)
    assert op_names(segmented) == [["neg", "exp"], ["set"], ["tanh", "set", "add"]]
    assert [group.scheduler for group in segmented.groups] == [
        "compute",
        "communication",
        "compute",
    ]
    assert sorted((e.producer.id, e.consumer.id) for e in segmented.edges) == [
        (0, 1),
        (0, 2),
        (1, 2),
    ]


def test_the_flag_alone_parts_compute_from_communication():
    segmented = SegmentCandidateFinder.segment(residual_around_a_gather())
    assert op_names(segmented) == [["neg", "exp", "set", "tanh", "set", "add"]]
    with pytest.raises(ShardfuseError, match="segment it with only_segment_resharding_exprs=True"):
        simulate(2, lambda _: FusionExecutorCache(segmented).execute([torch.ones(2)]))


def test_only_resharding_asks_no_scheduler():
    fusion = residual_around_a_gather()

    def single(exprs, outputs):
        return "single" if len(exprs) == 1 else None

    assert len(SegmentCandidateFinder.segment(fusion, can_merge=single).groups) == 6
    assert (
        len(SegmentCandidateFinder.segment(fusion, None, RESHARDING, can_merge=single).groups) == 3
    )


def test_segment_set_forces_a_boundary():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.ops.segment_set(fd.ops.neg(fd.define_tensor([4])))))
    assert op_names(SegmentCandidateFinder.segment(fd.fusion)) == [["neg", "segment_set"], ["exp"]]


def test_a_deep_graph_needs_no_recursion():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        for _ in range(3000):
            x = fd.ops.neg(x)
        fd.add_output(x)
    assert len(SegmentCandidateFinder.segment(fd.fusion, options=RESHARDING).groups) == 1
    assert fd.execute([torch.ones(4)])[0].tolist() == [1] * 4


@pytest.mark.parametrize("seed", seeds(quick=40, exhaustive=400))
def test_kernel_groups_are_valid_and_right_under_any_options(seed):
    rng, ranks = random.Random(seed), 1 + seed % 2
    options = SegmentCandidateFinderOptions(
        run_translate_welford=rng.random() < 0.7,
        run_combine_reductions=rng.random() < 0.7,
        run_herrmann_merge=rng.random() < 0.7,
        run_final_merge=rng.random() < 0.7,
        rules_off=rng.sample(RULE_NAMES, rng.randint(1, 3)),
        max_ops_per_group=rng.choice([3, 128, 128]),
    )
    program = random_program(seed, ranks, longest=14)
    simulate(ranks, lambda rank: run_on_rank(program, rank, segmenter_options=options))
    unsharded = random_program(seed, longest=14)
    segmented = FusionExecutorCache(unsharded.fd.fusion, options).segment(unsharded.inputs)
    segmented.validate()
    covered = {expr for group in segmented.groups for expr in group.exprs}
    assert covered == {expr for expr in segmented.fusion.exprs() if not expr.is_scalar}
    assert all(edge.producer.id < edge.consumer.id for edge in segmented.edges)


def test_long_chains_of_scalars_and_of_halves_need_no_recursion():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([4], dtype=DataType.BFloat16), fd.define_scalar()
        for _ in range(300):
            x = fd.ops.relu(x)
        for _ in range(1500):
            scale = fd.ops.add(scale, 1)
        fd.add_output(fd.ops.mul(x, scale))
    assert fd.execute([torch.ones(4).bfloat16(), 0.5])[0].tolist() == [1500.5] * 4


def test_a_group_is_a_fusion_with_its_own_scalars():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([4]), fd.define_scalar()
        twice = fd.ops.add(scale, scale)
        fd.add_output(fd.ops.mul(fd.ops.segment_set(fd.ops.mul(x, twice)), twice))
    segmented = SegmentCandidateFinder.segment(fd.fusion)
    assert [edge.value.is_tensor() for edge in segmented.edges] == [True]
    value = torch.ones(4)
    for group in segmented.groups:
        assert group.as_fusion().container is fd.fusion.container
        (value,) = evaluate_reference(group.as_fusion(), [value, 1.5])
    assert value.tolist() == [9] * 4


def test_validate_finds_a_cycle_and_an_overlap():
    fusion = residual_around_a_gather()
    parts = [g.part for g in SegmentCandidateFinder.segment(fusion, options=RESHARDING).groups]
    cyclic = [Part(parts[0].exprs + parts[2].exprs), parts[1]]
    for broken, message in ((cyclic, "no earlier group"), ([*parts, parts[0]], "two groups own")):
        with pytest.raises(ShardfuseError, match=message):
            SegmentedFusion(fusion, broken, lambda *group: "compute", fusion).validate()


@pytest.mark.parametrize("seed", seeds(quick=60, exhaustive=1000))
def test_groups_cover_the_graph_in_order_and_cannot_merge_further(seed):
    fusion = propagate(random_program(seed, 4, longest=20).fd.fusion)
    segmented = SegmentCandidateFinder.segment(fusion, options=RESHARDING)
    grouped = [expr for group in segmented.groups for expr in group.exprs]
    assert sorted(grouped, key=lambda e: e.number) == [e for e in fusion.exprs() if not e.is_scalar]
    assert all(len(g.exprs) == 1 for g in segmented.groups if any(map(is_resharding, g.exprs)))
    assert all(edge.producer.id < edge.consumer.id for edge in segmented.edges)
    descendants = {group: set() for group in segmented.groups}
    for edge in sorted(segmented.edges, key=lambda edge: -edge.producer.id):
        descendants[edge.producer] |= {edge.consumer} | descendants[edge.consumer]
    for edge in segmented.edges:
        if edge.producer.scheduler == edge.consumer.scheduler == "compute":
            assert any(edge.consumer in descendants[other] for other in descendants[edge.producer])
