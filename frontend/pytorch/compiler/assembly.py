"""Makes one Fusion from a part of a capture, with its inputs and outputs placed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from shardfuse.errors import InputError, ShardingError
from shardfuse.frontend.ops.recorder import RECORDED_LINE
from shardfuse.frontend.pytorch.compiler.layers import Layers, repeated_layers, with_early_aliases
from shardfuse.frontend.pytorch.compiler.microbatches import mark_batch
from shardfuse.frontend.pytorch.compiler.ports import Ports, Want
from shardfuse.frontend.pytorch.graph.nodes import Node, Value, needed
from shardfuse.frontend.pytorch.lowering.translation import Translation
from shardfuse.frontend.pytorch.placed import Distribution
from shardfuse.frontend.pytorch.specs import P, layout_for
from shardfuse.ir import ops
from shardfuse.ir.graph.layout import Layout, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import MeshLevel
from shardfuse.ir.transforms.repeats import KEPT, Repeat, can_unfold
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution import sharding
from shardfuse.multidevice.propagation.stages import propagate_over_stages

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

_JOINS = {"sum": "sum", "avg": "mean", "product": "prod", "max": "max", "min": "min"}


def assemble(
    nodes: Sequence[Node], ports: Ports, extents: Extents | None, numbers: Numbers
) -> Assembly:
    """With layers that are alike folded. Microbatches mix their forward and backward."""
    made = Assembly(nodes, ports, extents, numbers, folds=ports.plan_options.microbatches == 1)
    if not made.repeats or can_unfold(made.fusion, made.repeats):
        return made
    return Assembly(nodes, ports, extents, numbers, folds=False)


class Assembly:
    def __init__(
        self,
        nodes: Sequence[Node],
        ports: Ports,
        extents: Extents | None,
        numbers: Numbers,
        folds: bool,
    ) -> None:
        self._ports = ports
        count = ports.plan_options.microbatches
        self._translation = translation = Translation(extents, numbers, count)
        self.fusion, self.floats = translation.fusion, translation.floats
        self.repeats: list[Repeat] = []
        # Ops inherit a mesh that is set before they are recorded, so these are written last.
        self._layouts: dict[TensorView, Layout] = {}
        self._whole: list[TensorView] = []
        self._cast_shards: dict[Value, TensorView] = {}
        # Whether the effects so far went well, if there are any; and those before each update.
        self._so_far: TensorView | None = None
        self._went_well: dict[Value | None, TensorView] = {}
        token = RECORDED_LINE.set(ports.source)
        try:
            targets = self._record(nodes, folds)
        finally:
            RECORDED_LINE.reset(token)
        for scalar in translation.floats.values():
            self.fusion.add_input(scalar)
        self.fusion.freeze()
        self.has_mesh = self._place()
        if count > 1:
            mark_batch(self.fusion, [targets[value] for value in ports.data or targets], count)

    def _record(self, nodes: Sequence[Node], folds: bool) -> dict[Value, TensorView]:
        """The inputs, the ops that are needed, the outputs and the updates. Returns the inputs."""
        ports, translation, fusion = self._ports, self._translation, self.fusion
        targets = {value: self._add_input(value) for value in ports.inputs}
        for narrow, weight in ports.casts.items():
            self._cast_before_gather(narrow, targets[weight], ports.inputs[weight])
        for value, number in ports.filled.items():
            full = torch.ops.aten.full.default
            translation.add(Node(full, (number,), {}, (value,), ports.source))
        ends = [*(value for value, _ in ports.outputs), *ports.updates.values()]
        steps = with_early_aliases(needed(nodes, ends, translation.tensors.keys()))
        opening, done = len(fusion.recorded), 0
        for layers in self._layers_among(steps) if folds else ():
            self._translate(steps[done : layers.start])
            done = self._fold(steps, layers)
        self._translate(steps[done:])
        closing = len(fusion.recorded)
        self._add_outputs({y: node for node in steps if node.is_view for y in node.results})
        if self.repeats:
            fusion.recorded = _with_their_layers(fusion.recorded, opening, closing)
        if self._so_far is not None:  # an output is what keeps the effects alive
            fusion.add_output(self._so_far)
        for start, end in ports.updates.items():
            new = translation.tensors[end]
            if (may_update := self._went_well.get(end)) is not None:
                new = translation.ops.where(may_update, new, translation.tensors[start])
            fusion.add_output(translation.ops._assign(new, targets[start]))
        return targets

    def _translate(self, nodes: Sequence[Node]) -> None:
        translation, so_far = self._translation, self._so_far
        for node in nodes:
            translation.add(node)
            if node.is_effect:
                (own,) = (translation.tensors[value] for value in node.results if value)
                so_far = own if so_far is None else translation.ops.logical_and(so_far, own)
            if so_far is not None:
                self._went_well |= dict.fromkeys(node.results, so_far)
        self._so_far = so_far

    def _layers_among(self, steps: Sequence[Node]) -> list[Layers]:
        ports, shape_of = self._ports, self._translation.shape
        roles: dict[Value, tuple[Hashable, ...]] = defaultdict(tuple)
        for value, where in ports.inputs.items():
            roles[value] += (value.dtype, shape_of(value), where, value in ports.activations)
        for value in (*ports.filled, *self._cast_shards):
            roles[value] += (value.dtype, shape_of(value), ports.filled.get(value))
        for value, want in ports.outputs:
            roles[value] += (want,)
        for value in (*ports.updates, *ports.updates.values()):  # they come after all the layers
            roles[value] += (value,)
        weights = {narrow: ports.casts[narrow] for narrow in self._cast_shards}
        return repeated_layers(steps, ports.inputs, shape_of, roles, weights)

    def _fold(self, steps: Sequence[Node], layers: Layers) -> int:
        """Translates the first few, which then stand for all. Returns the next step's place."""
        ports, tensors, before = self._ports, self._translation.tensors, len(self.fusion.recorded)
        self._translate(steps[layers.start : layers.end_of(KEPT)])
        if layers.pass_on_a_view(steps, tensors):
            return layers.end_of(KEPT)
        tensors |= {own[-1]: tensors[own[KEPT - 1]] for own, _ in layers.columns}
        given, returned = {x: n for n, x in enumerate(ports.inputs)}, defaultdict(list)
        for place, (value, _) in enumerate(ports.outputs):
            returned[value].append(place)
        new = [own for own, is_new in layers.columns if is_new]
        inputs = tuple(tuple(given[x] for x in own) for own in new if own[0] in given)
        outputs = tuple(x for own in new for x in zip(*map(returned.__getitem__, own), strict=True))
        count = (len(self.fusion.recorded) - before) // KEPT
        following = layers.following(steps)
        self.repeats.append(Repeat(layers.count - KEPT, count, inputs, outputs, following))
        return layers.end_of(layers.count)

    def _add_outputs(self, views: Mapping[Value | None, Node]) -> None:
        columns = (places for repeat in self.repeats for places in repeat.outputs)
        stand_ins = {n: places[KEPT - 1] for places in columns for n in places[KEPT:]}
        taken: dict[TensorView, Value] = {}
        made = {
            place: self._output(value, want, views, taken)
            for place, (value, want) in enumerate(self._ports.outputs)
            if place not in stand_ins
        }
        for place in range(len(self._ports.outputs)):
            self.fusion.add_output(made[stand_ins.get(place, place)])

    def _add_input(self, value: Value) -> TensorView:
        translation, distribution = self._translation, self._ports.inputs[value]
        dtype, shape = translation.dtype(value, self._ports.source), translation.shape(value)
        is_updated, fd = value in self._ports.updates, translation.ops
        if distribution is None:
            tensor = used = self.fusion.new_tensor(dtype, shape)
            tensor.is_host_scalar = not shape
            self._whole += [tensor] * is_updated
        else:
            mesh, partial = distribution.mesh, distribution.partial
            if partial and (is_updated or not all(how in _JOINS for _, how in partial)):
                raise InputError(
                    f"the call at {self._ports.source} cannot use a DTensor that is Partial in "
                    "this way; redistribute it first"
                )
            parts = [(MeshLevel(along, mesh.axis_size(along)),) for along, _ in partial]
            counts = (level.ways for (level,) in parts)
            tensor = used = self.fusion.new_tensor(dtype, (*counts, *shape))
            self._layouts[tensor] = Layout(mesh, (*parts, *distribution.layout.axes))
            for _, how in partial:
                used = fd.cast(getattr(fd, _JOINS[how])(used, [0]), dtype)
            if distribution.in_use != distribution.layout:
                self._layouts[used := fd.set(used)] = distribution.in_use
        tensor.pins_ops = value not in self._ports.activations
        self.fusion.add_input(tensor)
        translation.tensors[value] = used
        return tensor

    def _cast_before_gather(
        self, narrow: Value, weight: TensorView, where: Distribution | None
    ) -> None:
        if where is not None and where.in_use != where.layout:
            translation, fd = self._translation, self._translation.ops
            shard = fd.cast(weight, translation.dtype(narrow, self._ports.source))
            translation.tensors[narrow] = used = fd.set(shard)
            self._layouts[shard], self._layouts[used] = where.layout, where.in_use
            self._cast_shards[narrow], shard.pins_ops = shard, True

    def _output(
        self,
        value: Value,
        want: Want | P | Distribution,
        views: Mapping[Value | None, Node],
        taken: dict[TensorView, Value],
    ) -> TensorView:
        """A rule may give a view, or its operand, where torch makes a new tensor.

        `taken` has the tensors whose memory is a result's, each with its owner in eager.
        """
        if want is Want.SAVED and value in self._cast_shards:
            return self._cast_shards[value]
        base, is_new = value, True
        while (view := views.get(base)) is not None:
            base, is_new = view.arguments[0], is_new and view.name in ("alias", "detach")
        fd, is_strided = self._translation.ops, False
        holder = tensor = self._translation.tensors[value]
        while holder.producer is not None and holder.producer.op.kind is ops.OpKind.VIEW:
            is_strided |= holder.producer.op in (ops.SLICE, ops.PERMUTE, ops.EXPAND)
            holder = operands(holder.producer)[0]
        # A strided result that is passed back in, as a KV cache is, would need kernels of its own.
        is_strided &= want is Want.PROPAGATED or (is_new and want is not Want.SAVED)
        is_shared = holder in taken and (want is not Want.SAVED or taken[holder] is not base)
        if holder.producer is None or is_strided or is_shared:
            tensor = fd._record_tensor(ops.COPY, tensor)
        elif want is not Want.SAVED:
            taken[holder] = base
        if want in (Want.PROPAGATED, Want.SAVED):
            return tensor
        tensor = fd.set(tensor)
        if isinstance(want, P):
            self._translation.constraints[tensor] = want, None
        elif isinstance(want, Distribution):
            self._layouts[tensor], tensor.pins_ops = want.layout, True
        else:
            self._whole.append(tensor)
        return tensor

    def _place(self) -> bool:
        """Writes the layouts that were asked for. Returns whether there is any mesh."""
        constraints = self._translation.constraints
        for tensor, (spec, mesh) in constraints.items():
            if mesh is not None:
                self._layouts[tensor] = layout_for(spec, mesh, tensor.extents)
        for tensor, layout in self._layouts.items():
            set_layout(tensor, layout)
        meshes = list(dict.fromkeys(layout.mesh for layout in self._layouts.values()))
        open_ended = {x: spec for x, (spec, mesh) in constraints.items() if mesh is None}
        if not meshes:
            if any(spec != P() for spec in open_ended.values()):
                raise ShardingError(
                    f"the call at {self._ports.source} asks for a sharding, but has no mesh; pass "
                    "a ShardedTensor, or give constrain a mesh"
                )
            return False
        # A value stays on the mesh that produced it.
        worked_out = (
            propagate_over_stages(self.fusion).tensors() if open_ended and meshes[1:] else []
        )
        found = {tensor.name: tensor.mesh for tensor in worked_out}
        for tensor, spec in open_ended.items():
            set_layout(
                tensor, layout_for(spec, found.get(tensor.name) or meshes[0], tensor.extents)
            )
        everyone = _whole_job(meshes)
        for tensor in self._whole:
            set_layout(tensor, Layout.replicated(everyone, tensor.ndim))
        return True


def _whole_job(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """One of the meshes, if it has every rank."""
    size = Communicator.instance().size()
    return next((mesh for mesh in meshes if mesh.size >= size), sharding.DeviceMesh(range(size)))


def _with_their_layers(exprs: Sequence[Expr], opening: int, closing: int) -> list[Expr]:
    """The Exprs before `opening` prepare inputs, and each moves to just before its first reader.
    Those from `closing` on hand results out, and each moves to just after its operand."""
    places = {expr: place for place, expr in enumerate(exprs)}
    for expr in exprs[closing:]:
        makers = (places[value.producer] for value in expr.inputs if value.producer)
        places[expr] = max(makers, default=places[expr])
    for expr in reversed(exprs[:opening]):
        readers = (places[reader] for value in expr.outputs for reader in value.consumers)
        places[expr] = min(readers, default=places[expr])
    return sorted(exprs, key=places.__getitem__)
