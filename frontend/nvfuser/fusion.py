"""The Fusion that users hold, and the way that ops find the one to record into."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

from shardfuse.errors import DefinitionError
from shardfuse.frontend.nvfuser.repro.calls import RecordedCall, Rfactor, snapshot, values_in
from shardfuse.frontend.nvfuser.repro.source import SourceWriter
from shardfuse.frontend.nvfuser.repro.transforms import Loops
from shardfuse.frontend.ops.operators import Operators
from shardfuse.frontend.ops.recorder import Operand, user_line
from shardfuse.ir.formats.printer import print_math
from shardfuse.ir.formats.structure import structure_of
from shardfuse.ir.graph import fusion as ir
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.transforms.rewrite import copy_fusion
from shardfuse.multidevice.execution.planner import Planner


class Fusion(ir.Fusion):
    """It compares and hashes by structure, so an edit changes its hash."""

    def __init__(self, container: IrContainer | None = None) -> None:
        super().__init__(container)
        self._operators = Operators(self)
        self._calls: list[RecordedCall | Rfactor] = []

    def add_output(self, output: Operand, alias_input: TensorView | None = None) -> None:
        """With `alias_input`, the value is written into that input, and is not returned.

        A scalar comes back as a 0-d tensor.
        """
        ops = self._operators
        with ops._recording("add_output"):
            value = ops._value(output)
            if not isinstance(value, TensorView):
                value = ops.full([], value, value.data_type)
            super().add_output(ops._assign(value, alias_input) if alias_input else value)
        self._log(RecordedCall.of("add_output", None, output, *values_in(alias_input)))

    @contextmanager
    def replacing(self, expr: Expr) -> Iterator[None]:
        """Only `rfactor` does this to a user's Fusion, and the splits that it uses up are lost."""
        (tensor,) = results(expr)
        loops = Loops.of(tensor)
        with super().replacing(expr):
            yield
        assert tensor.producer is not None
        (producer,) = operands(tensor.producer)
        made = Loops.of(producer)
        axes = [place for place, axis in enumerate(made.axes) if axis.reduced]
        self._log(Rfactor(tensor, loops, producer, made, axes))

    def print_math(self, from_outputs_only: bool = True) -> str:
        return print_math(self, from_outputs_only)

    def print_kernel(self) -> str:
        """The CUDA kernels of the first rank, for row-major inputs of a typical size."""
        return Planner(self, None).preview()[1].cuda_source

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ir.Fusion):
            return NotImplemented
        return self is other or structure_of(self) == structure_of(other)

    def __hash__(self) -> int:
        return hash(structure_of(self))

    def _python_definition(self) -> str:
        return translate_fusion(self)

    def _log(self, call: RecordedCall | Rfactor) -> None:
        self._calls.append(call)
        self._on_rollback(self._calls.pop)

    def _copy(self) -> Fusion:
        """Values keep their names, by which the calls still find them."""
        plain = copy_fusion(self)
        copy = Fusion(plain.container)
        vars(copy).update(vars(plain), _calls=list(self._calls))
        return copy

    def _logged_calls(self) -> list[RecordedCall | Rfactor]:
        calls = (call for call in self._calls if isinstance(call, RecordedCall))
        defined = (call.result for call in calls if call.method.startswith("define_"))
        names = [value.name for value in defined if isinstance(value, Val)]
        if names != [value.name for value in self.inputs()]:
            raise DefinitionError(
                "an input was added with add_input, which cannot be written as source; "
                "use define_tensor or define_scalar"
            )
        return self._calls


def check_fusion(fusion: object) -> Fusion:
    if not isinstance(fusion, Fusion):
        raise TypeError(f"expected a Fusion, such as fd.fusion, not a {type(fusion).__name__}")
    return fusion


def translate_fusion(fusion: Fusion) -> str:
    """The source of a function `nvfuser_fusion(fd)` that records the same ops."""
    writer = SourceWriter()
    for call in check_fusion(fusion)._logged_calls():
        writer.write(call)
    return writer.function()


class _OpenGuards(threading.local):
    def __init__(self) -> None:
        self.stack: list[weakref.ref[FusionGuard]] = []

    def alive(self) -> list[FusionGuard]:
        return list(filter(None, (reference() for reference in self.stack)))


_open_guards = _OpenGuards()


class FusionGuard:
    """Makes a Fusion this thread's current one, until the guard is dropped or its `with` ends."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = check_fusion(fusion)
        self.__enter__()

    def __enter__(self) -> Self:
        self.__exit__()
        _open_guards.stack.append(weakref.ref(self))
        return self

    def __exit__(self, *error: object) -> None:
        _open_guards.stack = [weakref.ref(g) for g in _open_guards.alive() if g is not self]


def current_fusion() -> Fusion:
    if not (guards := _open_guards.alive()):
        raise DefinitionError(
            f"the op at {user_line()} has no fusion to record into on this thread; call it inside "
            "`with FusionDefinition()` or `with FusionGuard(fusion)`"
        )
    return guards[-1]._fusion


class _LoggedOperators:
    """Passes on every public method of `Operators`. What one op asks of another is not logged."""

    def __init__(self, find_fusion: Callable[[], Fusion]) -> None:
        self._find_fusion = find_fusion

    def __dir__(self) -> list[str]:
        return [name for name in dir(Operators) if not name.startswith("_")]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Operators, name):
            raise AttributeError(f"there is no op {name!r}; see dir(fd.ops)", name=name, obj=self)
        signature = _signature(name)

        @functools.wraps(getattr(Operators, name), assigned=["__doc__"], updated=())
        def op(*arguments: object, **named: object) -> Any:
            fusion = self._find_fusion()
            given, named = snapshot(arguments), {key: snapshot(x) for key, x in named.items()}
            result = getattr(fusion._operators, name)(*given, **named)
            fusion._log(RecordedCall.of_op(name, result, signature.bind(*given, **named)))
            return result

        op.__name__ = op.__qualname__ = name
        vars(op)["__signature__"], vars(self)[name] = signature, op
        return op


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(getattr(Operators(ir.Fusion()), name))


def operators_of(find_fusion: Callable[[], Fusion]) -> Operators:
    return cast(Operators, _LoggedOperators(find_fusion))


ops = operators_of(current_fusion)
