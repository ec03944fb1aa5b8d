"""torch's private and experimental names for symbolic sizes. They take seconds to import."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import repeat
from typing import Any, cast

from torch._dynamo.source import ConstantSource, EphemeralSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    ShapeEnv,
    statically_known_true,
)
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter


class _Results(dict[Any, Any]):
    """Those of one method of one node, by its other operand. Looking one up runs no Python."""

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self._method = method

    def __missing__(self, other: Any) -> Any:
        key = other if isinstance(other, int) else (other.pytype, other._expr)
        self[other] = self[key] = self.get(key) or _interned(self._method(other))
        return self[other]


def _remembered(name: str) -> Any:
    method = getattr(SymNode, name)
    return cached_property(lambda node: _Results(partial(method, node)).__getitem__)


def _asked_once(name: str) -> Callable[..., bool]:
    """The first answer has left its guard, unless torch was told to leave none."""

    def method(self: Any, file: str, line: int) -> bool:
        answer = bool(getattr(SymNode, name)(self, file, line))
        if not ShapeEnv._suppress_guards_tls():
            vars(self)[name] = lambda file, line: answer
        return answer

    return method


class _RememberingNode(SymNode):
    """Autograd compares and multiplies the same few sizes for every op, at 50 us each time."""

    wrap_int, wrap_bool = map(_remembered, ("wrap_int", "wrap_bool"))
    add, sub, mul = map(_remembered, ("add", "sub", "mul"))
    int_floordiv, mod = map(_remembered, ("int_floordiv", "mod"))
    eq, ne, lt, le, gt, ge = map(_remembered, ("eq", "ne", "lt", "le", "gt", "ge"))
    sym_min, sym_max = map(_remembered, ("sym_min", "sym_max"))
    sym_and, sym_or = map(_remembered, ("sym_and", "sym_or"))
    guard_bool, expect_true = map(_asked_once, ("guard_bool", "expect_true"))
    guard_or_false, guard_or_true = map(_asked_once, ("guard_or_false", "guard_or_true"))

    @cached_property
    def expr(self) -> Any:
        formula, environment = super().expr, cast(Any, self.shape_env)
        environment.replacements.readers.append(self)
        return formula

    @cached_property
    def maybe_as_int(self) -> Any:
        return repeat(int(self.expr) if self.expr.is_Integer else None).__next__


class _Replacements(dict[Any, Any]):
    """What torch has found its symbols to be. Each new one outdates the nodes' formulas."""

    def __init__(self) -> None:
        self.readers: list[_RememberingNode] = []
        self.nodes: dict[Any, _RememberingNode] = {}  # one for each formula

    def __setitem__(self, symbol: Any, formula: Any) -> None:
        if self.get(symbol) != formula:
            while self.readers:
                known = vars(self.readers.pop())
                known.pop("expr", None)
                known.pop("maybe_as_int", None)
        super().__setitem__(symbol, formula)


def new_environment() -> ShapeEnv:
    environment = ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
    environment.replacements = _Replacements()
    return environment


def remembering(node: Any) -> Any:
    """The very node, which from now on works out each formula only once."""
    if type(node) is SymNode and node.shape_env:
        node.__class__ = _RememberingNode
    return node


def _interned(node: Any) -> Any:
    """Equal results are one node, so what was worked out in one layer serves the next."""
    if type(remembering(node)) is not _RememberingNode:
        return node
    nodes = node.shape_env.replacements.nodes
    return nodes.setdefault((node.pytype, node._expr, node.constant), node)
