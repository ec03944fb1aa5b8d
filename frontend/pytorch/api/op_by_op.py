"""A function that cannot be captured is simply called, and each of its ops runs by itself."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import Parameter

from shardfuse.frontend.pytorch.api.kinds import Kind, as_plain
from shardfuse.frontend.pytorch.compiler.function import specs_by_leaf
from shardfuse.frontend.pytorch.compiler.ports import Ports
from shardfuse.frontend.pytorch.compiler.program import Program
from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.placed import is_dtensor
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, from_local
from shardfuse.frontend.pytorch.torch_private import (
    dual_level_of,
    is_eager_forced,
    is_in_functorch_transform,
)
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.diagnostics.reports import LibraryCallReport
from shardfuse.multidevice.execution.agreement import announce_failure
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.runtime.torch_private import tree_leaves, tree_map
from shardfuse.stack import calling_line


def hazard_in_context() -> str | None:
    """Transforms work on each op as it runs, and would not see into a program."""
    if is_eager_forced():
        return "is called under the stance force_eager"
    if is_in_functorch_transform():
        return "is called under a torch.func transform"
    return "is called under forward-mode autograd" if dual_level_of(forward_ad) >= 0 else None


def as_if_compiled(result: Any, arguments: Any, kind: Kind, out_specs: Any) -> Any:
    """Gives the results the class and the shardings that a captured call's have."""
    given = tree_leaves(arguments)
    mesh = next((x.mesh for x in (*given, *tree_leaves(result)) if _is_sharded(x)), None)
    flattener = Flattener()
    structure = flattener.flatten(result)
    specs = dict(zip(map(id, flattener.leaves), specs_by_leaf(out_specs, structure), strict=True))
    kept = set(map(id, given))

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or is_dtensor(leaf) or mesh is None:
            return leaf
        if (spec := specs.get(id(leaf))) is None and (
            id(leaf) in kept or isinstance(leaf, Parameter)
        ):
            return leaf
        if kind is as_plain:
            return leaf.full() if isinstance(leaf, ShardedTensor) else leaf
        sharded = (
            leaf if isinstance(leaf, ShardedTensor) else from_local(leaf, mesh, P(), leaf.shape)
        )
        return sharded if spec is None else sharded.reshard(spec)

    made = {id(leaf): converted(leaf) for leaf in tree_leaves(result)}
    if all(made[id(leaf)] is leaf for leaf in tree_leaves(result)):
        return result
    return tree_map(lambda leaf: made[id(leaf)], result)


def plan_of_op_by_op(error: Exception) -> Plan:
    nothing = Program([], Ports({}, [], {}, source := calling_line()))
    step = LibraryCallReport("op by op", f"{source}, because {error}")
    return replace(nothing.explain([], nothing.invocation()), _outline=(step,), _call=None)


def tell_other_ranks(error: Exception, inputs: Sequence[Any]) -> None:
    """If the call is one that they make too, they are waiting to compare it."""
    if any(type(x) is ShardedTensor and x.mesh.size > 1 for x in inputs):
        job = Communicator.instance()
        if not isinstance(job, DryRun):
            announce_failure(job, error)


def warn_of_op_by_op(error: Exception) -> None:
    cause = error if isinstance(error, CaptureError) else f"its capture raised {error!r}"
    warnings.warn(
        f"the function called at {calling_line()} runs op by op, which is slow, because {cause}",
        stacklevel=2,
    )


def _is_sharded(leaf: object) -> bool:
    return isinstance(leaf, ShardedTensor)
