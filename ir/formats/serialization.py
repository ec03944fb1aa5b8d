"""A Fusion as JSON values, and back. Nothing that is read is ever run.

Names end up in generated source, so only those that shardfuse itself makes are accepted.
"""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import fields
from typing import Any

from shardfuse.ir import extent, ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Atom, Extent, Requirement, Symbolic
from shardfuse.ir.graph.computed_sizes import can_compute, inputs_of
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.domain import (
    IterDomain,
    Merge,
    Resize,
    Split,
    Swizzle1D,
    TensorDomain,
    Transform,
    new_axis,
)
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.loops import Loop, Task
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Scalar, Val, scalar_ancestry
from shardfuse.ir.mesh import MESH_AXES, DeviceMesh, ParallelType
from shardfuse.ir.ops.attention_roles import SAVED, operand_roles
from shardfuse.ir.ops.attrs import POSITION, AttentionAttrs, Attrs, AxisAttrs, RowCountAttrs
from shardfuse.ir.tiling import MeshLevel, RaggedLevel
from shardfuse.ir.transforms.rewrite import Site, rewrite

Json = Any

# In a file, every op's attrs share one set of keys. These are always written, and the rest only
# where they are set, as the digests that users have saved were made so.
_BLANK_ATTRS = {"axes": [], "offsets": [], "causal": False, "scale": None, "partial_axes": 0}
_KEYS = {
    "axis": "axes",
    **dict.fromkeys(("starts", "formulas", "rooms"), "offsets"),
    **dict.fromkeys(("ndim", "number", "rows"), "count"),
}


def to_json(fusion: Fusion) -> Json:
    values = {value: number for number, value in enumerate(fusion.vals())}
    used = dict.fromkeys(task.loop for expr in fusion.exprs() for task in expr.scope)
    loops = {loop: number for number, loop in enumerate(used)}
    exprs = [
        {
            "op": expr.op.name,
            "inputs": [values[value] for value in expr.inputs],
            "outputs": [values[value] for value in expr.outputs],
            "attrs": _attrs_json(expr.attrs),
            "source": expr.source,
            **({"scope": [[loops[x], task] for x, task in expr.scope]} if expr.scope else {}),
        }
        for expr in fusion.exprs()
    ]
    data: Json = {
        "values": list(map(_value_json, values)),
        "inputs": [values[value] for value in fusion.inputs()],
        "outputs": [values[value] for value in fusion.outputs()],
        "exprs": exprs,
        "requirements": [
            [_extent_json(demand.left), _extent_json(demand.right), demand.equal, subject]
            for demand, subject in fusion.requirements.items()
        ],
    }
    if loops:
        data["loops"] = [[x.index, list(map(list, x.order)), x.is_pipeline] for x in loops]
    if fusion.computed_sizes:
        data["computed_sizes"] = to_json(_computation_of(fusion))
    return data


def _computation_of(fusion: Fusion) -> Fusion:
    """Its outputs are the computed sizes."""
    sizes: Any = fusion.computed_sizes
    exprs = (scalar.producer for scalar in scalar_ancestry(sizes) if scalar.producer)
    return Fusion.over(fusion.container, inputs_of(sizes), exprs, sizes)


def from_json(data: Json) -> Fusion:
    """Raises a LookupError, TypeError or ValueError on anything that `to_json` could not write."""
    fusion = Fusion()
    values = [fusion.adopt(_value(entry, fusion.container)) for entry in data["values"]]
    for number in data["inputs"]:
        fusion.add_input(values[number])
    defined = {value for value in values if isinstance(value, Scalar) and value.value is not None}
    known = {*defined, *fusion.inputs()}
    loops = [_loop(*entry) for entry in data.get("loops", ())]
    for entry in data["exprs"]:
        inputs, outputs = ([values[n] for n in entry[side]] for side in ("inputs", "outputs"))
        if not known.issuperset(inputs) or not known.isdisjoint(outputs):
            raise ValueError(f"the values of a {entry['op']} are not defined once and in order")
        known.update(outputs)
        op = ops.BY_NAME[entry["op"]]
        attrs, source = _attrs(op.attrs, entry["attrs"]), str(entry["source"])
        scope = tuple(Task(loops[loop], _integer(task)) for loop, task in entry.get("scope", ()))
        fusion.append(op, inputs, outputs, attrs, source, scope)
    for tensor in tensors([values[number] for number in data["outputs"]]):
        fusion.add_output(tensor)
    scalars = (values[number] for number in data["outputs"])
    fusion.computed_sizes = tuple(x for x in scalars if isinstance(x, Scalar))
    if "computed_sizes" in data:
        fusion.computed_sizes = from_json(data["computed_sizes"]).computed_sizes
    for size in fusion.computed_sizes:
        if size.producer is None or not can_compute(size):
            raise ValueError(f"{size} is not a size that can be computed")
    for left, right, equal, subject in data["requirements"]:
        fusion.requirements[Requirement(_extent(left), _extent(right), bool(equal))] = str(subject)
    return fusion


def _loop(index: Json, order: Json, is_pipeline: Json) -> Loop:
    turns = tuple((_integer(task), _integer(step)) for task, step in order)
    return Loop(_name(index, "t"), turns, bool(is_pipeline))


def digest(fusion: Fusion) -> str:
    """Equal for the same ops, types, shapes and shardings, wherever they were written."""
    if any(expr.op is ops.ATTENTION_BACKWARD for expr in fusion.exprs()):
        fusion = rewrite(fusion, _without_saved_results)
    return checksum(_without_lines(to_json(fusion)))


def _without_lines(data: Json) -> list[Json]:
    exprs = [{key: entry[key] for key in entry if key != "source"} for entry in data["exprs"]]
    computed = _without_lines(data["computed_sizes"]) if "computed_sizes" in data else []
    return [data["values"], data["inputs"], data["outputs"], exprs, *computed]


def checksum(data: Json) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _without_saved_results(site: Site) -> None:
    """They only spare attention's backward some work, and stored digests were made without them."""
    if site.expr.op is not ops.ATTENTION_BACKWARD:
        return site.keep()
    roles = operand_roles(len(site.inputs), True, bool(site.expr.attrs_as(AttentionAttrs).dropout))
    site.keep([x for x, role in zip(site.inputs, roles, strict=True) if role not in SAVED])


def _attrs_json(attrs: Attrs) -> Json:
    given = dict(vars(attrs))
    if isinstance(attrs, AxisAttrs):
        given["axis"] = (attrs.axis,)
    if level := given.pop("level", None):
        cuts = ((MESH_AXES.index(x.axis), x.ways, x.block) for x in (level, *level.above))
        given |= {"axes": sum(cuts, ()), "grouping": level.grouping}

    def entry(value: Any) -> Json:
        if isinstance(value, tuple):
            return list(map(_extent_json, value))
        return _extent_json(value) if isinstance(value, Symbolic) else value

    written = (name for name, value in given.items() if value or name in _BLANK_ATTRS)
    return _BLANK_ATTRS | {_KEYS.get(name, name): entry(given[name]) for name in written}


def _attrs(kind: type[Attrs], data: Json) -> Attrs:
    axes, grouping = tuple(map(_integer, data["axes"])), _integer(data.get("grouping", 0))
    stored: dict[str, Any] = {
        "axes": axes,
        "offsets": tuple(map(_extent, data["offsets"])),
        "scale": None if data["scale"] is None else float(data["scale"]),
        "partial_axes": _integer(data["partial_axes"]),
        "count": _extent(data.get("count", 0)),
        "grouping": grouping,
        "dropout": float(data.get("dropout", 0)),
        **{key: bool(data.get(key)) for key in ("causal", "descending", "widens")},
    }
    keys = {field.name: _KEYS.get(field.name, field.name) for field in fields(kind)}
    given = {name: stored[key] for name, key in keys.items() if key in stored}
    if issubclass(kind, AxisAttrs):
        (given["axis"],) = axes
    if kind is RowCountAttrs:
        own, *above = (
            (MESH_AXES[axes[n]], axes[n + 1], axes[n + 2]) for n in range(0, len(axes), 3)
        )
        given["level"] = RaggedLevel(*own, grouping, tuple(MeshLevel(*cut) for cut in above))
    if _attrs_json(attrs := kind(**given)) != data:
        raise ValueError(f"{data} are not {kind.__name__}")
    return attrs


def _extent_json(size: Extent) -> Json:
    """An integer, or a list of [coefficient, *atoms]; an atom is a name or [function, a, b]."""

    def atom_json(atom: Atom) -> Json:
        return [atom.function, *map(_extent_json, atom.arguments)] if atom.function else atom.text

    if isinstance(size, int):
        return size
    return [[coefficient, *map(atom_json, monomial)] for monomial, coefficient in size.terms]


def _extent(data: Json) -> Extent:
    def atom(entry: Json) -> Extent:
        if isinstance(entry, str):
            return POSITION if entry == str(POSITION) else extent.symbol(_name(entry, "[ist]"))
        return extent.FUNCTIONS[entry[0]](_extent(entry[1]), _extent(entry[2]))

    if not isinstance(data, list):
        return _integer(data)
    products = (extent.product(map(atom, term[1:])) for term in data)
    return extent.dot((_integer(term[0]) for term in data), products)


def _value_json(value: Val) -> Json:
    if isinstance(value, TensorView):
        mesh = value.mesh
        return {
            "tensor": value.name,
            "dtype": value.data_type.name,
            "domain": _domain_json(value.domain()),
            "mesh": mesh and {"shape": mesh.shape, "ranks": mesh.ranks, "names": mesh.names},
            "mesh_is_inherited": value.mesh_is_inherited,
            "is_host_scalar": value.is_host_scalar,
        }
    assert isinstance(value, Scalar)
    entry: Json = {"dtype": value.data_type.name}
    if value.value is None:
        return entry | {"scalar": value.name}
    if isinstance(value.value, float):  # JSON has no infinity and no NaN
        return entry | {"float": value.value.hex()}
    if isinstance(value.value, complex):
        return entry | {"complex": [value.value.real.hex(), value.value.imag.hex()]}
    integer = value.value if isinstance(value.value, Symbolic) else int(value.value)
    return entry | {"integer": _extent_json(integer)}


def _value(data: Json, container: IrContainer) -> Val:
    dtype = DataType[data["dtype"]]
    if "float" in data:
        return Scalar(container, dtype, float.fromhex(data["float"]))
    if "complex" in data:
        real, imaginary = map(float.fromhex, data["complex"])
        return Scalar(container, dtype, complex(real, imaginary))
    if "integer" in data:
        number = _extent(data["integer"])
        return Scalar(container, dtype, bool(number) if dtype is DataType.Bool else number)
    if "scalar" in data:
        container.reserve("scalar", int(_name(data["scalar"], "s")[1:]))
        return Scalar(container, dtype, name=data["scalar"])
    container.reserve("tensor", int(_name(data["tensor"], "T")[1:]))
    tensor = TensorView(container, dtype, _domain(data["domain"], container), data["tensor"])
    if (mesh := data["mesh"]) is not None:
        grid = mesh["ranks"]
        for size in reversed(mesh["shape"][1:]):
            grid = [grid[start : start + size] for start in range(0, len(grid), size)]
        tensor.mesh = DeviceMesh(grid, list(map(str, mesh["names"])))
    tensor.mesh_is_inherited = bool(data["mesh_is_inherited"])
    tensor.is_host_scalar = bool(data["is_host_scalar"])
    return tensor


def _domain_json(domain: TensorDomain) -> Json:
    """Axes are listed once, and referred to by their place in that list."""
    places: dict[IterDomain, int] = {}

    def refer(*axes: IterDomain) -> list[int]:
        return [places.setdefault(axis, len(places)) for axis in axes]

    def transform_json(step: Transform) -> Json:
        axes = refer(*step.ends[0], *step.ends[1])
        match step:
            case Split():
                name = "inner_split" if step.inner_split else "outer_split"
                return [name, *axes, _extent_json(step.block)]
            case Merge():
                return ["merge", *axes]
            case Resize():
                return ["resize", *axes, _extent_json(step.start)]
            case Swizzle1D():
                return ["swizzle1d", *axes, step.along.name]

    data = {
        "logical": refer(*domain.logical),
        "loop": refer(*domain.loop),
        "transforms": list(map(transform_json, domain.transforms)),
        "root": domain.root and refer(*domain.root),
        "root_transforms": list(map(transform_json, domain.root_transforms)),
        "allocation": domain.allocation and refer(*domain.allocation),
    }
    return {"axes": list(map(_axis_json, places)), **data}


def _axis_json(axis: IterDomain) -> Json:
    step = None if axis.step is None else _extent_json(axis.step)
    rare = [step, axis.grouping] if step is not None or axis.grouping else []
    return [_extent_json(axis.size), axis.reduced, axis.rfactored, axis.parallel_type.name, *rare]


def _axis(data: Json, container: IrContainer) -> IterDomain:
    size, reduced, rfactored, kind, *rare = data
    step, grouping = rare or (None, 0)
    axis = new_axis(container, _extent(size), bool(reduced), bool(rfactored))
    axis.parallel_type, axis.grouping = ParallelType[kind], _integer(grouping)
    axis.step = None if step is None else _extent(step)
    return axis


def _domain(data: Json, container: IrContainer) -> TensorDomain:
    axes = [_axis(entry, container) for entry in data["axes"]]

    def listed(key: str) -> tuple[IterDomain, ...]:
        return tuple(axes[place] for place in data[key] or ())

    def transform(entry: Json) -> Transform:
        first, second = axes[entry[1]], axes[entry[2]]
        if entry[0] == "resize":
            return Resize(first, second, _extent(entry[3]))
        if entry[0] == "swizzle1d":
            return Swizzle1D(first, second, ParallelType[entry[3]])
        third = axes[entry[3]]
        if entry[0] == "merge":
            return Merge(first, second, third)
        is_inner = {"inner_split": True, "outer_split": False}[entry[0]]
        return Split(first, second, third, is_inner, _extent(entry[4]))

    domain = TensorDomain(listed("logical"))
    domain.loop, domain.transforms = list(listed("loop")), list(map(transform, data["transforms"]))
    domain.root, domain.allocation = listed("root") or None, listed("allocation") or None
    domain.root_transforms = list(map(transform, data["root_transforms"]))
    return domain


def _integer(data: Json) -> int:
    if type(data) is not int:
        raise TypeError(f"{data!r} is not an integer")
    return data


def _name(data: Json, prefix: str) -> str:
    if not re.fullmatch(rf"{prefix}[0-9]{{1,18}}", data):
        raise ValueError(f"{data!r} is not a name that shardfuse makes")
    return str(data)
