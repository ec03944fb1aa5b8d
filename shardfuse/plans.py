"""Tensor-parallel plans for transformers' models, to pass to `parallelize` or to copy.

A layer then needs two all-reduces, and whole heads stay together however many ranks there are. With
`vocabulary`, the embedding and the output head are sharded too: that saves their memory and time,
for one more all-reduce and a gather of the logits.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.specs import P, Split

__all__ = ["gpt2", "llama", "tensor_parallel"]


def tensor_parallel(model: Any, axis: str = "tp", vocabulary: bool = False) -> dict[str, P]:
    """From the `tp_plan` and the `ep_plan` that the model declares."""
    if getattr(getattr(model, "config", None), "model_type", None) == "gpt2":  # which declares none
        return gpt2(model.config, axis, vocabulary)
    styles = {**getattr(model, "tp_plan", {}), **getattr(model, "ep_plan", {})}
    ends = [model.get_input_embeddings(), model.get_output_embeddings()] if styles else []
    plan: dict[str, P] = {}
    blocks = defaultdict[str, dict[str, str]](dict)
    for name, module in model.named_modules():
        style = _style_of(name, styles)
        if (
            isinstance(module, nn.Linear)
            and module not in ends
            and re.search("colwise|rowwise", style)
        ):
            block, _, layer = name.rpartition(".")
            blocks[block][layer] = style
        for own, _ in module.named_parameters(name, recurse=False):
            if _style_of(own, styles) == "grouped_gemm":
                plan[own] = P(axis)
    for block, layers in blocks.items():
        cuts = _cuts_of_block(model.get_submodule(block), layers, axis)
        plan |= {f"{block}.{name}".lstrip("."): spec for name, spec in cuts.items()}
    if not plan:
        raise ShardingError(
            f"{type(model).__name__} declares no tp_plan for its layers; let autoplan choose, or "
            'write patterns and specs, such as {"*.fc1.weight": P("tp"), '
            '"*.fc2.weight": P(None, "tp")}'
        )
    for name, module in model.named_modules() if vocabulary else ():
        if module in ends:
            plan |= {own: P(axis) for own, _ in module.named_parameters(name, recurse=False)}
    return plan


def _style_of(name: str, styles: Mapping[str, str]) -> str:
    return styles.get(name) or styles.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), "")


def _cuts_of_block(block: nn.Module, styles: Mapping[str, str], axis: str) -> dict[str, P]:
    """An attention's or an MLP's first layers are cut by their outputs, its last by its inputs."""
    layers: dict[str, Any] = {name: block.get_submodule(name) for name in styles}
    opening = {name: x.out_features for name, x in layers.items() if "colwise" in styles[name]}
    closing = {name: x.in_features for name, x in layers.items() if name not in opening}
    head = getattr(block, "head_dim", None) or getattr(block, "head_size", None)
    # A single head of keys and values serves all queries, so every rank has it.
    opening = {name: width for name, width in opening.items() if width != head}
    inner = list(closing.values())
    groups = _head_groups(block, head, [*opening.values(), *inner])
    cuts = {
        f"{name}.weight": P(None, Split(axis, block=width // (groups or width)))
        for name, width in closing.items()
    }
    for name, width in opening.items():
        is_fused = re.search("packed|gather", styles[name]) and len(opening) == len(inner) == 1
        parts = width // inner[0] if is_fused and not width % inner[0] else 1
        spec = P(Split(axis, parts, width // parts // groups if groups else 1))
        cuts |= {own: spec for own, _ in layers[name].named_parameters(name, recurse=False)}
    return cuts


def _head_groups(block: nn.Module, head: int | None, widths: list[int]) -> int | None:
    """How many heads of keys and values an attention has. Each stays with its heads of queries."""
    if head and not any(width % head for width in widths):
        return math.gcd(*(width // head for width in widths))
    heads = getattr(block, "num_heads", None)
    return heads if heads and not any(width % heads for width in widths) else None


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
