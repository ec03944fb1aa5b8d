"""transformers' architectures, from a saved checkpoint to gradients and generated tokens."""

import re
from pathlib import Path

import pytest
import torch

import shardfuse as sf
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.architectures import ARCHITECTURES, plan_for, tiny
from tests.frontend.pytorch.one_device import whole

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def outcome(model, inputs):
    """Its tensors, and the tokens that it generates. The parameters gain their gradients."""
    output = model(**inputs)
    output.loss.backward()
    found = {key: x for key, x in output.items() if isinstance(x, torch.Tensor)}
    if model.can_generate():
        prompt = {key: x for key, x in inputs.items() if key != "labels"}
        found["tokens"] = model.generate(**prompt, min_new_tokens=3, max_new_tokens=3)
    return whole(found)


def gradients(model, scale=1):
    return {
        name: torch.zeros(x.shape) if x.grad is None else whole(x.grad) * scale
        for name, x in model.named_parameters()
    }


def assert_close(found, expected):
    """Within float32's rounding of the largest, as some gradients are nothing but rounding."""
    floats = [x.abs().max().item() for x in expected.values() if x.is_floating_point()]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * max(floats))


@pytest.mark.exhaustive
@every_architecture
def test_tensor_parallel(tmp_path, name):
    (model := tiny(name)).save_pretrained(tmp_path)
    expected = outcome(model, ARCHITECTURES[name].inputs())

    def run(job):
        mesh = sf.DeviceMesh([0, 1], ["tp"])
        parallel = sf.from_pretrained(tmp_path, mesh, plan_for, model_class=type(model))
        assert_close(outcome(parallel, ARCHITECTURES[name].inputs()), expected)
        assert_close(gradients(parallel), gradients(model))

    simulate(2, run)


@pytest.mark.exhaustive
@every_architecture
def test_fsdp(tmp_path, name):
    (model := tiny(name)).save_pretrained(tmp_path)
    inputs = ARCHITECTURES[name].inputs()
    # The second rank has the second row twice.
    batches = [inputs, {k: x[[1, 1]] if torch.is_tensor(x) else x for k, x in inputs.items()}]
    expected = [outcome(model, batch) for batch in batches]
    plan = {name: sf.P("dp", stored="dp") for name, x in model.named_parameters() if x.ndim}

    def run(job):
        mesh, options = sf.DeviceMesh([0, 1], ["dp"]), {"model_class": type(model)}
        parallel = sf.from_pretrained(tmp_path, mesh, plan, data_parallel="dp", **options)
        assert_close(outcome(parallel, batches[job.rank()]), expected[job.rank()])
        assert_close(gradients(parallel), gradients(model, 1 / 2))

    simulate(2, run)


def test_the_docs_list_them():
    page = (Path(__file__).parents[4] / "docs/models.md").read_text()
    table = page.partition("## Tested architectures")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"`(\w+)`", table[table.index("|") :])) == sorted(ARCHITECTURES)
