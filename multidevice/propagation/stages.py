"""Gives each op a mesh, where a program's tensors lie on meshes that share no rank.

An op that reads a weight on such a stage, or makes its gradient, runs there. The others go where
the fewest bytes cross between stages, so a residual follows the layers, and a backward runs where
its forward did. What comes only from inputs that every stage has is computed by each that needs it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.transforms.rewrite import Site, rewrite
from shardfuse.multidevice.cost import typical_bytes
from shardfuse.multidevice.propagation.min_cut import min_cut
from shardfuse.multidevice.propagation.propagate import is_chosen, lay_out, propagate

Homes = dict[Expr, DeviceMesh]
Pair = tuple[DeviceMesh, DeviceMesh]
Pin = Expr | DeviceMesh | None
Net = tuple[int, Sequence[Pin]]
# The ops that one cut may move. A whole stage's would take minutes, and weights hold most of them.
_MOST_MOVED = 256


def propagate_over_stages(fusion: Fusion) -> Fusion:
    outputs = set(fusion.outputs())
    fixed = {x: x.mesh for x in fusion.tensors() if x.mesh and (is_chosen(x) or x in outputs)}
    meshes = {mesh: set(mesh.ranks) for mesh in fixed.values()}
    stages = [m for m, own in meshes.items() if not any(other < own for other in meshes.values())]
    if not any(meshes[a].isdisjoint(meshes[b]) for a, b in itertools.combinations(stages, 2)):
        return propagate(fusion)
    placed = {x: mesh for x, mesh in fixed.items() if not _is_on_all(x, stages)}
    homes, pinned = _first_homes(fusion, placed, fixed)
    for expr, mesh in _gradient_makers(fusion, placed, fixed):
        if expr in homes and expr not in pinned:
            homes[expr] = mesh
            pinned.add(expr)
    _shorten_crossings(homes, pinned, _nets(fusion, homes, fixed))
    ranks = set().union(*meshes.values())
    everyone = next((m for m, own in meshes.items() if own == ranks), DeviceMesh(sorted(ranks)))
    return lay_out(*_with_moves(fusion, homes, fixed, everyone))


def _is_on_all(tensor: TensorView, stages: Collection[DeviceMesh]) -> bool:
    layout = layout_of(tensor)
    return all(layout.contains(layout.on(stage)) for stage in stages)


def _first_homes(
    fusion: Fusion, placed: dict[TensorView, DeviceMesh], fixed: Collection[TensorView]
) -> tuple[Homes, set[Expr]]:
    """Each op follows its weight, or else the operand that met one last.

    Also returns the ops with a weight.
    """
    homes, pinned, where = Homes(), set(), dict(placed)
    weights = {x for x in placed if x.producer is None and x.pins_ops is not False}
    met: dict[TensorView, int] = {}  # the number of the latest op with a weight that led to it
    for expr in fusion.exprs():
        given = [x for x in operands(expr) if x in where]
        order = (operands(expr)[n : n + 1] for n in expr.op.priority or range(len(expr.inputs)))
        weight = next((x for slot in order for x in slot if x in weights), None)
        asked = next((placed[y] for y in results(expr) if y in placed), None)
        is_move = expr.op is ops.SET and expr.outputs[0] in fixed
        if expr.op.updates is not None and expr.inputs[expr.op.updates] not in placed:
            continue
        latest = max(given, key=lambda x: met.get(x, -1), default=None)
        number = met[latest] if latest in met and not weight and not is_move else expr.number
        met |= dict.fromkeys(results(expr), number)
        home = where[source] if (source := weight or latest) else asked
        if home is not None and not is_move:
            homes[expr] = home
            where |= {y: home for y in results(expr) if y not in fixed}
            pinned |= {expr} if weight or not given else set()
        if weight and expr.op.passes_values_on and where.get(results(expr)[0]) == where[weight]:
            weights.add(results(expr)[0])
    return homes, pinned


def _gradient_makers(
    fusion: Fusion, placed: dict[TensorView, DeviceMesh], fixed: Collection[TensorView]
) -> Iterator[tuple[Expr, DeviceMesh]]:
    """The last op of each gradient that belongs on a stage, and the views after that op."""
    for tensor in tensors(fusion.outputs()):
        if not tensor.pins_ops or (mesh := placed.get(tensor)) is None:
            continue
        while (expr := tensor.producer) is not None:
            yield expr, mesh
            if not expr.op.passes_values_on or (tensor := operands(expr)[0]) in fixed:
                break


def _nets(fusion: Fusion, homes: Homes, fixed: dict[TensorView, DeviceMesh]) -> list[Net]:
    """For each tensor, its bytes, and the ops and the fixed meshes that must all have it."""
    nets, live = list[Net](), set(fusion.exprs())
    for tensor in fusion.tensors():
        nbytes = typical_bytes(tensor)
        makers = [tensor.producer] if tensor.producer in homes else []
        readers = [
            use if use in homes else fixed.get(results(use)[0])
            for use in tensor.consumers
            if use in live
        ]
        if tensor in fixed:
            nets += [(nbytes, [*makers, fixed[tensor]]), (nbytes, [fixed[tensor], *readers])]
        elif makers:
            nets.append((nbytes, [*makers, *readers]))
    return nets


def _shorten_crossings(homes: Homes, pinned: set[Expr], nets: list[Net]) -> None:
    """Cuts afresh between each two meshes that exchange a tensor, until no cut gets cheaper."""
    nets_of: dict[Pin, list[int]] = defaultdict(list)
    for number, (_, pins) in enumerate(nets):
        for pin in pins:
            nets_of[pin].append(number)

    def nearest(crossing: list[int], pair: Pair) -> list[Expr]:
        """The ops on the two meshes that may move, from the crossing nets outwards."""
        found: dict[Expr, None] = {}
        pending = list(crossing)
        for pin in (pin for number in pending for pin in nets[number][1]):
            if (
                isinstance(pin, Expr)
                and pin not in pinned
                and pin not in found
                and homes[pin] in pair
            ):
                found[pin] = None
                pending += nets_of[pin]
            if len(found) == _MOST_MOVED:
                break
        return list(found)

    suspects = set(range(len(nets)))
    while suspects:
        crossings: dict[Pair, list[int]] = defaultdict(list)
        for number in sorted(suspects):
            meshes = set(filter(None, (_mesh_of(pin, homes) for pin in nets[number][1])))
            for pair in itertools.combinations(sorted(meshes, key=lambda x: (x.ranks, x.shape)), 2):
                crossings[pair].append(number)
        suspects = set()
        for pair, crossing in crossings.items():
            free = nearest(crossing, pair)
            around = sorted({number for expr in free for number in nets_of[expr]})
            if _recut(homes, set(free), [nets[number] for number in around], pair):
                suspects.update(around, crossing)


def _mesh_of(pin: Pin, homes: Homes) -> DeviceMesh | None:
    return homes[pin] if isinstance(pin, Expr) else pin


def _recut(homes: Homes, movable: set[Expr], nets: list[Net], pair: Pair) -> bool:
    def node(pin: Pin) -> Pin:
        if (mesh := _mesh_of(pin, homes)) not in pair:
            return None
        return pin if pin in movable else mesh

    first, second = pair
    nodes = [(nbytes, list(filter(None, map(node, pins)))) for nbytes, pins in nets]
    free = dict.fromkeys(pin for _, pins in nodes for pin in pins if isinstance(pin, Expr))
    # Moving an op costs less than any byte, so it stays where it is unless that saves one.
    scaled = [(nbytes * (len(free) + 1), pins) for nbytes, pins in nodes]
    with_first = min_cut([*scaled, *((1, [expr, homes[expr]]) for expr in free)], first, second)
    moved = [expr for expr in free if (expr in with_first) != (homes[expr] == first)]
    for expr in moved:
        homes[expr] = first if expr in with_first else second
    return bool(moved)


def _with_moves(
    fusion: Fusion, homes: Homes, fixed: dict[TensorView, DeviceMesh], everyone: DeviceMesh
) -> tuple[Fusion, dict[str, DeviceMesh]]:
    """Every op that has a home finds its operands there. Also returns where each `set` leads."""

    def is_free(tensor: TensorView) -> bool:
        return tensor not in fixed and tensor.producer is not None and tensor.producer not in homes

    needed: dict[Expr, dict[DeviceMesh, None]] = defaultdict(dict)
    for expr in reversed(fusion.exprs()):
        meshes = {homes[expr]: None} if expr in homes else needed.get(expr, {})
        for tensor in filter(is_free, operands(expr)):
            assert tensor.producer is not None
            needed[tensor.producer] |= meshes
    moves: dict[str, DeviceMesh] = {}
    copies: dict[tuple[Val, DeviceMesh], Val] = {}

    def on(mesh: DeviceMesh, site: Site) -> list[Val]:
        for old, new in zip(site.expr.inputs, site.inputs, strict=True):
            if (old, mesh) in copies or not isinstance(old, TensorView):
                continue
            if (fixed.get(old) or (old.producer and homes.get(old.producer))) != mesh:
                moved = site.build.record(ops.SET, new, shape=old.extents)
                copies[old, mesh], moves[moved.name] = moved, mesh
        pairs = zip(site.expr.inputs, site.inputs, strict=True)
        return [copies.get((old, mesh), new) for old, new in pairs]

    def rule(site: Site) -> None:
        expr = site.expr
        site.keep(on(homes[expr], site) if expr in homes else None)
        for mesh in needed.get(expr, ()):
            made = [site.fusion.new_tensor(y.data_type, y.logical_shape) for y in results(expr)]
            site.keep(on(mesh, site), made)
            copies.update({(y, mesh): own for y, own in zip(expr.outputs, made, strict=True)})

    staged = rewrite(fusion, rule)
    names = {tensor.name for tensor in fixed}
    for tensor in staged.tensors():
        if tensor.name not in names:
            tensor.mesh = None  # it was only inherited
    for tensor in tensors(staged.inputs()):
        if tensor.mesh is None:
            tensor.set_device_mesh(everyone)
    return staged, moves
