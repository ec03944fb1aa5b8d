"""Published models give transformers' tokens on two ranks. They are downloaded."""

import pytest
import torch
import transformers

import shardfuse as sf
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import whole

pytestmark = pytest.mark.exhaustive
MESH = sf.DeviceMesh([0, 1], ["tp"])
BY_OUTPUTS, BY_INPUTS = sf.P(sf.Split("tp", block=64)), sf.P(None, sf.Split("tp", block=64))


def assert_same_tokens(name, model_class, plan, inputs):
    expected = model_class.from_pretrained(name).generate(**inputs, max_new_tokens=12)
    assert expected.shape[1] > 1

    def run(job):
        model = sf.from_pretrained(name, MESH, plan, model_class=model_class)
        return whole(model.generate(**inputs, max_new_tokens=12))

    torch.testing.assert_close(simulate(2, run), [expected] * 2)


def test_flan_t5():
    name, prompts = (
        "google/flan-t5-small",
        ["Translate to German: How old are you?", "What is ice?"],
    )
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        prompts, padding=True, return_tensors="pt"
    )
    plan = {"*.[qkv].weight": BY_OUTPUTS, "*.wi_?.*": BY_OUTPUTS, "*o.weight": BY_INPUTS}
    assert_same_tokens(name, transformers.AutoModelForSeq2SeqLM, plan, inputs)


def test_whisper():
    name, seconds = "openai/whisper-tiny", torch.arange(48000) / 16000
    siren = torch.sin(2 * torch.pi * 500 * seconds + 300 * torch.sin(6 * seconds)).numpy()
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(
        siren, sampling_rate=16000, return_tensors="pt"
    )
    plan = {"*.[qkv]_proj.*": BY_OUTPUTS, "*.fc1.*": BY_OUTPUTS}
    plan |= {"*.out_proj.weight": BY_INPUTS, "*.fc2.weight": BY_INPUTS}
    assert_same_tokens(name, transformers.AutoModelForSpeechSeq2Seq, plan, inputs)
