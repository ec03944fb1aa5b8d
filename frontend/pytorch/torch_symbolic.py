"""torch's private and experimental names for symbolic sizes. They take seconds to import."""

from collections.abc import Callable
from typing import Any

import sympy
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


def _remembering(name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        key = (name, other) if type(other) is int else (name, other.pytype, other._expr)
        if (known := self.answers.get(key)) is None:
            known = self.answers[key] = remembering(getattr(SymNode, name)(self, other))
        return known

    return method


def _unless_settled(name: str) -> Callable[..., bool]:
    def method(self: Any, file: str, line: int) -> bool:
        if self._expr is sympy.true or self._expr is sympy.false:
            return self._expr is sympy.true
        return bool(getattr(SymNode, name)(self, file, line))

    return method


class _RememberingNode(SymNode):
    """Autograd compares and multiplies the same few sizes for every op, at 50 us each time."""

    known: tuple[object, Any] = ("not yet", None)
    wrap_int, add, sub, mul = map(_remembering, ("wrap_int", "add", "sub", "mul"))
    eq, ne, lt, le, gt, ge = map(_remembering, ("eq", "ne", "lt", "le", "gt", "ge"))
    sym_max, sym_and, sym_or = map(_remembering, ("sym_max", "sym_and", "sym_or"))

    @property
    def expr(self) -> Any:
        """torch's own asks sympy each time whether it is a number."""
        version = len(self.shape_env.replacements) if self.shape_env else None
        if self.known[0] != version:
            self.known = version, super().expr
        return self.known[1]

    def maybe_as_int(self) -> int | None:
        return int(formula) if (formula := self.expr).is_Integer else None

    guard_bool, expect_true = map(_unless_settled, ("guard_bool", "expect_true"))
    guard_or_false, guard_or_true = map(_unless_settled, ("guard_or_false", "guard_or_true"))


def remembering(node: Any) -> Any:
    """The very node, which from now on works out each formula only once."""
    if type(node) is SymNode:
        node.__class__, vars(node)["answers"] = _RememberingNode, {}
    return node
