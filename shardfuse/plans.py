"""Tensor-parallel plans for transformers' model families, to pass to `parallelize` or to copy.

Each takes the model's config. A layer then needs two all-reduces, and whole heads stay together
however many ranks there are. With `vocabulary`, the embedding and the output head are sharded too:
that saves their memory and time, for one more all-reduce and a gather of the logits.
They also fit a model that has peft's adapters.
"""

from typing import Any

from shardfuse.frontend.pytorch.specs import P, Split

__all__ = ["gpt2", "llama"]

# peft renames a layer's `weight` to `base_layer.weight`, or to `original_module.weight` and
# `modules_to_save.default.weight`. These match either name, and none of the adapters' own matrices.
WEIGHT, BIAS, WEIGHT_OR_BIAS, EMBEDDING = "[bw]*t", "b*s", "[bw]*", "[bmow]*t"


def gpt2(config: Any, axis: str = "tp", vocabulary: bool = False) -> dict[str, P]:
    """Its weights are stored [in, out], with the query, the key and the value side by side."""
    head = config.n_embd // config.n_head
    return {
        f"*.attn.c_attn.{WEIGHT}": P(None, Split(axis, parts=3, block=head)),
        f"*.attn.c_attn.{BIAS}": P(Split(axis, parts=3, block=head)),
        f"*.attn.c_proj.{WEIGHT}": P(Split(axis, block=head)),
        f"*.mlp.c_fc.{WEIGHT}": P(None, axis),
        f"*.mlp.c_fc.{BIAS}": P(axis),
        f"*.mlp.c_proj.{WEIGHT}": P(axis),
    } | ({f"*wte.{EMBEDDING}": P(axis)} if vocabulary else {})


def llama(config: Any, axis: str = "tp", vocabulary: bool = False) -> dict[str, P]:
    """Query heads go to the rank that has their key and value head."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    group = head * config.num_attention_heads // config.num_key_value_heads
    return {
        f"*.q_proj.{WEIGHT_OR_BIAS}": P(Split(axis, block=group)),
        f"*.[kv]_proj.{WEIGHT_OR_BIAS}": P(Split(axis, block=head)),
        f"*.o_proj.{WEIGHT}": P(None, Split(axis, block=group)),
        f"*.gate_proj.{WEIGHT_OR_BIAS}": P(axis),
        f"*.up_proj.{WEIGHT_OR_BIAS}": P(axis),
        f"*.down_proj.{WEIGHT}": P(None, axis),
    } | {f"*{name}.{EMBEDDING}": P(axis) for name in ("embed_tokens", "lm_head") if vocabulary}
