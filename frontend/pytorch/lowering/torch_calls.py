"""The ops that stay torch's: convolutions and pools, and any op that has no rule."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Node
from shardfuse.frontend.pytorch.lowering.factor_rules import Labels, labels_of
from shardfuse.frontend.pytorch.lowering.site import Site
from shardfuse.frontend.pytorch.torch_private import schema_of
from shardfuse.ir import ops
from shardfuse.ir.extent import Extent, Shape
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.ops.attrs import ForeignAttrs
from shardfuse.ir.ops.shapes import Reduced
from shardfuse.runtime.seeds import on_host, seeded
from shardfuse.runtime.torch_private import tree_leaves, tree_map, tree_map_only
from shardfuse.runtime.torch_types import TORCH_DTYPES

# These are recorded as they are, and never fail on their operands' values.
KEPT_WHOLE = (
    *("convolution", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"),
    *("avg_pool2d_backward", "_adaptive_avg_pool2d_backward", "max_pool2d_with_indices_backward"),
    "convolution_backward",
)
_WARNED_OF: set[str] = set()


@dataclass(frozen=True, eq=False, repr=False)
class TorchCall:
    op: Any
    # The arguments and the named ones, with each tensor and symbolic size replaced by its class.
    template: tuple[Sequence[Any], dict[str, Any]]
    labels: Sequence[Sequence[Hashable]]
    is_random: bool  # then the last operand is a seed
    is_effect: bool
    # The results'. With any factor, their global sizes follow those of the template.
    dtypes: Sequence[torch.dtype]

    def __repr__(self) -> str:
        return str(self.op.overloadpacket)

    def __call__(self, operands: Sequence[Any], sizes: Sequence[int]) -> Sequence[Any]:
        own = {
            label: size
            for x, labels in zip(operands, self.labels, strict=False)
            for label, size in zip(labels, x.shape, strict=True)
            if label is not None
        }
        if 0 in own.values():  # which many of torch's kernels refuse
            return self._for_empty_shard(operands[0], own, sizes)
        # as_strided and its like count from the start of a dense buffer.
        dense = (
            x.clone() if x.storage_offset() else x for x in map(torch.Tensor.contiguous, operands)
        )
        given = {TensorView: dense, Scalar: iter(sizes)}
        arguments, named = tree_map(
            lambda x: next(given[x]) if x is TensorView or x is Scalar else x, self.template
        )
        if self.is_random:  # every rank must draw alike
            with seeded(on_host(operands[-1]), operands[-1].device):
                result = self.op(*arguments, **named)
        else:
            result = self.op(*arguments, **named)
        if self.is_effect:
            return [operands[0].new_ones((), dtype=torch.bool)]
        results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return [x.resolve_conj().resolve_neg().clone() if self.op.is_view else x for x in results]

    def _for_empty_shard(
        self, like: torch.Tensor, own: Mapping[Hashable, int], sizes: Sequence[int]
    ) -> list[torch.Tensor]:
        made = self.labels[-len(self.dtypes) :]
        whole = iter(sizes[len(sizes) - sum(map(len, made)) :])
        shapes = ([own.get(label, next(whole)) for label in labels] for labels in made)
        return [like.new_zeros(x, dtype=y) for x, y in zip(shapes, self.dtypes, strict=True)]


def through_torch(at: Site, *arguments: Any, **named: Any) -> Any:
    node, leaves = at.node, tree_leaves((arguments, named))
    scalars = [x for x in leaves if isinstance(x, Scalar)]
    if any(isinstance(x, torch.Generator) for x in leaves):
        raise CaptureError(
            f"{node.op} at {node.source} has a generator of its own; drop it, and use "
            "torch.manual_seed"
        )
    if any(scalar.value is None for scalar in scalars):
        raise CaptureError(
            f"{node.op} at {node.source} runs through torch, and takes a number that changes "
            "between calls; pass a constant, or a tensor"
        )
    inputs, sizes = tensors(leaves), tuple(map(at.ops._extent, scalars))
    if is_random := node.is_random or bool(node.seed):
        inputs.append(at.host_seed())
    shapes = [*(x.extents for x in inputs), *at.shapes]
    names = (argument.name for argument in schema_of(node.op).arguments)
    labels = labels_of(node, dict(zip(names, arguments, strict=False)) | named, at.shapes)
    if labels is None:
        _warn_once(node)
        labels = [[None] * len(shape) for shape in shapes]
    else:
        sizes += tuple(size for shape in at.shapes for size in shape)
    labels, extents = _matched(at, labels, shapes)
    template = tree_map_only((TensorView, Scalar), type, (arguments, named))
    dtypes = [TORCH_DTYPES[dtype] for dtype in at.dtypes]
    call = TorchCall(node.op, template, labels, is_random, node.is_effect, dtypes)
    summed = [Reduced(size) for label, size in extents.items() if label not in labels[-1]]
    fusion = at.ops._fusion
    results = [
        fusion.new_tensor(dtype, (*shape, *summed))
        for dtype, shape in zip(at.dtypes, at.shapes, strict=True)
    ]
    attrs = ForeignAttrs(call, sizes, node.name not in KEPT_WHOLE)
    fusion.append(ops.TORCH, inputs, results, attrs, node.source)
    return results


def convolution_backward(at: Site, gradient: TensorView, *rest: Any) -> list[Any]:
    """One call for each gradient, as the input's keeps the batch and the others sum over it."""
    found: list[Any] = []
    for place, value in enumerate(at.node.results):
        if value is None or not rest[-1][place]:
            found += [] if value is None else [at.full(at.shapes[len(found)], 0, at.dtype)]
        elif place == 2:
            found.append(at.ops.sum(gradient, [0, *range(2, gradient.ndim)]))
        else:
            wanted = [n == place for n in range(3)]
            node = replace(at.node, results=tuple(value if x else None for x in wanted))
            own = slice(len(found), len(found) + 1)
            alone = replace(at, node=node, shapes=at.shapes[own], dtypes=at.dtypes[own])
            found += through_torch(alone, gradient, *rest[:-1], wanted)
    return found


def _matched(
    at: Site, labels: Labels, shapes: Sequence[Shape]
) -> tuple[Labels, dict[Hashable, Extent]]:
    """The labels, less those of axes that broadcast, and each one's extent."""
    extents: dict[Hashable, Extent] = {}
    kept = [
        [None if size == 1 else label for label, size in zip(row, shape, strict=True)]
        for row, shape in zip(labels, shapes, strict=True)
    ]
    with at.ops._recording(at.node.name):
        for row, shape in zip(kept, shapes, strict=True):
            for label, size in zip(row, shape, strict=True):
                if label is not None and extents.setdefault(label, size) != size:
                    what = "the axes that its factor rule pairs"
                    at.ops._require_equal(what, extents[label], size)
    return kept, extents


def _warn_once(node: Node) -> None:
    if node.name not in _WARNED_OF and not node.is_effect:
        _WARNED_OF.add(node.name)
        warnings.warn(
            f"{node.op} at {node.source} has no generated kernel, so it runs through torch on "
            "whole operands",
            stacklevel=2,
        )
