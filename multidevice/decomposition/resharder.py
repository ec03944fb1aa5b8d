"""Moves tensors to the layouts that ops want. Each resharding is recorded once, and shared."""

from functools import partial

from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.extent import Sizes
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.layout import Layout, layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, operands
from shardfuse.ir.tiling import has_window, is_ragged
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.cost import cost_of_moving
from shardfuse.multidevice.resharding.reshard import route

# These show every element of their operand.
_WHOLE_VIEWS = (ops.RESHAPE, ops.PERMUTE, ops.BROADCAST, ops.SQUEEZE, ops.EXPAND)


class Resharder:
    def __init__(self, sizes: Sizes, cluster: Cluster) -> None:
        self._cost = partial(cost_of_moving, sizes=sizes, cluster=cluster)
        # For each tensor, the ones with the same values.
        self._resharded_copies: dict[TensorView, dict[Layout, TensorView]] = {}

    def lacking(self, tensor: TensorView, layout: Layout) -> float:
        """What `moved` would cost."""
        while (behind := self._behind_view(tensor, layout)) is not None:
            tensor, layout = behind
        copies = self._copies_of(tensor)
        return min(self._cost(tensor, held, layout) for held in copies)

    def moved(self, build: Builder, tensor: TensorView, layout: Layout) -> TensorView:
        """The same values in this layout."""
        views = []
        while (behind := self._behind_view(tensor, layout)) is not None:
            views.append((tensor, layout))
            tensor, layout = behind
        moved = self._from_nearest_copy(build, tensor, layout)
        for viewed, layout in reversed(views):
            view = viewed.producer
            assert view is not None
            shape = viewed.extents
            moved = build.record(view.op, moved, attrs=view.attrs, shape=shape, layout=layout)
            self._copies_of(viewed)[layout] = moved
        return moved

    def move_into(self, build: Builder, tensor: TensorView, output: TensorView) -> None:
        layout, copies = layout_of(output), self._copies_of(tensor)
        holds_it = next((held for held in reversed(copies) if held.contains(layout)), None)
        before_last = holds_it or [layout_of(tensor), *route(layout_of(tensor), layout)][-2]
        # The reduction is done, so its axes no longer say anything.
        if len(output.logical_shape) > output.ndim:
            set_layout(output, layout)
        build.define(output, ops.SET, self.moved(build, tensor, before_last))
        copies.setdefault(layout, output)
        self._resharded_copies[output] = copies

    def _copies_of(self, tensor: TensorView) -> dict[Layout, TensorView]:
        return self._resharded_copies.setdefault(tensor, {layout_of(tensor): tensor})

    def _behind_view(self, tensor: TensorView, layout: Layout) -> tuple[TensorView, Layout] | None:
        """What to move in the place of a view, so that all views of one tensor share the move."""
        view = tensor.producer
        if view is None or view.op not in _WHOLE_VIEWS or any(map(has_window, layout.axes)):
            return None
        if any(held.contains(layout) for held in self._copies_of(tensor)):
            return None
        assignment = Assignment.unsharded(view, layout.mesh).following(1, layout)
        return (operands(view)[0], assignment.layout(0)) if assignment.layout(1) == layout else None

    def _from_nearest_copy(self, build: Builder, tensor: TensorView, layout: Layout) -> TensorView:
        def distance(held: Layout) -> tuple[bool, bool, float]:
            has_ragged = any(map(is_ragged, held.axes))  # the offsets might come to need it
            return not held.contains(layout), has_ragged, self._cost(tensor, held, layout)

        if layout not in (copies := self._copies_of(tensor)):
            previous = min(copies, key=distance)
            for step in route(previous, layout):
                if step not in copies:
                    copies[step] = build.moved(copies[previous], step)
                previous = step
        return copies[layout]
