"""Tiny, random models of transformers, and inputs for which each gives a loss."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import torch
import transformers

import shardfuse as sf
from shardfuse.errors import ShardingError

WORDS, PICTURE = 50, 49
# A configuration takes those of these that it has.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embed_dim"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "embedding_size", "projection_dim"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "n_inner", "hidden_dim"], 40),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 40),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_target_positions"], 64),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **{"num_key_value_heads": 2, "head_dim": 8, "d_kv": 8, "num_experts_per_tok": 2},
    **{"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"decoder_start_token_id": 1, "sliding_window": 5, "image_size": 16, "patch_size": 8},
}


def _generator():
    return torch.Generator().manual_seed(0)


def _words(length):
    return torch.randint(3, PICTURE, (2, length), generator=_generator())


def _floats(*shape):
    return torch.randn(2, *shape, generator=_generator())


def text():
    """The first row starts with padding."""
    ids, mask = _words(7), torch.ones(2, 7, dtype=torch.long)
    mask[0, :2] = 0
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.where(mask.roll(1, 1) > 0, -100),
    }


def translation():
    return text() | {"labels": _words(5)}


def pictures():
    return {"pixel_values": _floats(3, 16, 16), "labels": torch.tensor([0, 1])}


def spectrograms():
    return {"input_features": _floats(6, 24), "labels": _words(5)}


def waves():
    return {"input_values": _floats(60), "labels": torch.tensor([0, 1])}


def captions():
    return {"input_ids": _words(7), "pixel_values": _floats(3, 16, 16), "return_loss": True}


def illustrated_text():
    ids = _words(9)
    ids[0, 2:6] = ids[1, :4] = PICTURE
    return {"input_ids": ids, "labels": ids.clone(), "pixel_values": _floats(3, 16, 16)}


class Architecture(NamedTuple):
    head: str
    inputs: Any
    settings: dict[str, Any]


def _each(head, inputs, names="", **special):
    listed = {name: {} for name in names.split()} | special
    return {name: Architecture(head, inputs, settings) for name, settings in listed.items()}


def _small(config_class, settings=None):
    known = {field.name for field in dataclasses.fields(config_class)}
    return config_class(**{key: x for key, x in SMALL.items() if key in known} | (settings or {}))


TWO = {"num_hidden_layers": 2}
STATES = {"state_size": 4, "time_step_rank": 4}
WAVES = {
    **{"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [4, 3]},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8},
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
ARCHITECTURES = {
    **_each(
        "ForCausalLM",
        text,
        "Llama Mistral Qwen2 Qwen3 Phi Phi3 Olmo2 Granite Cohere StableLm Starcoder2 GPTNeoX OPT "
        "Bloom Falcon Mixtral Qwen2Moe Qwen3Moe Olmoe GraniteMoe",
        Gemma2=TWO,
        Gemma3=TWO | {"layer_types": ["sliding_attention", "full_attention"]},
        GPTJ={"rotary_dim": 4},
        GptOss=TWO,
        Mamba=STATES,
        FalconMamba=STATES,
        Jamba=TWO | {"attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
        Lfm2=TWO | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    ),
    **_each("LMHeadModel", text, "GPT2"),
    **_each(
        "ForMaskedLM",
        text,
        "Bert Roberta DistilBert Albert Electra",
        DebertaV2={
            "relative_attention": True,
            "position_buckets": 4,
            "pos_att_type": ["p2c", "c2p"],
        },
    ),
    **_each(
        "ForConditionalGeneration", translation, "Bart Pegasus", T5={"decoder_start_token_id": 0}
    ),
    **_each(
        "ForImageClassification",
        pictures,
        "ViT",
        Dinov2={"use_swiglu_ffn": True},  # transformers splits a weight as it loads it
        ResNet=STAGES | {"embedding_size": 8},
        RegNet=STAGES | {"embedding_size": 8, "groups_width": 4},
        ConvNext=STAGES | {"patch_size": 4, "num_stages": 2},
        Swin={"patch_size": 4, "depths": [2], "num_heads": [4], "window_size": 2, "num_layers": 1},
    ),
    **_each(
        "ForConditionalGeneration",
        spectrograms,
        Whisper={"num_mel_bins": 6, "max_source_positions": 12, "begin_suppress_tokens": None},
    ),
    **_each("ForSequenceClassification", waves, Wav2Vec2=WAVES, Hubert=WAVES),
    **_each(
        "Model",
        captions,
        CLIP={"text_config": "CLIPTextConfig", "vision_config": "CLIPVisionConfig"},
    ),
    **_each(
        "ForConditionalGeneration",
        illustrated_text,
        Llava={"text_config": "LlamaConfig", "vision_config": "CLIPVisionConfig"}
        | {"image_token_index": PICTURE, "image_seq_length": 4, "vision_feature_layer": -1},
    ),
}


def tiny(name):
    """No two of its tensors are alike, so a mix-up shows."""
    head, _, settings = ARCHITECTURES[name]
    model_class = getattr(transformers, name + head)
    parts = {
        key: _small(getattr(transformers, kind))
        for key, kind in settings.items()
        if key.endswith("_config")
    }
    torch.manual_seed(0)
    model = model_class(_small(model_class.config_class, settings | parts)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) - 0.5, alpha=0.2)
    return model


def plan_for(model):
    """Its own, or else its matrices cut by their outputs and their inputs in turn."""
    with contextlib.suppress(ShardingError):
        return sf.plans.tensor_parallel(model)
    names = [name for name, x in model.named_parameters() if x.ndim > 1]
    return {name: sf.P(None, "tp") if n % 2 else sf.P("tp") for n, name in enumerate(names)}
