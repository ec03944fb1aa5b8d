"""Tensor-parallel plans for transformers' model families, to pass to `parallelize` or to copy.

Each takes the model's config. A layer then needs two all-reduces, and whole heads stay together
however many ranks there are. With `vocabulary`, the embedding and the output head are sharded too:
that saves their memory and time, for one more all-reduce and a gather of the logits.
"""

from typing import Any

from shardfuse.frontend.pytorch.specs import P, Split

__all__ = ["gpt2", "llama"]


def gpt2(config: Any, axis: str = "tp", vocabulary: bool = False) -> dict[str, P]:
    """Its weights are stored [in, out], with the query, the key and the value side by side."""
    head = config.n_embd // config.n_head
    return {
        "*.attn.c_attn.weight": P(None, Split(axis, parts=3, block=head)),
        "*.attn.c_attn.bias": P(Split(axis, parts=3, block=head)),
        "*.attn.c_proj.weight": P(Split(axis, block=head)),
        "*.mlp.c_fc.weight": P(None, axis),
        "*.mlp.c_fc.bias": P(axis),
        "*.mlp.c_proj.weight": P(axis),
    } | ({"*wte.weight": P(axis)} if vocabulary else {})


def llama(config: Any, axis: str = "tp", vocabulary: bool = False) -> dict[str, P]:
    """Query heads go to the rank that has their key and value head.

    `[wb]*` is a layer's weight and its bias, and none of an adapter's matrices.
    """
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    group = head * config.num_attention_heads // config.num_key_value_heads
    return {
        "*.q_proj.[wb]*": P(Split(axis, block=group)),
        "*.[kv]_proj.[wb]*": P(Split(axis, block=head)),
        "*.o_proj.weight": P(None, Split(axis, block=group)),
        "*.gate_proj.[wb]*": P(axis),
        "*.up_proj.[wb]*": P(axis),
        "*.down_proj.weight": P(None, axis),
    } | (dict.fromkeys(["*embed_tokens.weight", "lm_head.weight"], P(axis)) if vocabulary else {})
