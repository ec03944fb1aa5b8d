"""The ops that stay torch's: convolutions and pools, and any op that has no rule."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.lowering.site import Site
from shardfuse.ir import ops
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.ops.attrs import ForeignAttrs
from shardfuse.runtime.seeds import on_host, seeded
from shardfuse.runtime.torch_private import tree_leaves, tree_map, tree_map_only

# These treat each entry of a batch by itself. With each: the rank of a batch (None: it always has
# one), and which of its tensor operands have the batch axis.
BATCHED: dict[str, tuple[int | None, tuple[int, ...]]] = {
    "convolution": (None, (0,)),
    **dict.fromkeys(("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"), (4, (0,))),
    **dict.fromkeys(("avg_pool2d_backward", "_adaptive_avg_pool2d_backward"), (4, (0, 1))),
    "max_pool2d_with_indices_backward": (4, (0, 1, 2)),
    "convolution_backward": (0, ()),  # it sums over the batch
}


@dataclass(frozen=True, eq=False, repr=False)
class TorchCall:
    op: Any
    # The arguments and the named ones, with each tensor and symbolic size replaced by its class.
    template: tuple[Sequence[Any], dict[str, Any]]
    labels: Sequence[Sequence[Hashable]]
    is_random: bool  # then the last operand is a seed
    is_effect: bool

    def __repr__(self) -> str:
        return str(self.op.overloadpacket)

    def __call__(self, operands: Sequence[Any], sizes: Sequence[int]) -> Sequence[Any]:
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


def through_torch(at: Site, *arguments: Any, **named: Any) -> Any:
    node, leaves = at.node, tree_leaves((arguments, named))
    scalars = [x for x in leaves if isinstance(x, Scalar)]
    if any(isinstance(x, torch.Generator) for x in leaves):
        raise CaptureError(
            f"{node.op} at {node.source} has a generator of its own; drop it, and use "
            "torch.manual_seed"
        )
    if any(scalar.data_type.is_floating for scalar in scalars):
        raise CaptureError(
            f"{node.op} at {node.source} runs through torch, and takes a float that changes "
            "between calls; pass a constant, or a tensor"
        )
    inputs = tensors(leaves)
    if is_random := node.is_random or bool(node.seed):
        inputs.append(at.host_seed())
    shapes = [*(x.extents for x in inputs), *at.shapes]
    labels: list[list[Hashable]] = [[None] * len(shape) for shape in shapes]
    rank, batched = BATCHED.get(node.name, (0, ()))
    if batched and rank in (None, inputs[0].ndim):
        for slot in (*batched, *range(len(inputs), len(shapes))):
            labels[slot][0] = "batch"
    template = tree_map_only((TensorView, Scalar), type, (arguments, named))
    call = TorchCall(node.op, template, labels, is_random, node.is_effect)
    fusion = at.ops._fusion
    results = list(map(fusion.new_tensor, at.dtypes, at.shapes))
    attrs = ForeignAttrs(call, tuple(map(at.ops._extent, scalars)), node.name not in BATCHED)
    fusion.append(ops.TORCH, inputs, results, attrs, node.source)
    return results
