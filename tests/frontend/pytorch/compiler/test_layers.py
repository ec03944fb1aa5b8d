"""Layers that are alike are planned once, and give what they would give if each were planned."""

import random
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.compiler import layers
from shardfuse.multidevice import global_plan
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import PAIR, filled, whole
from tests.programs import seeds

WIDTH = 4
STAGES = [sf.DeviceMesh([0]), sf.DeviceMesh([1])]
ARRANGEMENTS = {
    "tensor": ({"*.up.*": P("x"), "*.down.weight": P(None, "x")}, {}),
    "batch": ({}, {"in_specs": P("x")}),
    "stored": ({"*.weight": P("x", stored="x")}, {"in_specs": P("x")}),
    "own batches": ({"*.weight": P("x", stored="x")}, {"data_parallel": "x"}),
    "recomputed": ({"*.up.*": P("x")}, {"recompute": "blocks.*[0-9]"}),
    "overlapped": ({"*.up.*": P("x"), "*.down.weight": P(None, "x")}, {"overlap": 2}),
    "stages": ({"blocks.?.*": (P(), STAGES[0]), "*": (P(), STAGES[1])}, {}),
}


@pytest.fixture
def unfolded(monkeypatch):
    """For each program that was planned folded, how many periods each of its runs left out."""
    counts, unfold = [], global_plan.unfold

    def counting(fusion, repeats):
        result = unfold(fusion, repeats)
        counts.extend([tuple(x.left_out for x in repeats)] if result else [])
        return result

    monkeypatch.setattr(layers, "FEWEST_NODES_LEFT_OUT", 1)
    monkeypatch.setattr(global_plan, "unfold", counting)
    return counts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH, bias=False), 0.25

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.scale


class Stack(nn.Module):
    """After each block come these statements. They have `h`, and `a` and `b` beside it."""

    def __init__(self, count=12, statements=()):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(count))
        self.shared = nn.Linear(WIDTH, WIDTH)
        body = "".join(f"\n        {line}" for line in ["h = block(h)", *statements])
        source = (
            "def run(self, x):\n    h, a, b, kept = x, x[:WIDTH] * 2, x[:WIDTH].cos(), []"
            f"\n    for n, block in enumerate(self.blocks):{body}\n    return [h, a, b, *kept]"
        )
        exec(source, names := {"__name__": __name__, "torch": torch, "F": F, "WIDTH": WIDTH})
        self.run = names["run"]

    def forward(self, x):
        return self.run(self, x)


def stack(count=12, statements=(), change=lambda model: None):
    change(model := filled(Stack(count, statements)).double())
    return model


def rows():
    return torch.arange(6.0 * WIDTH, dtype=torch.float64).sin().view(6, WIDTH)


def outcome(model):
    results = model(rows())
    sum(x.sin().sum() * n for n, x in enumerate(results, 1)).backward()
    return whole([results, [x.grad for x in model.parameters()], list(model.buffers())])


def assert_as_on_one_device(make, arrangement="tensor"):
    (plan, options), expected = ARRANGEMENTS[arrangement], outcome(make())

    def run(_):
        model = sf.parallelize(make(), PAIR, plan, fullgraph=True, **options)
        torch.testing.assert_close(outcome(model), expected)

    simulate(2, run)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_forward_and_backward_are_folded(unfolded, arrangement):
    assert_as_on_one_device(lambda: stack(20), arrangement)
    assert len(unfolded) == 4 and all(sum(counts) >= 8 for counts in unfolded)


def _transposed_in_memory(layer):
    layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)


ODDITIES = {
    "a number": lambda block: setattr(block, "scale", 0.5),
    "a hook": lambda block: block.register_forward_hook(lambda module, x, y: y.sin()),
    "a hook on a gradient": lambda block: block.register_full_backward_hook(
        lambda module, x, y: (x[0] * 2,) if x[0] is not None else None
    ),
    "a frozen weight": lambda block: block.up.weight.requires_grad_(False),
    "no bias": lambda block: setattr(block.up, "bias", None),
    "other strides": lambda block: _transposed_in_memory(block.up),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_layer_that_differs_parts_two_runs(unfolded, oddity):
    assert_as_on_one_device(lambda: stack(21, change=lambda x: ODDITIES[oddity](x.blocks[10])))
    assert max(map(len, unfolded)) == (1 if oddity == "other strides" else 2)


def test_numbers_that_are_equal_need_not_be_alike(unfolded):
    statements = ["a = a + torch.atan2(h[0].abs().detach() * (-0.0 if n == 8 else 0.0), -b.abs())"]
    assert_as_on_one_device(lambda: stack(20, statements))
    assert unfolded


# What a layer may do beside its block.
STATEMENTS = [
    *("kept.append(h)", "kept.append(h.T)", "kept.append(a)", "kept += [h * 2] * 2"),
    *("a = a.T", "a, b = b.T, a.clone()", "a = a * 0.9", "a, b = b, a + h[:WIDTH]"),
    *("h = h + a[0] / 8", "h = h + x.sin() / 8", "h = h + self.shared(h).tanh()", "b = h[:WIDTH]"),
    *("a = a + block.up.weight[:WIDTH]", "b = block.down.weight[:, :WIDTH]", "h = h - h.mean(0)"),
    *("h = h * (1 + n / 64)", "h = h.sin() if n % 2 else h", "kept += [h] * (n == 7)"),
    *("h = h + self.blocks[n - 1].up.bias[:WIDTH]", "h = h + self.blocks[0].up.bias[:WIDTH]"),
    *("torch._assert_async(h.isfinite().all())", "h = F.dropout(h, 0.0) + F.dropout(h, 1.0)"),
    *("h = h.detach() + h * 0.5", "h = h + torch.special.i0e(h)", "a = a + self.shared(b) / 8"),
]


DELAYED = "a, b = h[:WIDTH].T, a.T; h = h + torch.zeros_like(b)[0]"


@pytest.mark.parametrize("statement", ["a = a.T", "a, b = b.T, a.clone()", "a = a * 0.9", DELAYED])
def test_a_value_that_no_layer_reads_passes_through_every_layer(unfolded, statement):
    for count in (12, 13):
        assert_as_on_one_device(partial(stack, count, [statement]))


@pytest.mark.filterwarnings("ignore:.*through torch")
@pytest.mark.parametrize("seed", seeds(4, exhaustive=100))
def test_drawn_layers(unfolded, seed):
    draw = random.Random(seed)
    count, statements = draw.randint(11, 22), draw.sample(STATEMENTS, draw.randint(1, 4))
    oddity, odd = draw.choice([*ODDITIES, *[None] * 6]), draw.randrange(count)
    if oddity == "no bias" and "bias" in str(statements):
        oddity = None

    def change(model):
        if oddity:
            ODDITIES[oddity](model.blocks[odd])

    assert_as_on_one_device(lambda: stack(count, statements, change), draw.choice([*ARRANGEMENTS]))


def test_each_layer_updates_its_own_buffer(unfolded):
    def with_totals(model):
        for block in model.blocks:
            block.register_buffer("total", torch.zeros(WIDTH, dtype=torch.float64))

    assert_as_on_one_device(lambda: stack(12, ["block.total += h.detach().sum(0)"], with_totals))


def test_each_layer_draws_its_own_numbers(unfolded):
    model = stack(12, ["kept.append(torch.rand_like(h))"])
    drawn = simulate(1, lambda _: sf.compile(model)(rows())[3:])[0]
    assert len({tuple(x.flatten().tolist()) for x in drawn}) == 12


def test_a_plan_whose_layers_come_out_unlike_is_made_again_in_full(unfolded, monkeypatch):
    monkeypatch.setattr(global_plan, "unfold", lambda fusion, repeats: None)
    assert_as_on_one_device(stack)


def test_ranks_that_differ_in_a_layer_that_is_left_out(unfolded):
    def with_number(job):
        model = sf.parallelize(stack(20), PAIR, ARRANGEMENTS["tensor"][0])
        model.blocks[9].scale += job.rank()
        with pytest.raises(InputError, match=r"on rank 0 it runs mul\(.*0\.25.*rank 1 .*1\.25"):
            model(rows())

    def with_tensor(job):
        weights = [rows()[:WIDTH] + (n == 9) * job.rank() for n in range(20)]

        def run(h):
            for weight in weights:
                h = (h @ weight).tanh()
            return h

        with pytest.raises(InputError, match=r"input 10, .* differs between rank 0 and rank 1"):
            sf.compile(run)(sf.shard(rows(), PAIR, P("x")))

    simulate(2, with_number)
    unfolded.clear()
    simulate(2, with_tensor)
    assert unfolded


def llama(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 9}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    config.update(options)
    return transformers.LlamaForCausalLM(config)


def test_a_llama_fills_the_cache_of_each_layer(unfolded):
    def generated(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        found = model.generate(torch.arange(3, 9).view(2, 3), max_new_tokens=3, **options)
        return whole([found.logits, [(x.keys, x.values) for x in found.past_key_values.layers]])

    expected, models = generated(llama()), [llama(), llama()]

    def run(job):
        plan = sf.plans.tensor_parallel(model := models[job.rank()], "x")
        torch.testing.assert_close(generated(sf.parallelize(model, PAIR, plan)), expected)

    simulate(2, run)
    assert len(unfolded) == 4


@pytest.mark.parametrize(
    "arrangement",
    [
        "tensor",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("fsdp", "stored", "ring")),
    ],
)
def test_a_llama_has_the_plan_that_it_would_have_unfolded(unfolded, monkeypatch, arrangement):
    """Kernels cross the layers' edges, weights are gathered ahead, and sums share a bucket."""

    def items():
        model, tokens = llama(use_cache=False), torch.zeros(2, 64, dtype=torch.long)
        stored = {"*_proj.weight": P("x", stored="x")}
        plan, options = {
            "tensor": (sf.plans.tensor_parallel(model, "x"), {}),
            "fsdp": (stored, {"data_parallel": "x"}),
            "stored": (stored, {"in_specs": P("x")}),
            "ring": ({}, {"in_specs": P(None, "x")}),
        }[arrangement]
        with dry_run(0, 2, print):
            forward = sf.parallelize(model, PAIR, plan, **options).explain(tokens, labels=tokens)
            return [
                (
                    Counter((x.kind, x.nbytes, x.module) for x in plan.collectives),
                    Counter((x.op, x.module, x.shapes) for x in plan.library_calls),
                    len(plan.kernels),
                    sum(x.bytes_moved for x in plan.kernels),
                )
                for plan in (forward, forward.backward)
            ]

    folded = items()
    assert len(unfolded) == 2
    monkeypatch.setattr(layers, "FEWEST_PERIODS_LEFT_OUT", 10)
    for ours, theirs in zip(folded, items(), strict=True):
        assert ours[:2] == theirs[:2]
        assert ours[2] <= theirs[2] and ours[3] <= theirs[3]
