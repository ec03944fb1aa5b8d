"""peft's adapters. Simulated ranks share a generator, so each draws other initial values."""

import functools

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import shardfuse as sf
from shardfuse.frontend.pytorch.capture.capture import _ONE_AT_A_TIME
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.api.integrations.models import llama, parallelized, replica, tokens
from tests.frontend.pytorch.data_parallel.twins import gradients
from tests.frontend.pytorch.one_device import whole

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
BATCHES = [tokens(0, 2, 5), tokens(1, 3, 4)]
BEFORE, AFTER = "before_parallelize", "after_parallelize"


def lora(**options):
    usual = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **usual | options)


def on_ranks_for(how, program):
    return simulate(4 if "_" in how else 2, lambda _: program())


def between_captures(model):
    """While any simulated rank captures, torch tells every thread that it is compiling."""
    forward = model.get_base_model().model.forward

    def locked(*arguments, **named):
        with _ONE_AT_A_TIME:
            return forward(*arguments, **named)

    model.get_base_model().model.forward = locked
    return model


class Twins:
    def __init__(self, how, order, config=lora, base=llama):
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


@pytest.mark.parametrize(
    ("how", "order"),
    [
        ("fsdp", BEFORE),
        ("tp", AFTER),
        *(exhaustive(how, BEFORE) for how in ("tp", "dp", "dp_tp")),
        *(exhaustive(how, AFTER) for how in ("fsdp", "dp", "dp_tp")),
    ],
)
def test_train_save_and_merge(how, order, tmp_path):
    base = functools.partial(llama, tie_word_embeddings=True)

    def run():
        twins = Twins(how, order, base=base)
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
