"""Takes a view of a ShardedTensor: of its shard where it can, and else of a mirror (memory.py)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.graph.nodes import name_of
from shardfuse.frontend.pytorch.placed import Distribution, Placed
from shardfuse.frontend.pytorch.tensor.memory import Alias
from shardfuse.frontend.pytorch.tensor.strides import Geometry
from shardfuse.ir.extent import evaluate
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.tiling import (
    LocalLevel,
    Tiling,
    Window,
    canonical,
    flatten,
    held_before,
    in_blocks,
    unflatten,
)
from shardfuse.launch.communicator import Communicator

Axes = tuple[Tiling, ...]
# From how a base's axes are cut, how a view's are. None if its shard is no view of the base's.
Rule = Callable[[Axes], Axes | None]
# Takes the view of a shard, given the shape that the result must have.
Take = Callable[[torch.Tensor, tuple[int, ...]], torch.Tensor]
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_CONJUGATIONS = {"_conj": torch.conj_physical, "_neg_view": torch.neg}


def views_of(
    op: Any, base: Alias, geometry: Geometry, arguments: Sequence[Any], named: dict[str, Any]
) -> list[tuple[Alias, Geometry]]:
    """One for each result of the op, whose other arguments these are."""
    name = name_of(op)
    if name in _CONJUGATIONS:  # kernels would not heed a shard's lazy bit
        return [(_mirrored(base, geometry, _where(base), _CONJUGATIONS[name]), geometry)]
    try:
        metas = op(geometry.meta(), *arguments, **named)  # it raises what torch would
    except RuntimeError:
        if name != "view" or base.memory.is_strict or geometry.repeated_axes:
            raise
        # On one device, the root may well have had strides that allow it.
        metas = op(geometry.meta().contiguous(), *arguments, **named)
        base.memory.strides = None
    results = list(map(Geometry.of, metas if isinstance(metas, list | tuple) else [metas]))
    if name in ("split", "split_with_sizes", "unbind"):
        aliases = _pieces(name, base, geometry, results, arguments)
    else:
        aliases = [_view(op, base, geometry, results[0], arguments)]
    return list(zip(aliases, results, strict=True))


def _view(op: Any, base: Alias, old: Geometry, new: Geometry, given: Sequence[Any]) -> Alias:
    name, ndim = name_of(op), len(old.shape)

    def taken(rule: Rule, take: Take = lambda local, _: op(local, *given)) -> Alias:
        return _taken(base, old, new.shape, rule, take, new.dtype)

    if name == "as_strided":
        return _as_strided(base, new)
    if new.dtype is not old.dtype:  # the last axis is divided anew, or comes or goes
        kept = ndim - (new.dtype.itemsize != old.dtype.itemsize and name != "view_as_real")
        return taken(_reordering([*range(kept), *[None] * (len(new.shape) - kept)]))
    if name in _RESHAPES:
        return taken(lambda axes: _reshaped(axes, old.shape, new.shape), torch.Tensor.view)
    if name in ("t", "transpose", "permute"):
        return taken(_reordering(_order(name, ndim, given)))
    if name == "expand":
        added = len(new.shape) - ndim
        same = (n if old.shape[n] == new.shape[added + n] else None for n in range(ndim))
        return taken(_reordering([*[None] * added, *same]), torch.Tensor.expand)
    if name == "diagonal":
        pair = [axis % ndim for axis in _with_defaults(given, 0, 0, 1)[1:]]
        return taken(_reordering([*(n for n in range(ndim) if n not in pair), None]))
    if name == "slice":
        axis, *bounds = _with_defaults(given, 0, None, None, 1)
        return _sliced(base, old, axis % ndim, range(old.shape[axis])[slice(*bounds)])
    if name == "select":
        return _selected(base, old, given[0] % ndim, given[1] % old.shape[given[0]])
    return taken(_reordering([None] * len(new.shape)))


def _pieces(
    name: str, base: Alias, old: Geometry, results: Sequence[Geometry], given: Sequence[Any]
) -> list[Alias]:
    if name == "unbind":
        axis = _with_defaults(given, 0)[0] % len(old.shape)
        if _where(base).layout.axes[axis]:  # one gather serves them all
            base = _mirrored(base, old, _with_whole(_where(base), [axis]))
        return [_selected(base, old, axis, index) for index in range(len(results))]
    axis = _with_defaults(given, None, 0)[1] % len(old.shape)
    ends = itertools.accumulate((piece.shape[axis] for piece in results), initial=0)
    return [_sliced(base, old, axis, range(*span)) for span in itertools.pairwise(ends)]


def _selected(base: Alias, old: Geometry, axis: int, index: int) -> Alias:
    row, old = _narrowed(base, old, axis, range(index, index + 1), stays_cut=False)
    rule = _reordering([n for n in range(len(old.shape)) if n != axis])
    shape = (*old.shape[:axis], *old.shape[axis + 1 :])
    return _taken(row, old, shape, rule, lambda local, _: local.select(axis, 0), old.dtype)


def _sliced(base: Alias, old: Geometry, axis: int, places: range) -> Alias:
    span = range(places[0], places[-1] + 1) if places else range(0)
    run, old = _narrowed(base, old, axis, span, stays_cut=len(span) == len(places))
    if len(span) == len(places):
        return run
    rule = _reordering([None if n == axis else n for n in range(len(old.shape))])
    shape, index = _resized(old.shape, axis, len(places)), [slice(None)] * len(old.shape)
    index[axis] = slice(None, None, places.step)
    return _taken(run, old, shape, rule, lambda local, _: local[tuple(index)], old.dtype)


def _narrowed(
    base: Alias, old: Geometry, axis: int, span: range, stays_cut: bool
) -> tuple[Alias, Geometry]:
    """Only these elements travel. A rank's part of them is a view of its shard, but not even."""
    where, length = _where(base), old.shape[axis]
    new, levels = old._replace(shape=_resized(old.shape, axis, len(span))), where.layout.axes[axis]
    if len(span) == length:
        return base, new

    def window(axes: Axes) -> Axes:
        first = next(iter(axes[axis]), None)
        # Whole parts of a fused axis, as Q is of QKV, are dealt out as the axis is.
        part = evaluate(first.block, {}) if isinstance(first, LocalLevel) else length
        is_aligned = not span or (span.start % part == 0 and span.stop % part == 0)
        cuts = axes[axis] if is_aligned else (Window(span.start, length), *axes[axis])
        return _resized(axes, axis, canonical(cuts, len(span)) if span else ())

    def take(local: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        at = where.layout.coordinates(Communicator.instance().rank())
        start = evaluate(held_before(levels, length, at, span.start), {})
        return local.narrow(axis, start, shape[axis])

    run = _taken(base, old, new.shape, window, take, old.dtype)
    if not any(isinstance(level, Window) for level in _cuts(_where(run), axis)):
        return run, new

    def even(axes: Axes) -> Axes:
        return _resized(axes, axis, canonical(in_blocks(axes[axis]) * stays_cut, len(span)))

    target = _following(where, even)
    assert target is not None
    return _mirrored(run, new, target), new


def _as_strided(base: Alias, new: Geometry) -> Alias:
    """It may reach any element of the root, which is gathered and laid out as on one device."""
    root, strides = base.memory.root, base.memory.strides
    if strides is None or new.dtype is not root.local.dtype or base.is_changed:
        raise InputError(
            "as_strided cannot tell how this view of a ShardedTensor would lie in memory; call it "
            "on a contiguous clone"
        )
    old, where = Geometry(root.shape, strides, 0, new.dtype), root.distribution
    if new.span and new.span.stop > old.span.stop:
        raise RuntimeError(f"as_strided to {list(new.shape)} is out of bounds for its storage")
    assert where is not None
    whole = _with_whole(where, range(len(root.shape)))
    if whole.is_held():
        copy = root.local.new_empty_strided(root.shape, strides)
    else:
        copy = torch.empty_like(root.local)
    mirror = Alias(root, base.memory).mirrored(Placed(copy, root.shape, whole))
    rule = _reordering([None] * len(new.shape))
    return _taken(mirror, old, new.shape, rule, lambda x, _: x.as_strided(*new[:3]), new.dtype)


def _taken(
    base: Alias, old: Geometry, shape: tuple[int, ...], rule: Rule, take: Take, dtype: torch.dtype
) -> Alias:
    """First gathers as few axes as the rule needs, which is mostly none."""
    where = _where(base)
    cut = [n for n in range(len(old.shape)) if _cuts(where, n)]
    choices = (axes for count in range(len(cut) + 1) for axes in itertools.combinations(cut, count))
    sources = (_with_whole(where, axes) if axes else where for axes in choices)
    source, target = next((x, found) for x in sources if (found := _following(x, rule)))
    if source is not where:
        base = _mirrored(base, old, source)
    own_shape, local = target.local_shape(shape), base.placed.local
    if not target.is_held():
        local = local.view(own_shape) if dtype is local.dtype else local.new_empty(own_shape)
        return base._replace(placed=Placed(local.to(dtype), shape, target))
    try:
        local = take(local, own_shape)
    except RuntimeError:  # the shard's own strides are in the way; mirroring it sends nothing
        base = _mirrored(base, old, source)
        local = take(base.placed.local, own_shape)
    return base._replace(placed=Placed(local, shape, target))


def _mirrored(base: Alias, old: Geometry, target: Distribution, change: Any = None) -> Alias:
    """Elements that `expand` repeats are mirrored once, so that they stay one element."""
    local, shape, where = base.placed
    for axis in old.repeated_axes:
        local, shape = local.narrow(axis, 0, min(local.shape[axis], 1)), _resized(shape, axis, 1)
    copy = Placed(local.new_empty(target.local_shape(shape)), shape, target)
    mirror = base._replace(placed=Placed(local, shape, where)).mirrored(copy, change)
    local = copy.local.expand(target.local_shape(old.shape))
    return mirror._replace(placed=Placed(local, old.shape, target))


def _reordering(sources: Sequence[int | None]) -> Rule:
    """Each axis of the view is one of the base, or is new. The base's others must be whole."""

    def rule(axes: Axes) -> Axes | None:
        if any(levels for n, levels in enumerate(axes) if n not in sources):
            return None
        return tuple(() if n is None else axes[n] for n in sources)

    return rule


def _reshaped(axes: Axes, old: tuple[int, ...], new: tuple[int, ...]) -> Axes | None:
    if old == new:
        return axes
    if not any(axes):
        return ((),) * len(new)
    return unflatten(flatten(axes, old), new) if math.prod(new) > 1 else None


def _order(name: str, ndim: int, given: Sequence[Any]) -> list[int]:
    if name == "permute":
        return [axis % ndim for axis in given[0]]
    order, (first, second) = list(range(ndim)), given or (0, -1)
    if order:
        order[first], order[second] = order[second], order[first]
    return order


def _following(where: Distribution, rule: Rule) -> Distribution | None:
    stored = rule(where.layout.axes)
    in_use = stored if where.in_use == where.layout else rule(where.in_use.axes)
    if stored is None or in_use is None:
        return None
    return Distribution.of(Layout(where.mesh, stored), Layout(where.mesh, in_use))


def _with_whole(where: Distribution, axes: Collection[int]) -> Distribution:
    def whole(layout: Layout) -> Layout:
        return Layout(layout.mesh, tuple(() if n in axes else x for n, x in enumerate(layout.axes)))

    return Distribution.of(whole(where.layout), whole(where.in_use))


def _cuts(where: Distribution, axis: int) -> Tiling:
    return where.layout.axes[axis] + where.in_use.axes[axis]


def _where(alias: Alias) -> Distribution:
    assert alias.placed.distribution is not None
    return alias.placed.distribution


def _resized(entries: tuple[Any, ...], axis: int, entry: Any) -> tuple[Any, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])


def _with_defaults(given: Sequence[Any], *defaults: Any) -> list[Any]:
    """torch leaves out the last arguments where they have their defaults."""
    return [*given, *defaults[len(given) :]]
