"""What a warm call costs: graphs replay it, and it makes no round through the store."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice.execution.graphs import MAX_GRAPHS
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cpu.backend import CpuBackend
from tests.frontend.pytorch.ranks import drawn
from tests.stand_in_graphs import Recorder

PLAN = {"*[qkv]_proj.weight": P("tp"), "*o_proj.weight": P(None, "tp")}


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(CpuBackend, "capture", (recorder := Recorder()).capture)
    return recorder


def decode(model, tokens):
    """Yields the logits of a prompt of three tokens, then those of each later token."""
    cache = DynamicCache()
    with torch.no_grad():
        for start, stop in [(0, 3), *((n, n + 1) for n in range(3, tokens.shape[1]))]:
            yield model(tokens[:, start:stop], past_key_values=cache).logits


def test_decoding_with_a_growing_cache_replays_graphs_and_leaves_the_store_alone(graphs):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    tokens = torch.arange(2 * 108).view(2, -1) % 7
    expected = list(decode(model, tokens))

    def run(job):
        parallel = sf.parallelize(model, sf.DeviceMesh(range(2), ["tp"]), PLAN, cuda_graph=True)
        steps = decode(parallel, tokens)
        found = [next(steps) for _ in range(6)]
        job.barrier()
        warm = job.control.rounds, graphs.captures, graphs.replays
        job.barrier()
        found += steps
        torch.testing.assert_close(found, expected)
        assert (job.control.rounds - 1, graphs.captures) == warm[:2]
        return warm[2]

    before = simulate(2, run)[0]
    # On each rank: up to the first attention, from there to the second, and the rest.
    assert (graphs.captures, graphs.replays - before) == (2 * 3, 100 * 2 * 3)


def test_dropout_steps_share_rank_0s_seed_and_leave_the_store_alone():
    def run(job):
        mesh = sf.DeviceMesh(range(2), ["x"])
        x = sf.shard(torch.ones(2, 64), mesh, P()).requires_grad_()
        step, seen = sf.compile(lambda x: F.dropout(x, 0.5)), set()
        rounds = []
        for _ in range(102):
            rounds.append(job.control.rounds)
            output = step(x)
            (gradient,) = torch.autograd.grad(output, x, x.detach())
            assert torch.equal(gradient.local, output.local)
            seen.add(str(output.local.tolist()))
        assert job.control.rounds == rounds[2]
        return seen

    first, second = simulate(2, run)
    assert first == second and len(first) == 102


def test_a_training_step_is_one_graph_each_way_and_draws_afresh(graphs):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.5)).double()
    compiled, masks = sf.compile(model, cuda_graph=True), set()
    for batch in drawn(*[[5, 6]] * 6):
        output = compiled(batch)
        expected = model[:2](batch) * (output != 0) * 2
        found = [torch.autograd.grad(y.square().sum(), model[0].weight) for y in (output, expected)]
        torch.testing.assert_close([output, found[0]], [expected, found[1]])
        with torch.no_grad():
            model[0].weight -= found[0][0] / 10
        masks.add(str(output != 0))
    assert (len(masks), graphs.captures, graphs.replays) == (6, 2, 2 * 4)


def test_a_step_that_needs_the_host_stays_outside_the_graphs(graphs):
    def block(x, weight, total):
        x = (x @ weight).tanh() @ weight
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=1.0) + x
        total += x.sum()
        return (x @ weight).sin()

    compiled, (weight,), totals = sf.compile(block, cuda_graph=True), drawn([4, 4]), drawn([], [])
    totals[1].copy_(totals[0])
    batches = drawn(*[[3, 4]] * 6)
    found = [compiled(x, weight, totals[0]) for x in batches]
    torch.testing.assert_close(found, [block(x, weight, totals[1]) for x in batches])
    torch.testing.assert_close(*totals)
    assert graphs.captures and graphs.replays == 4 * graphs.captures


def test_sizes_that_come_again_only_after_many_others_get_no_graph(graphs):
    compiled = sf.compile(lambda x: x.cumsum(0).exp(), cuda_graph=True)
    for length in [*range(2, 4 + MAX_GRAPHS)] * 3:
        torch.testing.assert_close(compiled(x := torch.zeros(length)), x + 1)
    assert graphs.captures == 0


def test_a_caches_layers_share_their_sizes_until_they_differ():
    def grown(cache, row):
        cache.layers = [torch.cat([layer, row]) for layer in cache.layers]
        return [layer.mean(0) for layer in cache.layers]

    compiled, row, counts = sf.compile(grown), torch.ones(1, 3), []
    for lengths in ([2] * 8, [5] * 8, [3, 4] * 4, [6] * 8, [2, 7] * 4, range(2, 10), [3] * 8):
        layers = [torch.randn(length, 3) for length in lengths]
        found, expected = (f(SimpleNamespace(layers=layers), row) for f in (compiled, grown))
        torch.testing.assert_close(found, expected)
        counts.append(compiled._function().capture_count)
    assert counts == [1, 1, 2, 2, 2, 3, 3]


def test_grouped_heads_are_not_copied_under_autocast():
    def attend(query, key):
        key = key[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        with torch.autocast("cpu", torch.bfloat16):
            return torch.nn.functional.scaled_dot_product_attention(query, key, key)

    given = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2)]
    plan = (compiled := sf.compile(attend)).explain(*given)
    assert "expand" not in f"{plan}{plan.backward}"
    found, expected = (torch.autograd.grad(f(*given).sum(), given) for f in (compiled, attend))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
