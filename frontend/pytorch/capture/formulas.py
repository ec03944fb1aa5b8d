"""An element of a captured value, as a formula of its index. What is not understood stays opaque.

Only integers are calculated with. Of floats it knows the constants that masks are made of.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import sympy
import torch

from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.torch_private import schema_of

Formula = Any
Index = tuple[Formula, ...]
# Stands for every finite number below it.
VERY_LOW = sympy.Integer(-(10**30))
HIDDEN = (VERY_LOW, -sympy.oo)
_INTEGERS = (torch.int32, torch.int64)
_SAME = ("alias", "detach", "clone", "_to_copy", "expand", "prims.convert_element_type")
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_RELATIONS = {name: getattr(sympy, name.title()) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC = {
    f"{kind}_{name}": getattr(sympy, name.title())
    for kind in ("bitwise", "logical")
    for name in ("and", "or", "not")
}
_FILLS = {"ones": 1, "zeros": 0}


class _Opaque(Exception):
    pass


class Formulas:
    """`given` has a formula for the elements of some inputs."""

    def __init__(
        self, nodes: Sequence[Node], given: Mapping[Value, Callable[[Index], Formula]]
    ) -> None:
        self._makers = {value: node for node in nodes for value in node.results}
        self._given = given
        self.inputs_read: dict[Value, None] = {}
        self.element = cache(self._element)

    def _element(self, value: Value, index: Index) -> Formula:
        """A Boolean for a bool. The index may be longer than the value's, which then broadcasts."""
        aligned = zip(value.shape, index[len(index) - len(value.shape) :], strict=True)
        index = tuple(sympy.S.Zero if _is_one(size) else at for size, at in aligned)
        try:
            if (node := self._makers.get(value)) is not None:
                return _typed(self._result(node, value, index), value.dtype)
            self.inputs_read[value] = None
            if value in self._given:
                return _typed(self._given[value](index), value.dtype)
        except _Opaque:
            pass
        own = unknown(value, index)
        return _as_truth(own) if value.dtype is torch.bool else own

    def _result(self, node: Node, value: Value, index: Index) -> Formula:
        name, given = node.name, _by_name(node)
        source: Any = node.arguments[0] if node.arguments else None

        def read(operand: Any) -> Formula:
            if not isinstance(operand, Value):
                return _number(operand)
            return self.element(operand, index)

        if name in _SAME:
            return read(source)
        if (made := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            return sympy.Integer(_FILLS[made])
        if made in ("full", "scalar_tensor"):
            return _number(given.get("fill_value", source))
        if name == "arange" and value.dtype in _INTEGERS:
            return _number(given.get("start", 0)) + index[0] * _number(given.get("step", 1))
        if name in _ARITHMETIC and value.dtype in _INTEGERS and given.get("alpha", 1) == 1:
            return _ARITHMETIC[name](*(_as_number(read(x)) for x in node.arguments[:2]))
        if name in _RELATIONS:
            left, right = (_as_number(read(x)) for x in node.arguments)
            _require(not right.has(*HIDDEN) and not (left.has(*HIDDEN) and right != 0))
            return each_branch(lambda own: _RELATIONS[name](own - right, 0), left)
        if name in _LOGIC and value.dtype is torch.bool:
            return _LOGIC[name](*(_as_truth(read(x)) for x in node.arguments))
        if name in ("where", "masked_fill"):
            roles = (0, 1, 2) if name == "where" else (1, 2, 0)
            test, *sides = (read(node.arguments[n]) for n in roles)
            return sympy.Piecewise(*zip(map(_as_number, sides), (test, True), strict=True))
        return self._rearranged(name, given, value, index)

    def _rearranged(self, name: str, given: dict[str, Any], value: Value, index: Index) -> Formula:
        source: Any = given.get("self")
        axis = given.get("dim", 0) % max(len(value.shape), 1)

        def at(position: Formula) -> Index:
            return (*index[:axis], position, *index[axis + 1 :])

        if name in ("unsqueeze", "squeeze", "view", "_unsafe_view"):
            _require(_long_axes(source.shape) == _long_axes(value.shape))
            _require(source.dtype is value.dtype)
            kept = (i for n, i in zip(value.shape, index, strict=True) if not _is_one(n))
            return self.element(
                source, tuple(0 if _is_one(n) else next(kept) for n in source.shape)
            )
        if name == "slice":
            start, step = _number(given.get("start") or 0), _number(given.get("step", 1))
            _require(start.is_nonnegative)
            return self.element(source, at(start + index[axis] * step))
        if name == "index":
            picks = given["indices"]
            _require(
                len(picks) == len(source.shape) and all(x and x.dtype in _INTEGERS for x in picks)
            )
            positions = tuple(self.element(x, index) for x in picks)
            _require(all(position.is_nonnegative for position in positions))
            return self.element(source, positions)
        if name == "cumsum":
            _require(index and _as_number(self.element(source, at(any_position()))) == 0)
            return sympy.S.Zero
        # One element before a run that it continues, as the `prepend` of torch.diff may be.
        _require(name == "cat" and len(given["tensors"]) == 2)
        first, run = given["tensors"]
        _require(len(first.shape) == len(run.shape) and _is_one(first.shape[axis]))
        _require(not _is_one(run.shape[axis]) and first.dtype is run.dtype)
        _require(self.element(first, index) == self.element(run, at(-sympy.S.One)))
        return self.element(run, at(index[axis] - 1))


def _require(is_understood: object) -> None:
    if not is_understood:
        raise _Opaque


def _long_axes(shape: Sequence[Any]) -> list[Formula]:
    return [size(n) for n in shape if not _is_one(n)]


def any_position() -> Formula:
    return sympy.Dummy(integer=True, nonnegative=True)


def unknown(value: Value, index: Index) -> Formula:
    kind = "real" if value.dtype.is_floating_point else "integer"
    return sympy.Function(f"value{id(value)}", **{kind: True})(*index)


def size(number: Any) -> Formula:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def _is_one(number: Any) -> bool:
    return bool(size(number) == 1)


def _by_name(node: Node) -> dict[str, Any]:
    _require(not isinstance(node.op, str))
    names = (argument.name for argument in schema_of(node.op).arguments)
    return dict(zip(names, node.arguments, strict=False)) | node.named


def _number(number: Any) -> Formula:
    if isinstance(number, int | torch.SymInt):
        return size(number + 0)
    if isinstance(number, float) and number in (0, 1):
        return sympy.Integer(int(number))
    if isinstance(number, float) and number <= int(VERY_LOW):
        return -sympy.oo if number == -math.inf else VERY_LOW
    raise _Opaque


def _typed(formula: Formula, dtype: torch.dtype) -> Formula:
    """Refuses a number that the type might not hold as it is."""
    if dtype is torch.bool:
        return _as_truth(formula)
    number = _as_number(formula)
    branches = {own for own, _ in number.args} if isinstance(number, sympy.Piecewise) else {number}
    if dtype in _INTEGERS:
        _require(all(own.is_integer for own in branches) and VERY_LOW not in branches)
    else:
        _require(branches <= {0, 1, *(HIDDEN if dtype.is_floating_point else ())})
    return number


def _as_number(formula: Formula) -> Formula:
    return formula if isinstance(formula, sympy.Expr) else sympy.Piecewise((1, formula), (0, True))


def _as_truth(formula: Formula) -> Formula:
    is_number = isinstance(formula, sympy.Expr)
    return each_branch(lambda own: sympy.Ne(own, 0), formula) if is_number else formula


def each_branch(test: Callable[[Formula], Formula], number: Formula) -> Formula:
    if not isinstance(number, sympy.Piecewise):
        return test(number)
    (own, condition), *rest = number.args
    otherwise = each_branch(test, sympy.Piecewise(*rest))
    return (condition & each_branch(test, own)) | (~condition & otherwise)
