"""peft's adapters. Simulated ranks share a generator, so each draws other initial values."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers.modeling_outputs import CausalLMOutput

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.capture.capture import _ONE_AT_A_TIME
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.api.integrations.models import llama, parallelized, replica, tokens
from tests.frontend.pytorch.data_parallel.twins import gradients
from tests.frontend.pytorch.one_device import filled, whole

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
BATCHES = [tokens(0, 2, 5), tokens(1, 3, 4)]
BEFORE, AFTER = "before_parallelize", "after_parallelize"
OPTIONS = {
    "modules_to_save": {"modules_to_save": ["lm_head"], "bias": "lora_only"},
    "embedding": {"target_modules": ["embed_tokens", "lm_head"]},
    "dora": {"use_dora": True, "init_lora_weights": True},
}


def lora(**options):
    usual = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def on_ranks_for(how, program):
    return simulate(4 if "_" in how else 2, lambda _: program())


def between_captures(model):
    """While any simulated rank captures, torch tells every thread that it is compiling."""
    for layer in model.modules():
        if hasattr(layer, "q_proj"):
            layer.forward = functools.partial(locked, layer.forward)
    return model


def locked(function, *arguments, **named):
    with _ONE_AT_A_TIME:
        return function(*arguments, **named)


class Tiny(nn.Module):
    """Much cheaper than a Llama, and it takes the same plan."""

    config = transformers.LlamaConfig(hidden_size=8, num_attention_heads=2)

    def __init__(self, dtype=torch.float64):
        super().__init__()
        names = ("q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
        self.layers = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
        self.embed_tokens, self.lm_head = nn.Embedding(32, 8), nn.Linear(8, 32)
        filled(self).to(dtype)

    def get_input_embeddings(self):
        return self.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, labels=None):
        hidden = self.layers.q_proj(self.embed_tokens(input_ids)).tanh()
        logits = self.lm_head(self.layers.down_proj(hidden) / 8)
        return CausalLMOutput(logits.square().mean(), logits)


class Twins:
    def __init__(self, how, order, config=lora, base=Tiny):
        self.how, self.plain = how, between_captures(peft.get_peft_model(base(), config()))
        if order == BEFORE:
            self.parallel = parallelized(peft.get_peft_model(base(), config()), how)
        else:
            self.parallel = peft.get_peft_model(parallelized(base(), how), config())
        self.copy_weights()

    def __iter__(self):
        return iter((self.parallel, self.plain))

    def copy_weights(self):
        self.plain.load_state_dict(sf.full_state_dict(self.parallel))

    def train(self, steps=2, **tolerances):
        own, count = replica(self.how)
        optimizers = [torch.optim.SGD(x.parameters(), 0.1, momentum=0.5) for x in self]
        for _ in range(steps):
            for model, batches in zip(self, ([BATCHES[own]], BATCHES[:count]), strict=True):
                model.zero_grad()
                for batch in batches:
                    (model(input_ids=batch, labels=batch).loss / len(batches)).backward()
            assert_close(gradients(self.parallel), gradients(self.plain), **tolerances)
            for optimizer in optimizers:
                optimizer.step()
        assert_close(sf.full_state_dict(self.parallel), self.plain.state_dict(), **tolerances)
        return optimizers[0]

    def logits(self, model):
        with torch.no_grad():
            return whole(model(input_ids=BATCHES[replica(self.how)[0]]).logits)

    def assert_same_logits(self):
        assert_close(*map(self.logits, self))


def captures(model):
    inner = model.get_base_model().forward
    return vars(model).get("forward", inner)._function().capture_count


@pytest.mark.exhaustive
@pytest.mark.parametrize(("how", "order"), [("fsdp", BEFORE), ("tp", AFTER), ("dp_tp", BEFORE)])
def test_train_save_and_merge(how, order, tmp_path):
    base = functools.partial(llama, tie_word_embeddings=True)

    def run():
        twins = Twins(how, order, lambda: lora(task_type="CAUSAL_LM"), base)
        optimizer = twins.train()
        assert captures(twins.parallel) == 1
        with_state = [n for n, x in twins.parallel.named_parameters() if x in optimizer.state]
        assert len(with_state) == 4 and all("lora_" in name for name in with_state)
        twins.parallel.save_pretrained(tmp_path / "adapter")
        expected = twins.logits(twins.plain)
        loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
        assert_close(twins.logits(between_captures(loaded)), expected)

        merged = twins.parallel.merge_and_unload()
        assert merged.config.tie_word_embeddings
        assert_close(twins.logits(merged), expected)
        assert merged.explain(BATCHES[0]).kernels
        merged.save_pretrained(tmp_path / "merged")
        return expected

    expected = on_ranks_for(how, run)[0]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(loaded(BATCHES[0]).logits, expected)


@pytest.mark.parametrize(
    ("how", "order"), [("fsdp", BEFORE), exhaustive("tp", AFTER), exhaustive("dp", AFTER)]
)
def test_train_switch_and_merge(how, order, tmp_path):
    def run():
        twins = Twins(how, order)
        optimizer = twins.train()
        with_state = [n for n, x in twins.parallel.named_parameters() if x in optimizer.state]
        assert len(with_state) == 4 and all("lora_" in name for name in with_state)
        for model in twins:
            model.add_adapter("other", lora(r=3))
            model.set_adapter("other")
        twins.copy_weights()
        twins.train(steps=1)
        twins.parallel.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(Tiny(), tmp_path / "other")
        assert_close(twins.logits(loaded), twins.logits(twins.plain))
        counts = []
        for _ in range(2):
            with twins.parallel.disable_adapter(), twins.plain.disable_adapter():
                twins.assert_same_logits()
            twins.assert_same_logits()
            counts.append(captures(twins.parallel))
        assert counts[0] == counts[1]
        for model in twins:
            model.merge_adapter()
        twins.assert_same_logits()
        with twins.parallel.disable_adapter(), twins.plain.disable_adapter():
            twins.assert_same_logits()
        assert_close(*(twins.logits(x.merge_and_unload(safe_merge=True)) for x in twins))

    on_ranks_for(how, run)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("how", "order"), [("fsdp", AFTER), ("tp", AFTER), ("tp", BEFORE)])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, how, order, tmp_path):
    def run():
        twins = Twins(how, order, lambda: lora(**OPTIONS[name]))
        twins.train()
        assert captures(twins.parallel) == 1
        twins.parallel.save_pretrained(tmp_path)
        saved = load_file(tmp_path / "adapter_model.safetensors")
        assert_close(saved, peft.get_peft_model_state_dict(twins.plain))
        expected = twins.logits(twins.plain)
        for base in (Tiny(), parallelized(Tiny(), how)):
            assert_close(twins.logits(peft.PeftModel.from_pretrained(base, tmp_path)), expected)
        assert_close(twins.logits(twins.parallel.merge_and_unload()), expected)

    on_ranks_for(how, run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_float32_adapters_on_a_bfloat16_base(how):
    def run():
        twins = Twins(how, AFTER, base=lambda: Tiny(torch.bfloat16))
        twins.train(steps=1, rtol=0.05, atol=0.05)
        assert {x.dtype for x in gradients(twins.parallel).values()} == {torch.float32}
        twins.copy_weights()
        merged, expected = (sf.full_state_dict(x.merge_and_unload()) for x in twins)
        assert_close(merged, expected)

    on_ranks_for(how, run)


@pytest.mark.exhaustive
def test_dropout_draws_anew_without_a_new_capture():
    def run():
        twins = Twins("tp", AFTER, lambda: lora(lora_dropout=0.5))
        assert not torch.equal(twins.logits(twins.parallel), twins.logits(twins.parallel))
        assert captures(twins.parallel) == 1
        for model in twins:
            model.eval()
        twins.assert_same_logits()

    on_ranks_for("tp", run)


@pytest.mark.parametrize("how", ["dp", exhaustive("fsdp")])
def test_only_the_adapters_gradients_are_reduced(how):
    def run():
        model = Twins(how, BEFORE).parallel
        collectives = model.explain(BATCHES[0]).backward.collectives
        reduced = sum(x.nbytes for x in collectives if x.kind != "all_gather")
        assert 0 < reduced <= sum(x.nbytes for x in model.parameters() if x.requires_grad)

    on_ranks_for(how, run)


@pytest.mark.parametrize("order", [BEFORE, AFTER])
def test_adapters_are_split_like_their_layers(order):
    def run():
        layers = Twins("tp", order).parallel.get_base_model().layers
        q, down = layers.q_proj, layers.down_proj
        specs = [x.default.weight.spec for x in (q.lora_A, q.lora_B, down.lora_A, down.lora_B)]
        assert specs == [P(), P(sf.Split("tp", block=4)), P(None, "tp"), P()]
        assert (q.weight.spec, down.weight.spec) == (specs[1], specs[2])

    simulate(3, lambda _: run())


def test_the_plan_for_gpt2_takes_adapters():
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=32, n_positions=8)
    adapter = lora(target_modules=["c_attn"], fan_in_fan_out=True, use_dora=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapter)

    def run():
        parallel = sf.parallelize(model, sf.DeviceMesh(range(3), ["tp"]), sf.plans.gpt2(config))
        layer = parallel.transformer.h[0].attn.c_attn
        heads = sf.Split("tp", parts=3, block=4)
        assert (layer.weight.spec, layer.bias.spec) == (P(None, heads), P(heads))
        assert [x.default.weight.spec for x in (layer.lora_A, layer.lora_B)] == [P(), P(heads)]

    simulate(3, lambda _: run())


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_what_is_refused():
    def tied():
        return lora(target_modules=["embed_tokens"], ensure_weight_tying=True)

    def run():
        with pytest.raises(OptionError, match="before parallelize"):
            peft.get_peft_model(parallelized(Tiny(), "dp"), lora(init_lora_weights="pissa"))
        for order in (BEFORE, AFTER):
            with pytest.raises(OptionError, match="ensure_weight_tying"), torch.no_grad():
                Twins("dp", order, tied, lambda: llama(tie_word_embeddings=True))

    on_ranks_for("dp", run)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_merging_can_untie_the_embeddings():
    def run():
        config, base = lora(modules_to_save=["lm_head"]), llama(tie_word_embeddings=True)
        merged = peft.get_peft_model(parallelized(base, "dp"), config).merge_and_unload()
        assert not merged.config.tie_word_embeddings

    on_ranks_for("dp", run)


@pytest.mark.exhaustive
def test_generate_runs_compiled_on_each_ranks_prompts():
    def run():
        twins = Twins("fsdp", BEFORE, lambda: lora(task_type="CAUSAL_LM"), llama)
        prompts = BATCHES[replica("fsdp")[0]]
        assert_close(*(x.generate(prompts, max_new_tokens=2, do_sample=False) for x in twins))
        assert twins.parallel.get_base_model().forward._function().capture_count

    on_ranks_for("fsdp", run)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("how", "order"), [("fsdp", AFTER), ("tp", AFTER), ("fsdp", BEFORE)])
def test_prompt_tuning(how, order, tmp_path):
    def config():
        return peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)

    def run():
        twins = Twins(how, order, config, llama)
        twins.train()
        twins.parallel.save_pretrained(tmp_path)
        saved = load_file(tmp_path / "adapter_model.safetensors")
        assert_close(saved, peft.get_peft_model_state_dict(twins.plain))

    on_ranks_for(how, run)


@pytest.mark.exhaustive
def test_transformers_own_add_adapter(tmp_path):
    def run():
        parallel, plain = parallelized(llama(), "tp"), between_captures(llama())
        for model in (parallel, plain):
            model.add_adapter(lora())
        plain.load_state_dict(sf.full_state_dict(parallel))
        for model in (parallel, plain):
            model(BATCHES[0], labels=BATCHES[0]).loss.backward()
        assert_close(gradients(parallel), gradients(plain))
        parallel.save_pretrained(tmp_path)
        again = parallelized(llama(), "tp")
        again.load_adapter(tmp_path)
        assert_close(sf.full_state_dict(again), plain.state_dict())

    on_ranks_for("tp", run)


@pytest.mark.exhaustive
def test_another_kind_of_adapter_and_a_copy_of_its_model(tmp_path):
    def config():
        layers = {"target_modules": ["q_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
        return peft.IA3Config(init_ia3_weights=False, **layers)

    def run():
        twins = Twins("dp_tp", BEFORE, config)
        original, twins.parallel = twins.parallel, copy.deepcopy(twins.parallel)
        twins.train(steps=1)
        assert not gradients(original)
        twins.parallel.save_pretrained(tmp_path)
        saved = load_file(tmp_path / "adapter_model.safetensors")
        assert_close(saved, peft.get_peft_model_state_dict(twins.plain))

    on_ranks_for("dp_tp", run)
