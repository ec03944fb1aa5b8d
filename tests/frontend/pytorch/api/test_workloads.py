"""Plain single-device programs, with no hint but their arguments' shardings."""

import pytest
from torch.utils._pytree import tree_leaves

import shardfuse as sf
from benchmarks.workloads import workloads
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import kinds

COLLECTIVES = {
    "tp_mlp_decode": {"all_reduce": 1},
    "tp_mlp_prefill": {"all_reduce": 1},
    "sp_block": {"all_gather": 2, "reduce_scatter": 2},
    "vocab_xent": {"all_gather": 1, "all_reduce": 1},
    "adamw_clip": {"all_reduce": 1},
    "sharded_layernorm": {"all_gather": 1},
    "tiny": {"all_reduce": 1},
}


@pytest.mark.parametrize("scale", [0.01, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", workloads())
def test_a_workload_needs_no_hints(name, scale):
    workload, mesh = workloads(scale)[name], sf.DeviceMesh([0, 1], ["tp"])
    wholes, compiled = workload.wholes(), sf.compile(workload.function)
    specs = [sf.P() if a.axis is None else sf.P(*[None] * a.axis, "tp") for a in workload.arguments]

    def run(_):
        shards = [sf.shard(whole, mesh, spec) for whole, spec in zip(wholes, specs, strict=True)]
        return [x.full() for x in tree_leaves(compiled(*shards))], compiled.explain(*shards)

    for results, plan in simulate(2, run):
        workload.check(results, wholes)
        assert kinds(plan) == COLLECTIVES[name]
        assert {call.op for call in plan.library_calls} <= {"linear", "attention", "pack_shards"}
        if name in ("vocab_xent", "sharded_layernorm"):
            assert sum(c.nbytes for c in plan.collectives) <= 32 * len(wholes[0])
