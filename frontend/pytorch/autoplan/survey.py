"""One capture of a module on one device: what each op costs, and which block it belongs to.

A *block* is a member of one of the module's lists, such as a transformer's layer.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.api.compiled import Compiled
from shardfuse.frontend.pytorch.compiler.captured import Uncaptured
from shardfuse.frontend.pytorch.compiler.subgraphs import Explainer
from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.graph.trees import Structure
from shardfuse.ir import ops
from shardfuse.ir.extent import Sizes, evaluate, evaluate_all
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results, tensors, viewed
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.multidevice import cost
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.decomposition.experts import number_groupings
from shardfuse.stack import module_of

_BLOCK = re.compile(r"(?:[^.]+\.)*?\d+(?![^.])")
# Of its result's bytes. Most pointwise ops share a kernel with their neighbours.
_TRAFFIC_OF_A_FUSED_OP = 0.7


@dataclass
class Survey:
    """Its times and bytes are those of the forward, on the whole batch."""

    module: nn.Module
    cluster: Cluster
    exprs: Sequence[Expr]
    sizes: Sizes
    weights: Mapping[TensorView, str]  # the parameters that it reads, by name
    arguments: Sequence[TensorView]
    results: Sequence[TensorView]
    returned: Structure
    saved: Sequence[TensorView]  # for the backward
    has_backward: bool
    has_breaks: bool

    @staticmethod
    def of(module: nn.Module, args: Sequence[Any], kwargs: Any, cluster: Cluster) -> Survey:
        compiled = Compiled(lambda *args, **kwargs: module(*args, **kwargs))
        (function := compiled._function()).use_canonical_order()  # every rank must choose alike
        call, _ = compiled._prepare(args, kwargs, Explainer())
        if isinstance(call, Uncaptured):
            if not isinstance(call.error, CaptureError):
                raise call.error
            raise ShardingError(f"autoplan needs a module that can be captured, but {call.error}")
        variant = function.without_breaks(call.prepared)
        capture, fusion = variant.capture, number_groupings(variant.forward.fusion)
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        inputs = zip(tensors(fusion.inputs()), call.tensors, strict=False)
        outputs, count = fusion.returned(), len(variant.results)
        return Survey(
            module,
            cluster,
            [expr for expr in fusion.exprs() if not expr.is_scalar],
            dict(variant.forward.invocation(call.prepared.numbers).known),
            {tensor: names[id(given)] for tensor, given in inputs if id(given) in names},
            tensors(fusion.inputs()[: capture.argument_count]),
            outputs[:count],
            capture.outcome.returned,
            list(dict.fromkeys(map(_holder, outputs[count : count + len(variant.saved)]))),
            capture.backward is not None,
            bool(capture.breaks),
        )

    def nbytes(self, tensor: TensorView) -> int:
        return cost.whole_bytes(tensor, self.sizes)

    def seconds(self, expr: Expr) -> float:
        if expr.op.kind is ops.OpKind.VIEW:
            return 0
        if expr.op.kind is not ops.OpKind.LIBRARY:
            nbytes = _TRAFFIC_OF_A_FUSED_OP * sum(map(self.nbytes, results(expr)))
            return nbytes / self.cluster.memory_rate
        given = involved(expr)
        flops = cost.flops_of(
            expr, [evaluate_all(x.extents, self.sizes) for x in given], self.sizes
        )
        moving = sum(self.nbytes(x) for x in given if x in self.of_batch) / self.cluster.memory_rate
        return moving + cost.computing_seconds(self.cluster, expr, given[0].data_type, flops)

    @cached_property
    def of_batch(self) -> set[Val]:
        """What is computed from the arguments, and so shrinks with a rank's share of them."""
        return self._computed_from(self.arguments)

    @cached_property
    def differentiated(self) -> set[Val]:
        found = self._computed_from([x for x, name in self.weights.items() if self.trains(name)])
        return {value for value in found if value.data_type.is_inexact}

    def trains(self, name: str) -> bool:
        return self.has_backward and self.module.get_parameter(name).requires_grad

    @property
    def has_loss(self) -> bool:
        return sum(not x.ndim and x in self.differentiated for x in self.results) == 1

    @cached_property
    def experts(self) -> set[str]:
        """The names of the weights that are stacks for grouped products."""
        stacks = (x for expr in self.exprs if expr.op is ops.GROUPED_MM for x in operands(expr))
        return {self.weights[x] for x in map(_holder, stacks) if x in self.weights and x.ndim == 3}

    @cached_property
    def lookups(self) -> dict[str, int]:
        """For each embedding that is trained, the bytes of the rows that are taken from it."""
        selecting = (expr for expr in self.exprs if expr.op is ops.INDEX_SELECT)
        tables = {self.weights.get(_holder(operands(x)[1])): results(x)[0] for x in selecting}
        return {name: self.nbytes(x) for name, x in tables.items() if name and self.trains(name)}

    @cached_property
    def attentions(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op is ops.ATTENTION]

    def attends_over(self, length: int) -> bool:
        queries = (operands(expr)[0].extents[-2] for expr in self.attentions)
        return any(evaluate(count, self.sizes) == length for count in queries)

    @cached_property
    def blocks(self) -> dict[str, float]:
        """Each with its seconds, in the order that they run."""
        found: Any = Counter()
        for expr in self.exprs:
            found[_block_of(expr)] += self.seconds(expr)
        named = dict(self.module.named_modules())
        return {name: seconds for name, seconds in found.items() if name and name in named}

    def is_inside_a_block(self, tensor: TensorView) -> bool:
        """If so, the block's recomputation makes it again."""
        block = _block_of(tensor.producer) if tensor.producer else ""
        readers = (_block_of(expr) for expr in tensor.consumers if module_of(expr.source))
        return block in self.blocks and all(other == block for other in readers)

    def stages(self, count: int) -> tuple[dict[str, int], float]:
        """Each weight's stage, and the largest share of the work. No block is cut."""
        units: dict[Any, float] = {}  # a block, or the ops between two
        unit_of: dict[str, Any] = {}
        unit: Any = 0
        for expr in self.exprs:
            read = [self.weights[x] for x in operands(expr) if x in self.weights]
            if (block := _block_of(expr)) in self.blocks:
                unit = block
            elif read:
                unit = read[0]
            units[unit] = units.get(unit, 0) + self.seconds(expr)
            for name in read:
                unit_of.setdefault(name, unit)
        stage_of, loads = _balanced(units, count)
        total = sum(loads) or 1
        return {name: stage_of[unit] for name, unit in unit_of.items()}, max(loads) / total

    def _computed_from(self, sources: Sequence[TensorView]) -> set[Val]:
        found: set[Val] = set(sources)
        for expr in self.exprs:
            if not found.isdisjoint(expr.inputs):
                found.update(expr.outputs)
        return found


def on_meta(module: nn.Module) -> nn.Module:
    """A copy with no data."""
    empty: dict[int, Any] = {id(x): torch.empty_like(x, device="meta") for x in module.buffers()}
    for x in module.parameters():
        empty[id(x)] = nn.Parameter(torch.empty_like(x, device="meta"), x.requires_grad)
    return copy.deepcopy(module, empty)


def _holder(tensor: TensorView) -> TensorView:
    """The tensor that it is a view or a cast of, if that is an input; else, that it views."""
    own = source = viewed(tensor)
    while source.producer is not None and source.producer.op.passes_values_on:
        source = operands(source.producer)[0]
    return own if source.producer else source


def _block_of(expr: Expr) -> str:
    found = _BLOCK.match(module_of(expr.source))
    return found[0] if found else ""


def _balanced(units: Mapping[Any, float], count: int) -> tuple[dict[Any, int], list[float]]:
    """Cuts them into so many runs. Each goes to the stage in whose share its middle lies."""
    total, before = sum(units.values()) or 1, 0.0
    stages, loads = {}, [0.0] * count
    for unit, seconds in units.items():
        stages[unit] = stage = min(int((before + seconds / 2) / total * count), count - 1)
        loads[stage] += seconds
        before += seconds
    return stages, loads
