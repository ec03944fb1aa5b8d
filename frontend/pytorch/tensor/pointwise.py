"""The ops that an optimizer runs thousands of: pointwise, on shards that are alike in every way.

They need none of the general path's care for strides, views, meshes and gradients, which would cost
several times as much as a small op itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.autograd.graph import increment_version

from shardfuse.frontend.pytorch.placed import Placed
from shardfuse.frontend.pytorch.torch_private import schema_of

_NUMBERS = (float, int, bool)


@cache
def is_simple(op: Any) -> bool:
    """Whether it makes one tensor from its positional operands, or updates the first."""
    schema = schema_of(op)
    is_pointwise = (
        torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    )
    gives_a_tensor = [str(result.type) for result in schema.returns] == ["Tensor"]
    return is_pointwise and gives_a_tensor and not any(x.is_out for x in schema.arguments)


def alike_shards(arguments: Sequence[Any], named: dict[str, Any]) -> list[Any] | None:
    """The arguments with this rank's shards, if the op can simply run on those."""
    first, shards = arguments[0], []
    if (alias := getattr(first, "_alias", first)) is first or (alias and alias.memory.has_mirrors):
        return None
    local, shape, where = first._placed
    for given in arguments:
        if type(given) in _NUMBERS:
            shards.append(given)
            continue
        if type(given) is not type(first) or not given.is_contiguous():
            return None
        other = None if given is first else given._alias
        if other and (other.mirror or (alias and other.memory is alias.memory)):
            return None
        own, its_shape, its_place = given._placed
        if its_place is not where or its_shape != shape:
            return None
        shards.append(own)
    has_only_numbers = all(type(x) in _NUMBERS for x in named.values())
    return shards if has_only_numbers and local.is_floating_point() and where.is_held() else None


def run_on_shards(
    op: Any, first: Any, shards: Sequence[Any], named: dict[str, Any], wrap: Callable[..., Any]
) -> Any:
    made = op(*shards, **named)
    if made is not shards[0]:
        return wrap(tuple.__new__(Placed, (made, *first._placed[1:])), first._spec)
    increment_version(made)  # a compiled function may have saved it
    return first
