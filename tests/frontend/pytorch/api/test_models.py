"""Unmodified models from transformers."""

import functools

import pytest
import torch
import transformers
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import captures, drawn, kinds

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(2 * 7).reshape(2, 7) * 13 % 50
SMALL = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": None}
WIDTHS = {"hidden_size": 36, "intermediate_size": 40, "num_hidden_layers": 2}
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def small(family):
    """As SmolLM2, the Llama has 9 query heads and 3 key heads."""
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=24, n_head=4, n_layer=2, **SMALL)
    else:
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
        config = transformers.LlamaConfig(**WIDTHS, **heads, **SMALL)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def model_of(name):
    if "/" not in name:
        return small(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def line(ranks):
    return sf.DeviceMesh(range(ranks), ["tp"])


def ready_plan(model):
    return getattr(sf.plans, model.config.model_type)(model.config)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("llama", 2), *(exhaustive(name, n) for name in (GPT2, SMOL, "gpt2") for n in (2, 4))],
)
def test_a_layer_needs_two_all_reduces(name, ranks):
    model, longer = model_of(name), TOKENS.repeat(2, 2)[1:]
    with torch.no_grad():
        expected = [model(tokens).logits for tokens in (TOKENS, longer)]

    @torch.no_grad()
    def run(_):
        parallel = sf.parallelize(model, line(ranks), ready_plan(model))
        logits = [parallel(tokens).logits for tokens in (TOKENS, longer)]
        assert_close(logits, expected, rtol=0, atol=2e-3 if "/" in name else 1e-5)
        assert captures(parallel.forward) == 1
        return parallel.explain(TOKENS)

    for plan in simulate(ranks, run):
        assert kinds(plan) == {"all_reduce": 2 * model.config.num_hidden_layers}
        assert {call.op for call in plan.library_calls} == {"linear", "attention"}


@pytest.mark.parametrize("name", ["gpt2", exhaustive(GPT2)])
def test_a_careless_plan_is_slower_and_right(name):
    model = model_of(name)
    careless = {"*.c_attn.weight": P(None, "tp"), "*.c_fc.weight": P("tp"), "*.wte.weight": P("tp")}
    with torch.no_grad():
        expected = model(TOKENS).logits

    @torch.no_grad()
    def run(_):
        parallel = sf.parallelize(model, line(2), careless)
        assert parallel.lm_head.weight is parallel.transformer.wte.weight
        assert_close(parallel(TOKENS).logits, expected, rtol=0, atol=2e-3 if "/" in name else 1e-5)
        return parallel.explain(TOKENS)

    moves = [c for c in simulate(2, run)[0].collectives if c.kind != "all_reduce"]
    assert any("modeling_gpt2.py" in collective.cause for collective in moves)


@pytest.mark.parametrize("name", ["gpt2", exhaustive("llama"), exhaustive(GPT2), exhaustive(SMOL)])
def test_generating_compiles_nothing_after_the_second_token(name, monkeypatch):
    model, greedy = model_of(name), {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    expected = model.generate(TOKENS[:1], **greedy)

    def run(communicator):
        parallel, calls = sf.parallelize(model, line(2), ready_plan(model)), []

        def forbid_compiling(*_):
            calls.append(captures(parallel.forward))
            if len(calls) == 2:
                communicator.barrier()
                monkeypatch.setattr("shardfuse.runtime.cpu.backend.cached_file", None)

        parallel.register_forward_hook(forbid_compiling)
        assert torch.equal(parallel.generate(TOKENS[:1], **greedy), expected)
        assert calls == [1] + [2] * 11

    simulate(2, run)


def encoder():
    config = transformers.BertConfig(**WIDTHS, num_attention_heads=6, vocab_size=50)
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    plan = {
        "*.self.*": P("tp"),
        "*.intermediate.*": P("tp"),
        "*.output.dense.weight": P(None, "tp"),
    }
    return transformers.BertModel(config), (TOKENS, mask), plan, None


def vision_transformer():
    config = transformers.ViTConfig(**WIDTHS, num_attention_heads=6, image_size=16, patch_size=4)
    return transformers.ViTModel(config), drawn((3, 3, 16, 16), dtype=torch.float32), {}, P("tp")


def convolutional():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ResNetModel(config), drawn((3, 3, 32, 32), dtype=torch.float32), {}, P("tp")


@pytest.mark.parametrize("make", [encoder, vision_transformer, exhaustive(convolutional)])
@pytest.mark.filterwarnings("error:.*runs through torch")
def test_other_kinds_of_model(make):
    model, inputs, plan, in_specs = make()
    with torch.no_grad():
        expected = model.eval()(*inputs)

    @torch.no_grad()
    def run(_):
        parallel = sf.parallelize(model, line(2), plan, in_specs=in_specs)
        assert_close(dict(parallel(*inputs)), dict(expected))
        return parallel.explain(*inputs)

    assert kinds(simulate(2, run)[0]) == ({"all_reduce": 4} if plan else {"all_gather": 2})


@pytest.mark.parametrize("family", [exhaustive("gpt2"), "llama"])
def test_the_backward_needs_two_more_all_reduces_a_layer(family):
    model = small(family)
    model(TOKENS, labels=TOKENS).loss.backward()

    def run(communicator):
        parallel, posted, post = (
            sf.parallelize(model, line(2), ready_plan(model)),
            [],
            communicator.post,
        )
        loss = parallel(TOKENS, labels=TOKENS).loss
        communicator.post = lambda *call: posted.append(call[0].kind) or post(*call)
        loss.backward()
        assert posted == ["all_reduce"] * 4
        assert_close(
            [p.grad.full() for p in parallel.parameters()], [p.grad for p in model.parameters()]
        )

    simulate(2, run)
