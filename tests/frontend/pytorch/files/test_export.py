"""A parallelized model's `save_pretrained` writes what transformers' own would."""

import copy
import json
import time
import weakref
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter

import shardfuse as sf
from shardfuse import P
from shardfuse.frontend.pytorch.files import export
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.files.interruptions import after_each_failure, as_if_killed
from tests.frontend.pytorch.files.test_checkpoints import PAIR, STAGES, exactly
from tests.frontend.pytorch.one_device import filled
from tests.test_files import full_disk

ROWS = {"*.weight": P("x")}
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SINGLE, SHARDS, MORE_SHARDS = ({}, {"max_shard_size": 1500}, {"max_shard_size": 1000})
TOKENS = torch.tensor([[1, 5, 3]])


def new(kind="llama", scale=1, **options):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, **SIZES, **heads, **options)
    model = filled(AutoModelForCausalLM.from_config(config)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.mul_(scale)
    return model


def contents(folder):
    def read(file):
        return load_file(file) if file.suffix == ".safetensors" else file.read_text()

    return {file.name: read(file) for file in folder.iterdir()}


def check_same_files(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for name, content in theirs.items():
        if isinstance(content, dict):
            exactly(ours[name], content)
        else:
            assert ours[name] == content


def check_as_transformers(folder, model, plan=ROWS, ranks=2, **options):
    def save(job):
        sf.parallelize(model, PAIR, plan).save_pretrained(folder / "ours", **options)
        assert (folder / "ours" / "generation_config.json").exists()

    simulate(ranks, save)
    model.save_pretrained(folder / "theirs", **options)
    check_same_files(folder / "ours", folder / "theirs")


@pytest.mark.parametrize("options", [SINGLE, SHARDS, {"variant": "x"}, SHARDS | {"variant": "x"}])
def test_the_files_are_transformers_own(tmp_path, options):
    model = new(tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 7
    check_as_transformers(tmp_path, model, **options)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", variant=options.get("variant"))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.max_new_tokens == 7
    exactly(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("options", [SINGLE, {"save_original_format": False}])
def test_weights_that_are_split_and_renamed_as_they_are_saved(tmp_path, options):
    model = new("mixtral", num_local_experts=3).bfloat16()
    check_as_transformers(tmp_path, model, {"*.experts.*": P("x")}, **options)
    assert (options is SINGLE) == ("experts.2.w3" in str(contents(tmp_path / "ours")))
    export.save_pretrained(model, tmp_path / "shards", max_shard_size=300, **options)
    exactly(
        AutoModelForCausalLM.from_pretrained(tmp_path / "shards").state_dict(), model.state_dict()
    )


def test_weights_that_are_joined_as_they_are_saved(tmp_path):
    model = new()
    model._weight_conversions = [WeightConverter("kv_proj", ["k_proj", "v_proj"], [Chunk(0)])]
    check_as_transformers(tmp_path, model)
    assert "kv_proj" in str(contents(tmp_path / "ours"))


@pytest.mark.exhaustive
def test_stages(tmp_path):
    plan = {"*.mlp.*": (P("x"), STAGES[1]), "*.self_attn.*": (P(), sf.DeviceMesh([2]))}
    check_as_transformers(tmp_path, new(), plan, ranks=3)


@pytest.mark.exhaustive
def test_adapters_that_transformers_added(tmp_path):
    from peft import LoraConfig

    (model := new()).add_adapter(LoraConfig(target_modules=["q_proj"]))
    check_as_transformers(tmp_path, filled(model))


class Published(nn.Linear, PyTorchModelHubMixin):
    pass


def test_a_model_of_another_library(tmp_path):
    model = Published(2, 4)
    (tmp_path / "README.md").write_text("mine")
    simulate(2, lambda job: sf.parallelize(model, PAIR, {"*": P("x")}).save_pretrained(tmp_path))
    exactly(load_file(tmp_path / "model.safetensors"), model.state_dict())
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_copy_and_a_given_state_dict(tmp_path):
    def save(job):
        parallel = sf.parallelize(model, PAIR, ROWS)
        for parameter in (doubled := copy.deepcopy(parallel)).parameters():
            parameter.mul_(2)
        doubled.save_pretrained(save_directory=tmp_path / "copy")
        parallel.save_pretrained(tmp_path / "given", state_dict=doubled.state_dict())
        wholes = sf.full_state_dict(doubled)
        if job.rank() == 0:
            parallel.save_pretrained(tmp_path / "wholes", state_dict=wholes)
        job.barrier()

    model = new(tie_word_embeddings=True)
    simulate(2, save)
    new(scale=2, tie_word_embeddings=True).save_pretrained(tmp_path / "theirs")
    for name in ("copy", "given", "wholes"):
        check_same_files(tmp_path / name, tmp_path / "theirs")


def test_a_rank_holds_one_whole_tensor_at_a_time(tmp_path):
    earlier, gather = {0: [], 1: []}, export.moved

    def moved(*arguments):
        own = earlier[sf.multidevice.Communicator.instance().rank()]
        assert not any(memory() is not None for memory in own)
        own.append(weakref.ref((whole := gather(*arguments)).local.untyped_storage()))
        return whole

    with mock.patch.object(export, "moved", moved):
        check_as_transformers(tmp_path, new("mixtral"), {"*": P("x"), "*inv_freq": P()})
    assert len(earlier[0]) == len(new("mixtral").state_dict())


def test_rank_0_may_save_alone_what_it_holds_and_others_that_call_wait(tmp_path):
    def save(job):
        parallel = sf.parallelize(model, PAIR, {}, data_parallel="x")
        for name in ("alone", "again"):
            if job.rank() == 0:
                parallel.save_pretrained(tmp_path / name)
        job.barrier()
        time.sleep(0.2 * (job.rank() == 0))
        parallel.save_pretrained(tmp_path / "again", **SHARDS)
        assert (tmp_path / "again" / "model.safetensors.index.json").exists()

    model = new()
    simulate(2, save)
    model.save_pretrained(tmp_path / "theirs")
    check_same_files(tmp_path / "alone", tmp_path / "theirs")


def test_rank_0_alone_cannot_save_shards(tmp_path):
    def save(job):
        parallel = sf.parallelize(model, PAIR, ROWS)
        with pytest.raises(sf.ShardfuseError, match="out of step" if job.rank() else "every rank"):
            job.barrier() if job.rank() else parallel.save_pretrained(tmp_path)

    model = new()
    simulate(2, save)
    assert not contents(tmp_path)


@pytest.mark.parametrize("plan", [ROWS, {}])
def test_every_rank_hears_of_a_failure_and_can_go_on(tmp_path, plan):
    def save(job):
        parallel = sf.parallelize(model, PAIR, plan)
        with pytest.raises(sf.ShardfuseError, match="File exists"):
            parallel.save_pretrained(tmp_path / "file")
        with pytest.raises(sf.ShardfuseError, match="has no push_to_hub"):
            parallel.save_pretrained(tmp_path, push_to_hub=True)
        with pytest.raises(sf.ShardfuseError, match="is on the meta device"):
            sf.parallelize(unmade, PAIR, plan).save_pretrained(tmp_path)
        parallel.save_pretrained(tmp_path / "folder")

    (tmp_path / "file").touch()
    model, unmade = new(), new().to("meta")
    simulate(2, save)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["file", "folder"]


def test_a_full_disk(tmp_path):
    new().save_pretrained(tmp_path / "theirs")
    export.save_pretrained(new(), tmp_path / "ours")
    with pytest.raises(sf.ShardfuseError, match="too large"), full_disk():
        export.save_pretrained(new(scale=2), tmp_path / "ours")
    check_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_a_dry_run_writes_nothing(tmp_path):
    with dry_run(0, 2, print):
        model = AutoModelForCausalLM.from_config(transformers.GPT2Config(n_layer=1))
        sf.parallelize(model, PAIR, {}).save_pretrained(tmp_path)
    assert not contents(tmp_path)


CHANGES = {
    "one file": (SINGLE, SINGLE, {}),
    "into shards": (SINGLE, SHARDS, {}),
    "into one file": (SHARDS, SINGLE, {}),
    "shards of the same names": (SHARDS, SHARDS, {}),
    "another model in fewer shards": (MORE_SHARDS, SHARDS, {"attention_bias": True}),
    "another model in one file": (SINGLE, SINGLE, {"attention_bias": True}),
}


@pytest.mark.parametrize(
    "change",
    [x if x == "one file" else pytest.param(x, marks=pytest.mark.exhaustive) for x in CHANGES],
)
def test_a_kill_or_a_failure_at_each_file_operation(tmp_path, change):
    before, after, settings = CHANGES[change]

    def scale_in(folder):
        state = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        scale = 1 if torch.equal(state["lm_head.weight"], models[1].lm_head.weight) else 2
        exactly(state, models[scale].state_dict())
        return scale

    def save(folder):
        export.save_pretrained(models[2], folder, **after)

    models, folder = {1: new(), 2: new(scale=2, **settings)}, tmp_path / "ours"
    for path, model, options in ((folder, models[1], before), (tmp_path / "new", models[2], after)):
        models[1].save_pretrained(path, variant="other", **SHARDS)
        model.save_pretrained(path, **options)
        (path / "tokenizer.json").write_text(json.dumps("mine"))
    found = {(has_raised, scale_in(x)) for x, has_raised in after_each_failure(folder, save)}
    assert found == {(True, 1), (True, 2), (False, 2)}
    copies = as_if_killed(folder, lambda: save(folder))
    scales = [*map(scale_in, copies)]
    assert scales == sorted(scales) and set(scales) == {1, 2}
    for each in copies:
        save(each)
        check_same_files(each, tmp_path / "new")
