"""What a capture depends on among a call's arguments, and how two calls differ in it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from shardfuse.frontend.pytorch.graph.trees import Structure
from shardfuse.frontend.pytorch.placed import Distribution, distribution_of, placed
from shardfuse.frontend.pytorch.state.settings import Settings
from shardfuse.frontend.pytorch.torch_private import PARAMETER_MARK


class Description(NamedTuple):
    shape: tuple[int | None, ...]  # None for a size that may change
    distribution: Distribution | None
    dtype: torch.dtype
    requires_grad: bool
    has_history: bool
    is_parameter: bool
    is_cuda: bool

    def __str__(self) -> str:
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        where = self.distribution
        traits = {
            f"as {where.layout} on {where.mesh}" if where else "": where is not None,
            "as a parameter": self.is_parameter,
            "on a GPU": self.is_cuda,
            "with a grad_fn" if self.has_history else "that requires grad": self.requires_grad,
        }
        named = (trait for trait, applies in traits.items() if applies)
        return " ".join([f"{str(self.dtype).removeprefix('torch.')}[{sizes}]", *named])


class Like(NamedTuple):
    """A tensor that is described as the one at this leaf is, and shares its symbols."""

    leaf: int


class Key(NamedTuple):
    structure: Structure
    is_whole: bool  # whether results go to every rank
    settings: Settings
    # For each leaf: a Description, a Like, the place of a tensor that came before, a number's text,
    # or the class of a number that is an input.
    leaves: tuple[Hashable, ...]


def describe(tensor: torch.Tensor) -> Description:
    local, shape, distribution = placed(tensor)
    requires_grad = tensor.requires_grad
    has_history = requires_grad and not tensor.is_leaf
    is_parameter = type(tensor) is Parameter or hasattr(tensor, PARAMETER_MARK)
    described = (
        shape,
        distribution,
        local.dtype,
        requires_grad,
        has_history,
        is_parameter,
        local.is_cuda,
    )
    return tuple.__new__(Description, described)  # a third of Description()


def dynamic_axes(tensor: torch.Tensor) -> list[bool]:
    """Those whose sizes a capture need not fix."""
    shape, distribution = tensor.shape, distribution_of(tensor)
    if isinstance(tensor, Parameter):
        return [False] * len(shape)
    pinned = distribution.fixed_axes if distribution else [False] * len(shape)
    return [size > 1 and not is_pinned for size, is_pinned in zip(shape, pinned, strict=True)]


def with_open_sizes(tensor: torch.Tensor) -> Description:
    described = describe(tensor)
    pairs = zip(described.shape, dynamic_axes(tensor), strict=True)
    return described._replace(shape=tuple(None if varies else size for size, varies in pairs))


def difference(was: Key, now: Key) -> str:
    for name, old, new in zip(Settings._fields, was.settings, now.settings, strict=True):
        if old != new:
            return f"torch's {name.replace('_', ' ')} was {old}, and is now {new}"
    old_parts, new_parts = (dict(_arguments(x.structure, iter(x.leaves))) for x in (was, now))
    for path in old_parts | new_parts:
        old, new = (parts.get(path, "missing") for parts in (old_parts, new_parts))
        if old != new:
            return f"{path} was {old}, and is now {new}"
    return "the arguments are of other classes, or in another order"


def _arguments(structure: Structure, leaves: Iterator[Any]) -> Iterator[tuple[str, str]]:
    for path, part in zip(("args", "kwargs"), structure.children, strict=True):
        yield from _parts(part, leaves, path)


def _parts(structure: Structure, leaves: Iterator[Any], path: str) -> Iterator[tuple[str, str]]:
    """The path and the text of each leaf and constant."""
    role, kind, context, children = structure
    if role == "leaf":
        yield path, _leaf_text(next(leaves))
    elif role == "constant":
        yield path, repr(context)
    elif role in ("same", "held"):
        yield path, "another argument" if role == "same" else f"a {kind.__name__}"
    for key, child in zip(structure.keys or range(len(children)), children, strict=True):
        yield from _parts(
            child, leaves, f"{path}.{key}" if role == "object" else f"{path}[{key!r}]"
        )


def _leaf_text(leaf: Any) -> str:
    if isinstance(leaf, int):
        return "the same tensor as an earlier one"
    if isinstance(leaf, Like):
        return f"shaped as the tensor at leaf {leaf.leaf}"
    return f"any {leaf.__name__}" if isinstance(leaf, type) else str(leaf)
