"""`recompute=`, and checkpointed models under each kind of parallelism."""

import copy
import functools
import gc
import inspect
import weakref

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import OptionError
from tests.frontend.pytorch.one_device import PAIR, as_on_one_device, filled, whole
from tests.frontend.pytorch.ranks import drawn, on_ranks
from tests.launchers import launch

ALONE = sf.DeviceMesh([0], names=["x"])
(X,) = drawn([8, 4])
IDS = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(0))


class Stack(nn.Module):
    def __init__(self, middle=nn.Tanh, count=3):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 8), middle(), nn.Linear(8, 4)) for _ in range(count)
        )
        filled(self.double())

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def llama(**options):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, **options))
    with torch.no_grad():
        for weight in filled(model).parameters():
            weight /= 4
    return model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return whole([loss, *(x.grad for x in model.parameters() if x.requires_grad)])


def language_gradients(model, ids=IDS):
    return gradients(model, model(input_ids=ids, labels=ids).loss)


def order(plan):
    """A letter for each library call: `r` if it is made again, and else `b`."""
    calls = (call for call in plan.library_calls if call.op != "pack_shards")
    return "".join("br"[call.source.endswith("(recomputed)")] for call in calls)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("layers.*", "rbbbb" * 2 + "rbbb"),
        ("layers", "rbbbb" * 2 + "rbbb"),
        (["layers.1", "layers.1.0"], "bbbb" + "rbbbb" + "bbb"),
    ],
)
def test_each_outermost_match_is_made_again_just_before_its_backward(patterns, expected):
    parallel = sf.parallelize(Stack(), ALONE, {}, recompute=patterns)
    assert order(parallel.explain(X).backward) == expected


def test_a_pattern_that_matches_nothing():
    with pytest.raises(OptionError, match=r"'layer\.1' matches no submodule; .* \['layers\.1'"):
        sf.parallelize(Stack(), ALONE, {}, recompute=["layers.0", "layer.1"])


@pytest.mark.parametrize("patterns", [True, [nn.Linear]])
def test_what_is_no_pattern(patterns):
    with pytest.raises(OptionError, match="give patterns over the names of submodules"):
        sf.parallelize(Stack(), ALONE, {}, recompute=patterns)


def test_a_copy_has_its_own_weights_and_the_same_names():
    parallel = sf.parallelize(plain := Stack(count=1), ALONE, {}, recompute="layers.*")
    twin = copy.deepcopy(parallel)
    parallel.layers[0][0].weight.detach().zero_()
    assert list(twin.state_dict()) == list(plain.state_dict())
    assert inspect.signature(twin.layers[0].forward) == inspect.signature(plain.layers[0].forward)
    torch.testing.assert_close(gradients(twin, twin(X)), gradients(plain, plain(X)))
    assert "r" in order(twin.explain(X).backward)


@as_on_one_device(captures=1)
def test_running_statistics_are_updated_once(on):
    model = on.parallelize(
        Stack(lambda: nn.BatchNorm1d(8), count=1), {"*.0.weight": P("x")}, recompute="layers.*"
    )
    return [gradients(model, model(X + step)) for step in range(2)], list(model.buffers())


@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_it_changes_no_random_number(microbatches):
    def run(**options):
        model = Stack(lambda: nn.Dropout(inplace=True), count=2)
        model = sf.parallelize(model, ALONE, {}, microbatches=microbatches, **options)
        torch.manual_seed(0)
        return gradients(model, model(X))

    torch.testing.assert_close(run(recompute="layers.*"), run())


@pytest.mark.exhaustive
@as_on_one_device(ranks=1, breaks=True)
def test_a_graph_that_breaks_in_a_recomputed_layer(on):
    model = Stack(count=1)
    model.layers[0].register_forward_hook(lambda module, x, y: y / y.max().detach().item())
    model = on.parallelize(model, {}, recompute="layers.*")
    return gradients(model, model(X))


@pytest.mark.exhaustive
@as_on_one_device(ranks=1, op_by_op="reads a tensor's memory")
def test_a_forward_that_runs_op_by_op(on):
    model = Stack(count=1)
    model.layers[0].register_forward_hook(lambda module, x, y: y / y.detach().numpy().max())
    model = on.parallelize(model, {}, recompute="layers.*")
    return gradients(model, model(X))


def checkpointed(model, form):
    """Returns the options for `parallelize`."""
    if form == "recompute":
        return {"recompute": "model.layers.*"}
    model.gradient_checkpointing_enable({"use_reentrant": form == "reentrant"})
    return {}


STORED = {"*proj.weight": P("x", stored="x")}
STAGES = {f"model.layers.{n}.*": (P(), sf.DeviceMesh([n])) for n in range(2)}
PARALLELISMS = {
    "tensor": (sf.plans.llama(llama().config, "x"), {}),
    "fsdp": (STORED, {"in_specs": P("x")}),
    "replicas": ({}, {"data_parallel": "x"}),
    "stored replicas": (STORED, {"data_parallel": "x"}),
    "pipeline": (STAGES, {"microbatches": 2}),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(("plain", name) for name in PARALLELISMS),
        *(("reentrant", name) for name in ("tensor", "stored replicas")),
        *(("recompute", name) for name in ("fsdp", "stored replicas", "pipeline")),
    ],
)
@on_ranks(2)
def test_llama(form, name):
    (plan, options), model = PARALLELISMS[name], llama(use_cache=False)
    expected = language_gradients(copy.deepcopy(model))
    parallel = sf.parallelize(
        model, PAIR, plan, fullgraph=True, **options, **checkpointed(model, form)
    )
    rank = sf.multidevice.Communicator.instance().rank()
    ids = IDS.chunk(2)[rank] if "data_parallel" in options else IDS
    torch.testing.assert_close(language_gradients(parallel, ids)[1:], expected[1:])
    if name != "pipeline":
        # A layer has 7 calls before its last product. The head's backward has 2, and a layer's 15.
        calls = order(parallel.explain(input_ids=ids, labels=ids).backward)
        made_again = [calls[:n].count("b") for n, letter in enumerate(calls) if letter == "r"]
        assert len(made_again) == 14 and made_again[0] >= 2 and made_again[7] >= 17


@pytest.mark.exhaustive
def test_checkpointing_is_turned_on_and_off_after_parallelize():
    parallel = sf.parallelize(plain := llama(attention_dropout=0.5), ALONE, {}, fullgraph=True)
    found = []
    for switch in (parallel.gradient_checkpointing_enable, parallel.gradient_checkpointing_disable):
        switch()
        torch.manual_seed(0)
        found.append(language_gradients(parallel))
        calls = order(parallel.explain(input_ids=IDS, labels=IDS).backward)
        assert ("r" in calls) == parallel.is_gradient_checkpointing
    torch.testing.assert_close(*found)
    assert not plain.is_gradient_checkpointing


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["reentrant", "recompute"])
def test_adapters_on_frozen_weights_under_autocast(form):
    def run(form):
        (model := llama(use_cache=False)).enable_input_require_grads()
        options = checkpointed(model, form) if form else {}
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_dropout=0.2, init_lora_weights=False)
        model = sf.parallelize(
            peft.get_peft_model(model, config), ALONE, {}, fullgraph=True, **options
        )
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=IDS, labels=IDS).loss
            calls = order(model.explain(input_ids=IDS, labels=IDS).backward)
        assert ("r" in calls) == bool(form)
        return gradients(model, loss)

    torch.testing.assert_close(run(form), run(None))


@pytest.mark.exhaustive
@as_on_one_device(ranks=1)
def test_a_cache_is_filled_once(on):
    model = on.parallelize(llama(), {}, recompute="model.layers.*")
    first = model(input_ids=IDS[:, :4], use_cache=True)
    second = model(input_ids=IDS[:, 4:], past_key_values=first.past_key_values, use_cache=True)
    found = gradients(model, second.logits.square().mean())
    generated = model.eval().generate(IDS[:1], max_new_tokens=2, do_sample=False)
    return found, second.past_key_values.get_seq_length(), generated


@pytest.mark.exhaustive
def test_the_benchmark():
    sizes = ("--layers=2", "--width=32", "--vocabulary=32", "--tokens=16", "--rounds=1")
    job = launch("python", 1, "benchmarks/checkpointing.py", *sizes, timeout=300)
    assert "step, ms" in job.stdout and "recompute=" in job.stdout, job.stdout


@pytest.mark.parametrize("form", ["none", "recompute", "reentrant", "not reentrant"])
def test_a_model_that_has_trained_can_be_freed(form):
    class Model(nn.Sequential):
        def forward(self, x):
            inner = self[1]
            if "reentrant" in form:
                inner = functools.partial(checkpoint, inner, use_reentrant=form == "reentrant")
            return (y := inner(self[0](x))), y.square().sum()

    module = Model(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout()))
    model = sf.parallelize(module, sf.DeviceMesh([0]), {}, recompute=["1"] * (form == "recompute"))
    model(torch.ones(2, 4))[1].backward()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
