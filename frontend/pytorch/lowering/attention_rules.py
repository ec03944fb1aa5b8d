"""Attention as a capture records it, and ATen's ops for each of its kernels, as the IR's one op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from shardfuse.frontend.ops.random_ops import RngState
from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.lowering.site import Declined, Rules, Site, decline_if
from shardfuse.frontend.pytorch.torch_private import schema_of
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import floor_div
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.ops.attrs import AttentionAttrs
from shardfuse.ir.ops.shapes import with_size

RULES = Rules()
_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")


@RULES.add("seed")
def _seed(at: Site) -> TensorView:
    return at.host_seed()


@RULES.add("attention attention_backward")
def _attention(at: Site, *given: Any) -> list[TensorView]:
    *inputs, mask, seed, causal, scale, dropout, is_on_gpu = given
    # A GPU's kernels draw by shard, and microbatches may cut a backward unlike its forward.
    if seed is not None and (not is_on_gpu or at.microbatches > 1):
        seed = _query_seeds(at, seed, inputs[0])
    attrs = AttentionAttrs(causal=causal, scale=scale, dropout=dropout)
    return _record(at, inputs, mask, seed, attrs)


@RULES.add(" ".join(f"_scaled_dot_product_{name}" for name in _KERNELS))
def _kernel(at: Site, *arguments: Any, **named: Any) -> Any:
    given = _by_name(at, arguments, named)
    attrs = _options(at, given)
    query, seed = given["query"], at.host_seed() if attrs.dropout else None
    seeds = seed and _query_seeds(at, seed, query)
    output, sums = _record(at, _heads(at, given), given["mask"], seeds, attrs)
    results = zip(schema_of(at.node.op).returns, at.node.results, strict=True)
    names = [result.name for result, value in results if value is not None]
    made: list[Any] = [output]
    for name, shape, dtype in list(zip(names, at.shapes, at.dtypes, strict=True))[1:]:
        if name in ("logsumexp", "log_sumexp") and shape[2:] and shape[2] != 0:
            finite = at.ops.where(at.ops.eq(sums, -math.inf), 0, sums)
            made.append(at.ops.pad(finite, [0, at.scalar(shape[2] - query.extents[2])]))
        elif name in ("rng_state", "philox_seed") and seed is not None:
            made.append(at.expand(at.cast(seed, dtype), shape))
        else:
            made.append(at.full(shape, 0, dtype))
    return made


@RULES.add(" ".join(f"_scaled_dot_product_{name}_backward" for name in _KERNELS))
def _kernel_backward(at: Site, gradient: TensorView, *arguments: Any, **named: Any) -> Any:
    given = _by_name(at, (gradient, *arguments), named)
    attrs = _options(at, given)
    if len(at.shapes) > 3:
        if attrs.dropout:
            raise CaptureError(
                f"{at.node.op} at {at.node.source} has dropout and a learned bias; call "
                "torch.nn.functional.scaled_dot_product_attention"
            )
        raise Declined
    query, sums, seeds = given["query"], given["logsumexp"], None
    sums = at.narrow(at.reshape(sums, sums.extents[:3]), 2, 0, query.extents[2])
    if attrs.dropout:
        seed = given["philox_seed"]
        seeds = _query_seeds(at, at.ops.select(seed, 0, 0) if seed.ndim else seed, query)
    inputs = [*_heads(at, given), gradient, given["out"], sums]
    of_query, *others = _record(at, inputs, given["mask"], seeds, attrs)
    if (heads := given["key"].extents[1]) == query.extents[1]:
        return [of_query, *others]
    groups = heads, floor_div(query.extents[1], heads)
    grouped = (at.reshape(x, with_size(x.extents, 1, *groups)) for x in others)
    return [of_query, *(at.ops.sum(x, [2]) for x in grouped)]


def _by_name(at: Site, arguments: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(at.node.op).arguments)
    given = dict(zip(names, arguments, strict=False)) | named
    return given | {"mask": given.get("attn_mask") or given.get("attn_bias")}


def _options(at: Site, given: dict[str, Any]) -> AttentionAttrs:
    """Declines where only torch's own kernel does what was asked."""
    causal, scale, dropout = (given.get(name) for name in ("is_causal", "scale", "dropout_p"))
    is_square = given["query"].extents[2] == given["key"].extents[2]
    ends_at_last_key = "flash" in at.node.name and "cpu" not in at.node.name
    decline_if((causal and ends_at_last_key and not is_square) or given.get("return_debug_mask"))
    decline_if(not all(isinstance(x, int | float | None) for x in (scale, dropout)))
    decline_if((scale or 1) < 0 or given["query"].data_type.is_float8)
    return AttentionAttrs(causal=bool(causal), scale=scale, dropout=float(dropout or 0))


def _heads(at: Site, given: dict[str, Any]) -> list[TensorView]:
    """With a key head for each query head."""
    query, heads = given["query"], given["query"].extents[1]

    def repeated(tensor: TensorView) -> TensorView:
        shape, own = tensor.extents, tensor.extents[1]
        spread = at.reshape(tensor, with_size(shape, 1, own, 1))
        repeats = at.expand(spread, with_size(shape, 1, own, floor_div(heads, own)))
        return at.reshape(repeats, with_size(shape, 1, heads))

    return [query, repeated(given["key"]), repeated(given["value"])]


def _query_seeds(at: Site, seed: TensorView, query: TensorView) -> TensorView:
    return at.ops._query_seeds(RngState(at.cast(seed, DataType.Int), at.ops._value(0)), query)


def _record(
    at: Site,
    inputs: Sequence[TensorView],
    mask: TensorView | None,
    seed: TensorView | None,
    attrs: AttentionAttrs,
) -> list[TensorView]:
    """The forward, or with the gradient and the forward's results, the backward."""
    op = ops.ATTENTION_BACKWARD if inputs[3:] else ops.ATTENTION
    with at.ops._recording(op.name):
        at.ops._check_heads(*inputs[:5])
    if mask is not None:
        # The library broadcasts a mask by itself.
        while mask.producer is not None and mask.producer.op is ops.EXPAND:
            mask = operands(mask.producer)[0]
        mask = at.ops._with_rank(mask, inputs[0].ndim)
    dtypes = [at.dtype] * 3 if inputs[3:] else [at.dtype, at.dtype.widened]
    given = [*inputs, *(x for x in (mask, seed) if x is not None)]
    return at.ops._record_several(op, given, dtypes, attrs)
