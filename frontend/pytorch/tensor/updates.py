"""Ops that write to their operands, some of which may be views of one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfuse.frontend.pytorch.capture.foreach import is_foreach
from shardfuse.frontend.pytorch.graph.nodes import name_of
from shardfuse.frontend.pytorch.placed import after_local_update
from shardfuse.frontend.pytorch.tensor.eager import is_elementwise, mapped, operands_of
from shardfuse.frontend.pytorch.tensor.foreach import is_over_lists, run_row_by_row
from shardfuse.frontend.pytorch.tensor.memory import Memory
from shardfuse.frontend.pytorch.tensor.strides import Geometry

Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def run_update(
    op: Any,
    arguments: Sequence[Any],
    named: dict[str, Any],
    targets: Sequence[torch.Tensor],
    run: Run,
) -> Any:
    if is_over_lists(op):
        torch.autograd.graph.increment_version(targets)  # torch leaves that to these ops' kernels
        if is_foreach(op) and _has_views_in_common(operands_of(arguments, named)):
            return run_row_by_row(op, arguments, named)
    else:
        for target in filter(_memory, targets):
            arguments, named = _apart_from(target, op, arguments, named, targets)
    result = run(op, arguments, named)
    after_local_update(targets)
    return result


def _apart_from(
    target: torch.Tensor,
    op: Any,
    arguments: Sequence[Any],
    named: dict[str, Any],
    targets: Sequence[torch.Tensor],
) -> Any:
    """The arguments, with copies of those that the update could change as they are read.

    It raises where torch would. Left to the shards, only some ranks would notice.
    """
    is_repeated = 0 in target.stride() and Geometry.of(target).repeated_axes
    if is_repeated and name_of(op) not in ("fill_", "zero_"):
        raise RuntimeError(
            f"{op}: more than one element of the written-to tensor refers to a single memory "
            "location; clone it first"
        )

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        memory = _memory(tensor)
        if memory is not _memory(target) or any(tensor is x for x in targets):
            return tensor
        if is_elementwise(op) and memory and memory.strides and _overlap_in_part(target, tensor):
            raise RuntimeError(
                f"{op}: some elements of the input tensor and the written-to tensor refer to a "
                "single memory location; clone the input first"
            )
        return tensor.clone()

    return mapped(apart, (arguments, named))


def _overlap_in_part(first: torch.Tensor, second: torch.Tensor) -> bool:
    """As far as torch looks, which is only at dense tensors."""
    ours, theirs = Geometry.of(first), Geometry.of(second)
    overlaps = max(ours.span.start, theirs.span.start) < min(ours.span.stop, theirs.span.stop)
    is_same = ours.span == theirs.span and ours.strides == theirs.strides
    return overlaps and not is_same and ours.is_dense and theirs.is_dense


def _has_views_in_common(tensors: Sequence[torch.Tensor]) -> bool:
    firsts: dict[Memory, torch.Tensor] = {}
    return any(firsts.setdefault(m, x) is not x for x in tensors if (m := _memory(x)))


def _memory(tensor: torch.Tensor) -> Memory | None:
    alias = getattr(tensor, "_alias", None)
    return alias.memory if alias else None
