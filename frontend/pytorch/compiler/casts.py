"""Finds the casts of weights, as autocast makes them. One serves a forward and its backward."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from shardfuse.frontend.pytorch.graph.nodes import Node, Value

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.capture import Capture


def with_single_casts(capture: Capture) -> tuple[Capture, dict[Value, Value]]:
    """Also returns the weight of each cast. A cast that comes again becomes the first one."""
    changed = {*capture.updates, *(capture.inputs[place] for place in capture.overwritten)}
    weights = {x for x in capture.inputs if _is_weight(x)}.difference(changed, capture.data)
    firsts: dict[tuple[Value, torch.dtype], Value] = {}

    def rewritten(nodes: Sequence[Node], is_forward: bool) -> list[Node]:
        nodes = list(nodes)
        for place, node in enumerate(nodes):
            if node.name != "_to_copy" or (weight := node.arguments[0]) not in weights:
                continue
            (cast,) = filter(None, node.results)
            if (first := firsts.get((weight, cast.dtype))) is not None:
                alias = torch.ops.aten.alias.default
                nodes[place] = replace(node, op=alias, arguments=(first,), named={})
            elif is_forward and _is_narrower(cast.dtype, weight.dtype):
                firsts[weight, cast.dtype] = cast
        return nodes

    nodes, backward = rewritten(capture.nodes, True), capture.backward
    if not firsts:
        return capture, {}
    backward = backward and replace(backward, nodes=rewritten(backward.nodes, False))
    casts = {cast: weight for (weight, _), cast in firsts.items()}
    return replace(capture, nodes=nodes, backward=backward), casts


def before_widening(value: Value, makers: Mapping[Value, Node], zeros: Collection[Value]) -> Value:
    """The narrower value that it is a cast of, or else itself."""
    source = value
    while source not in zeros and (maker := makers.get(source)) is not None:
        if maker.name == "_to_copy" and _is_narrower(maker.operands[0].dtype, value.dtype):
            return maker.operands[0]
        if maker.name != "alias":
            break
        source = maker.operands[0]
    return value


def _is_weight(value: Value) -> bool:
    """Only a parameter has sizes that are all fixed."""
    return bool(value.shape) and all(isinstance(size, int) for size in value.shape)


def _is_narrower(dtype: torch.dtype, than: torch.dtype) -> bool:
    return dtype.is_floating_point and than.is_floating_point and dtype.itemsize < than.itemsize
