"""transformers' models, from the files that it writes, under the plans that they declare."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardfuse as sf
from shardfuse.errors import InputError, ShardingError
from shardfuse.frontend.pytorch.files.weight_files import Stored
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import whole
from tests.frontend.pytorch.ranks import kinds

IDS = torch.tensor([[5, 9, 33, 7, 21], [8, 8, 40, 3, 11]])
DECODER = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
GROUPED = DECODER | {"num_key_value_heads": 2, "head_dim": 8}
DENSE = {
    "Qwen3": GROUPED,
    "Qwen2": DECODER | {"num_key_value_heads": 2},
    "Gemma2": GROUPED,
    "Phi3": DECODER,
    "GPTNeoX": DECODER,
    "Starcoder2": DECODER | {"num_key_value_heads": 1},
}
EXPERTS = {
    "Mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen3Moe": GROUPED | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
}


def saved(folder, family, settings=None, head="ForCausalLM"):
    """No two of its tensors are alike, so a mix-up shows."""
    model_class = getattr(transformers, family + head)
    model = model_class(model_class.config_class(**settings or (DENSE | EXPERTS)[family])).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    model.save_pretrained(folder)
    return model


def on_each_rank(count, folder, use, plan=sf.plans.tensor_parallel, **options):
    mesh = sf.DeviceMesh(range(count), ["tp"])
    return simulate(count, lambda _: use(sf.from_pretrained(folder, mesh, plan, **options)))


def trained(model):
    output = model(IDS, labels=IDS, use_cache=False)
    output.loss.backward()
    return whole({"logits": output.logits} | {n: x.grad for n, x in model.named_parameters()})


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("Mixtral", 2),
        *(pytest.param(x, 3, marks=pytest.mark.exhaustive) for x in DENSE | EXPERTS),
    ],
)
def test_it_trains_as_on_one_device_and_no_weight_travels(tmp_path, family, ranks):
    expected = trained(saved(tmp_path, family))

    def use(model):
        torch.testing.assert_close(trained(model), expected)
        with torch.no_grad():
            plan = model.explain(IDS[:1, :3], use_cache=False)
        assert all(x.nbytes < 32 * 32 * 4 for x in plan.collectives), plan
        sums = 1 if family == "GPTNeoX" else 2  # its attention and its MLP are added first
        assert family in EXPERTS or kinds(plan) == {"all_reduce": sums}, plan
        # Every rank has a router, and a single head of keys or values.
        matrices = [x for n, x in model.named_parameters() if ".layers." in n and x.numel() > 256]
        return sum(x.local.numel() for x in matrices) / sum(x.numel() for x in matrices)

    assert sum(on_each_rank(ranks, tmp_path, use)) == pytest.approx(1)


@pytest.mark.parametrize(
    "spec", [sf.P("tp"), sf.P(None, sf.Split("tp", parts=2)), sf.P(None, None, "tp")], ids=str
)
def test_a_rank_reads_only_its_part_of_stacked_experts(tmp_path, monkeypatch, spec):
    expected, counts, chunks = saved(tmp_path, "Qwen3Moe").state_dict(), [], Stored.chunks

    def counted(source, region):
        counts.append(region.count * (".experts." in source.name))
        return chunks(source, region)

    monkeypatch.setattr(Stored, "chunks", counted)
    for found in on_each_rank(3, tmp_path, sf.full_state_dict, {"*.experts.*": spec}):
        torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)
    assert sum(counts) == sum(x.numel() for name, x in expected.items() if ".experts." in name)


def test_a_missing_expert(tmp_path):
    saved(tmp_path, "Mixtral")
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if ".2.w3." not in name}, file)
    with pytest.raises(InputError, match=r"cannot make .*gate_up_proj"):
        on_each_rank(2, tmp_path, None)


@pytest.mark.parametrize("are_saved_apart", [False, True])
def test_tied_weights_and_a_sharded_vocabulary(tmp_path, are_saved_apart):
    model = saved(tmp_path, "Qwen3", GROUPED | {"tie_word_embeddings": not are_saved_apart})
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"tie_word_embeddings": True}))

    def use(parallel):
        torch.testing.assert_close(sf.full_state_dict(parallel), dict(model.state_dict()))
        head = parallel.lm_head.weight
        assert (head is not parallel.model.embed_tokens.weight) == are_saved_apart
        assert head.spec == sf.P("tp")

    on_each_rank(2, tmp_path, use, lambda x: sf.plans.tensor_parallel(x, vocabulary=True))


def test_another_class_and_type(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    saved(tmp_path, "T5", sizes | {"decoder_start_token_id": 0}, "ForConditionalGeneration")
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path)
    model_class = transformers.AutoModelForSeq2SeqLM
    expected = model_class.from_pretrained(tmp_path, dtype=torch.float16).state_dict()
    assert {x.dtype for x in expected.values()} == {torch.float16, torch.float32}
    with pytest.warns(UserWarning, match="rounds"):
        (found,) = on_each_rank(
            1, tmp_path, lambda x: x, {}, model_class=model_class, dtype=torch.float16
        )
    torch.testing.assert_close({n: x.local for n, x in found.state_dict().items()}, dict(expected))
    assert found.generation_config.max_new_tokens == 7 and not found.training


def test_what_is_refused(tmp_path):
    with pytest.raises(InputError, match="no folder"):
        on_each_rank(1, tmp_path / "absent", None)
    with pytest.raises(ShardingError, match="declares no tp_plan"):
        sf.plans.tensor_parallel(torch.nn.Linear(2, 2))
