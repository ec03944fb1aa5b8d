"""Tensors whose logical domain is a transform of their root, or that have a memory order."""

from dataclasses import dataclass

from shardfuse.ir import ops
from shardfuse.ir.extent import Requirement, Shape
from shardfuse.ir.graph.domain import IterDomain, Merge, Split, TensorDomain
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.ops.attrs import NO_ATTRS, Attrs, AxesAttrs
from shardfuse.ir.transforms.rewrite import Site, rewrite


@dataclass(frozen=True)
class ViewStep:
    op: ops.Op  # reshape or permute
    shape: Shape
    attrs: Attrs = NO_ATTRS


def root_to_logical(domain: TensorDomain) -> list[ViewStep]:
    """The plain ops that lead from the root domain to the logical one."""
    current, steps = list(domain.root or domain.logical), []

    def sizes(axes: list[IterDomain]) -> Shape:
        return tuple(axis.size for axis in axes)

    def arrange(order: list[IterDomain]) -> None:
        if order != current:
            attrs = AxesAttrs(tuple(map(current.index, order)))
            steps.append(ViewStep(ops.PERMUTE, sizes(order), attrs))
            current[:] = order

    for step in domain.root_transforms:
        if isinstance(step, Merge):
            others = [axis for axis in current if axis is not step.inner]
            at = others.index(step.outer)
            arrange([*others[: at + 1], step.inner, *others[at + 1 :]])
            current[at : at + 2] = [step.result]
        else:
            at = current.index(step.source)
            current[at : at + 1] = step.ends[1]
        if steps and steps[-1].op is ops.RESHAPE:
            steps.pop()
        steps.append(ViewStep(ops.RESHAPE, sizes(current)))
    arrange(list(domain.logical))
    return steps


def memory_order(tensor: TensorView) -> tuple[int, ...]:
    """The axes, outermost in memory first."""
    order = tensor.domain().allocation or tensor.axes
    return tuple(tensor.axes.index(axis) for axis in order if not axis.reduced)


def with_plain_views(fusion: Fusion) -> Fusion:
    """Spells out root domains, and outputs' memory orders, as the ops that other passes know."""
    if fusion.is_frozen:  # it has none
        return fusion
    outputs = {tensor.name for tensor in fusion.outputs()}

    def spell_out(site: Site) -> None:
        results = list(site.outputs)
        reordered = {}
        for position, tensor in enumerate(tensors(site.outputs)):
            if tensor.name in outputs and memory_order(tensor) != tuple(range(tensor.ndim)):
                results[position] = site.fusion.new_tensor(tensor.data_type, tensor.logical_shape)
                reordered[tensor] = results[position]
        inputs = site.inputs
        if site.expr.op is ops.SET:
            (result,) = tensors(site.outputs)
            for step in root_to_logical(result.domain()):
                inputs = [site.build.record(step.op, *inputs, attrs=step.attrs, shape=step.shape)]
            _require_whole_splits(site, result)
            result.domain().root, result.domain().root_transforms = None, []
        site.keep(inputs, results)
        for tensor, computed in reordered.items():
            attrs = AxesAttrs(memory_order(tensor))
            site.build.define(tensor, ops.ORDERED_COPY, computed, attrs=attrs)
            tensor.domain().allocation = None

    return rewrite(fusion, spell_out)


def _require_whole_splits(site: Site, tensor: TensorView) -> None:
    subject = f"set at {site.expr.source}: a split axis of {tensor.name} and its two pieces"
    splits = (step for step in tensor.domain().root_transforms if isinstance(step, Split))
    demands = (Requirement(s.source.size, s.outer.size * s.inner.size, equal=True) for s in splits)
    site.fusion.require(dict.fromkeys(demands, subject))
