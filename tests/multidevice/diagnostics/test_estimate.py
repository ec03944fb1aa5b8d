"""Estimates against sums worked out by hand, on clusters where only one thing takes time."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import OptionError
from shardfuse.multidevice.execution.dry_run import dry_run

FAST, INSTANT = 1e30, 1e-30
# A product takes as many seconds as it has operations.
PRODUCTS = sf.Cluster(
    devices=4, devices_per_host=4, memory_bytes=1 << 30, is_gpu=False,
    flops=1, half_flops=4, attention_flops=1, half_attention_flops=1,
    memory_rate=FAST, launch_seconds=INSTANT,
    host_latency=INSTANT, host_bandwidth=FAST, host_all_reduce_bandwidth=FAST,
    network_latency=INSTANT, network_bandwidth=FAST,
)  # fmt: skip
WIDTH, LAYERS, ROWS = 2048, 4, 512
WEIGHTS, ACTIVATION = 4 * LAYERS * WIDTH**2, 4 * ROWS * WIDTH
# The first layer's input needs no gradient.
STEP = (3 * LAYERS - 1) * (PRODUCT := 2 * ROWS * WIDTH**2)
MESH = sf.DeviceMesh(range(4), ["x"])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def explained(plan, rows=ROWS, **options):
    with dry_run(0, 4, print):
        return sf.parallelize(Stack(), MESH, plan, **options).explain(torch.zeros(rows, WIDTH))


def function_explained(function, *shapes, specs=(), dtype=torch.float32, **options):
    with dry_run(0, 4, print):
        given = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        given[: len(specs)] = (sf.shard(x, MESH, s) for x, s in zip(given, specs, strict=False))
        return sf.compile(function, **options).explain(*given)


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 1), (torch.bfloat16, 4)])
def test_the_slowest_ranks_product_counts(dtype, rate):
    plan = function_explained(F.linear, [10, 8], [6, 8], specs=[P("x")], dtype=dtype)
    assert plan.estimate(PRODUCTS).seconds == pytest.approx(2 * 3 * 8 * 6 / rate)


def test_a_fused_kernel_reads_and_writes_once():
    plan = function_explained(lambda a, b: (a.exp() * b).tanh(), [100], [100])
    estimate = plan.estimate(replace(PRODUCTS, memory_rate=1))
    assert (estimate.seconds, estimate.peak_bytes) == (pytest.approx(1200), 1200)


@pytest.mark.parametrize(("is_causal", "pairs"), [(False, 32 * 32), (True, 32 * 33 // 2)])
def test_causal_attention_counts_the_pairs_that_are_seen(is_causal, pairs):
    def attend(*given):
        return F.scaled_dot_product_attention(*given, is_causal=is_causal)

    plan = function_explained(attend, *[[1, 2, 32, 8]] * 3)
    assert plan.estimate(PRODUCTS).seconds == pytest.approx(2 * 2 * pairs * 16)


def test_the_busiest_ranks_experts_get_a_quarter_more_than_their_share():
    def experts(rows, weights, counts):
        return F.grouped_mm(rows, weights, offs=counts.cumsum(0).int())

    plan = function_explained(experts, [64, 8], [4, 8, 16], [4], specs=[P(), P("x")])
    assert plan.estimate(PRODUCTS).seconds == pytest.approx(2 * 20 * 8 * 16)


def test_a_collective_between_hosts_takes_the_networks_rate():
    plan = function_explained(lambda x: x, [400], specs=[P("x")], out_specs=P())
    links = replace(PRODUCTS, host_bandwidth=10, network_bandwidth=1)
    seconds = [plan.estimate(replace(links, devices_per_host=n)).seconds for n in (4, 2, 1)]
    assert seconds == pytest.approx([120, 600, 1200])


def test_a_gpu_computes_while_data_moves_and_a_cpu_rank_does_not():
    def both(rows, a, b):
        return rows.sum(0) + a @ b

    plan = function_explained(both, [4, 8], [8, 8], [8, 8], specs=[P("x")])
    cluster = replace(PRODUCTS, host_all_reduce_bandwidth=1.5 * 32 / 1200)
    assert plan.estimate(cluster).seconds == pytest.approx(1200 + 1024)
    assert plan.estimate(replace(cluster, is_gpu=True)).seconds == pytest.approx(1200)


@pytest.mark.parametrize(("optimizer", "copies"), [(None, 2), ("sgd", 2), ("AdamW", 4)])
@pytest.mark.parametrize(("plan", "share"), [({}, 1), ({"*": P("x", stored="x")}, 1 / 4)])
def test_a_step_holds_weights_gradients_and_state(plan, share, optimizer, copies):
    estimate = explained(plan, 4, in_specs=P("x")).estimate(PRODUCTS, optimizer)
    assert estimate.seconds == pytest.approx(STEP / ROWS)
    idle = estimate.bytes_by_role.get("kept for reuse", 0)
    more = estimate.peak_bytes - idle - copies * share * WEIGHTS
    # FSDP has two gathered weights and two whole gradients in flight.
    assert 0 <= more <= (share < 1) * 4 * WEIGHTS / LAYERS + (1 << 20)


def test_a_replica_is_estimated_with_its_traffic():
    plan = explained({}, data_parallel="x")
    estimate = plan.estimate(replace(PRODUCTS, host_all_reduce_bandwidth=1))
    assert estimate.seconds_by_kind["products"] == pytest.approx(STEP)
    assert estimate.seconds_by_kind["collectives"] == pytest.approx(1.5 * WEIGHTS)


def test_microbatches_spare_activations():
    whole, parts = (explained({}, 64 * ROWS, **x) for x in ({}, {"microbatches": 8}))
    held = [x.estimate(PRODUCTS).bytes_by_role["activations"] for x in (whole, parts)]
    assert held[0] >= 64 * LAYERS * ACTIVATION > 3 * held[1]


def test_a_pipeline_has_its_bubble():
    stages = {f"layers.{n}.*": (P(), sf.DeviceMesh([n])) for n in range(4)}
    estimate = explained(stages, microbatches=8).estimate(PRODUCTS)
    assert estimate.seconds == pytest.approx(3 * PRODUCT * (8 + 3) / 8, rel=0.05)
    assert len(estimate.timelines) == 4 and "other stages" in str(estimate)


def test_rows_name_their_module_and_shapes_and_the_page_has_the_charts():
    plan = explained({"layers.2.*": P("x")})
    assert [x.module for x in plan.library_calls] == [f"layers.{n}" for n in range(LAYERS)]
    assert "512x2048, 512x2048" in str(plan) and "layers.2" in str(plan.backward)
    page = plan.html(None, PRODUCTS, "adamw")
    assert all(x in page for x in ("<svg", "Backward", "optimizer state", "layers.2"))


def test_bad_arguments():
    plan = explained({})
    with pytest.raises(OptionError, match="needs 4 devices, and the cluster has 2"):
        plan.estimate(replace(PRODUCTS, devices=2))
    with pytest.raises(OptionError, match="optimizer is 'lion'"):
        plan.estimate(PRODUCTS, "lion")
    with pytest.raises(TypeError, match="expected a Cluster"):
        plan.estimate("h100")


def test_the_gradients_of_columns_are_made_where_they_are_kept():
    backward = explained({"*": P("x")}).backward
    assert max(collective.nbytes for collective in backward.collectives) == ACTIVATION
    assert "all_to_all" not in {collective.kind for collective in backward.collectives}
