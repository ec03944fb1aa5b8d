"""Records the ATen ops that a function runs on tensors that have shapes and no data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from shardfuse.frontend.pytorch.capture.aliases import Contents
from shardfuse.frontend.pytorch.capture.decompositions import decomposition_of
from shardfuse.frontend.pytorch.capture.domains import DOMAINS
from shardfuse.frontend.pytorch.capture.foreach import is_foreach, one_at_a_time
from shardfuse.frontend.pytorch.capture.precedents import Precedents
from shardfuse.frontend.pytorch.capture.readings import Readings, is_never_true
from shardfuse.frontend.pytorch.capture.reruns import Reruns
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Node, Value, name_of
from shardfuse.frontend.pytorch.graph.symbols import Symbols
from shardfuse.frontend.pytorch.lowering.rules import RULES
from shardfuse.frontend.pytorch.torch_private import (
    BareDispatchMode,
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    can_decompose,
    current_autograd_node,
    disable_current_modes,
    has_kernel,
    is_in_functorch_transform,
    next_sequence_number,
    schema_of,
    sequence_number_of,
)
from shardfuse.runtime.torch_private import FakeTensor, tree_leaves
from shardfuse.segmenter.regions import RECOMPUTED
from shardfuse.stack import calling_line, in_module, module_of, with_note

aten = torch.ops.aten
_NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)
# These return nothing, and read no values.
_WITHOUT_EFFECT = ("_assert_tensor_metadata", "record_stream")


class _NoRule(Exception):
    """A decomposition reached an op with no rule, so the op that it began with is kept whole."""


class Recording(BareDispatchMode):
    """`stand_in` makes a fake tensor for a real one that the function finds by itself.

    With no `readings`, the graph may not break.
    """

    def __init__(
        self,
        stand_in: Callable[[torch.Tensor], torch.Tensor],
        symbols: Symbols,
        readings: Readings | None,
    ) -> None:
        super().__init__()
        self.readings = readings
        self.nodes: list[Node] = []
        self.reruns = Reruns(self.nodes)
        # Real tensors in the order that they were met, each with its value at the start.
        self.lifted_inputs: list[tuple[torch.Tensor, Value]] = []
        self.constants: set[int] = set()  # the ids of those that nothing else can change
        self._stand_in, self._precedents = stand_in, Precedents(symbols)
        # By id. Holding each tensor keeps its id from being used again.
        self._contents: dict[int, tuple[torch.Tensor, Contents]] = {}
        self._fakes: dict[int, torch.Tensor] = {}
        self._forward_lines: dict[int, str] = {}
        self._line = cache(in_module)  # most lines have several ops
        self._is_decomposing = False
        self._row_major: set[Contents] = set()  # in eager too, whatever the arguments' strides

    def close(self) -> None:
        """Hooks in autograd's graph refer to it. Python cannot collect a cycle that passes through
        that graph, which would keep the whole model alive."""
        vars(self).clear()

    def add_input(self, tensor: torch.Tensor) -> Value:
        self.assign(tensor, value := self._precedents.value_like(tensor))
        return value

    def assign(self, tensor: torch.Tensor, value: Value) -> None:
        """From now on it shares memory with no other tensor."""
        self._contents[id(tensor)] = tensor, Contents(value)

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._contents:
            return tensor
        if isinstance(tensor, FakeTensor):
            raise CaptureError(
                f"{self.line()} reads a tensor that an earlier capture left behind; return what "
                "a compiled function makes, and keep it in no attribute or global"
            )
        if id(tensor) not in self._fakes:
            with disable_current_modes():
                self._fakes[id(tensor)] = made = self._stand_in(tensor)
            self.lifted_inputs.append((tensor, self.add_input(made)))
        return self._fakes[id(tensor)]

    def contents(self, tensor: torch.Tensor) -> Contents:
        return (self._contents.get(id(tensor)) or self._contents[id(self.fake(tensor))])[1]

    def tensor_with(self, contents: Contents) -> torch.Tensor | None:
        return next((tensor for tensor, own in self._contents.values() if own is contents), None)

    def value(self, tensor: torch.Tensor) -> Value:
        return self.contents(tensor).read(self.nodes)

    def define(
        self,
        op: Any,
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        results: Sequence[Any],
        is_kept: bool = False,
    ) -> None:
        """Gives these tensors an op's results as their contents.

        Attention that `is_kept` does not run again when its checkpoint does.
        """
        value_of, like = self.value, self._precedents.value_like
        given = tuple([_each_tensor(x, value_of) for x in arguments])
        options = {key: _each_tensor(x, value_of) for key, x in named.items()} if named else {}
        values = tuple([like(x) if isinstance(x, torch.Tensor) else None for x in results])
        node = self.reruns.add(Node(op, given, options, values, self.line()), is_kept)
        base = self.contents(arguments[0]) if node.is_view else None
        is_row_major = named.get("memory_format") is torch.contiguous_format or not node.operands
        for tensor, value in zip(results, node.results, strict=True):
            if value is not None:
                contents = Contents(value, base, node if base else None)
                self._contents[id(tensor)] = tensor, contents
                if is_row_major or len(value.shape) < 2:
                    self._row_major.add(contents)

    def require_known_memory(self, op: object, tensor: torch.Tensor) -> None:
        """For a user's `as_strided`. An argument's strides are not part of the capture, and most
        ops hand their operands' memory order on."""
        is_known = not is_in_functorch_transform() and self.contents(tensor).root in self._row_major
        if not is_known or not self._is_all_of_its_memory(self.fake(tensor)):
            raise self._unknown_memory(op)

    def _is_all_of_its_memory(self, tensor: torch.Tensor) -> bool:
        count = math.prod(self.contents(tensor).root.value.shape)
        return not tensor.storage_offset() and tensor.is_contiguous() and tensor.numel() == count

    def _unknown_memory(self, op: object) -> CaptureError:
        return CaptureError(
            f"{op} at {self.line()} reads the memory behind a tensor, and a compiled function "
            "lays memory out by itself; call it on x.clone(memory_format=torch.contiguous_format)"
        )

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if (repeated := self._repeated(op, args, kwargs or {})) is not None:
            return repeated
        if _is_question(op):
            return op(*args)
        if name_of(op) in ("lift_fresh", "lift_fresh_copy"):
            return self._constant(args[0])
        arguments = [_each_tensor(x, self.fake) for x in args]
        named = {key: _each_tensor(x, self.fake) for key, x in (kwargs or {}).items()}
        try:
            return self._run(op, arguments, named)
        except _NEEDS_DATA:
            return self._with_values(op, arguments, named)
        except UnsupportedOperatorException as error:
            raise CaptureError(
                f"{error.func} at {self.line()} cannot tell its result's shape without running; "
                "give it torch.library.register_fake, or call it outside the compiled function"
            ) from None

    def _repeated(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The short way for most ops of a later layer: its result, or None."""
        result = self._precedents.find(op, args, kwargs) if _is_recorded_as_it_is(op) else None
        if isinstance(result, torch.Tensor):
            self.define(op, args, kwargs, [result])
            return result
        return None

    def _with_values(self, op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        if self._is_decomposing:
            raise _NoRule from None
        if name_of(op) == "_local_scalar_dense" and is_never_true(
            self.nodes, self.value(*arguments)
        ):
            return False
        with self:
            made = self.readings.spelled(op, arguments, named) if self.readings else NotImplemented
        if made is NotImplemented:
            raise CaptureError(
                f"{self.line()} needs a tensor's values ({op}) to choose a branch or a size, and "
                "the graph cannot break there; use torch.where, or do this outside the function"
            ) from None
        return made

    def _run(self, op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        if is_foreach(op):
            with self:
                return one_at_a_time(op, arguments, named)
        name, is_mutable = name_of(op), schema_of(op).is_mutable
        if "as_strided" in name and not self._is_all_of_its_memory(arguments[0]):
            if self._is_decomposing:
                raise _NoRule
            raise self._unknown_memory(op)
        if name == "as_strided" and _is_reshape(arguments[0], made := op(*arguments, **named)):
            self.define(aten.view.default, [arguments[0], list(made.shape)], {}, [made])
            return made
        if is_mutable and name.endswith("_"):
            return self._in_place(op, arguments, named)
        if is_mutable and (outs := [a.name for a in schema_of(op).arguments if a.is_out]):
            return self._into(op, arguments, named, outs)
        if can_decompose(op):  # autograd spells most such ops out, but not inside a decomposition
            with self:
                if (composed := op.decompose(*arguments, **named)) is not NotImplemented:
                    return composed
        if _is_effect(op, [*arguments, *named.values()]):
            return self._effect(op, arguments, named)
        if name == "index_put" and self.readings and self.readings.knows_masks(arguments[1]):
            with self:
                indices = self.readings.without_masks(*arguments[:2])
            arguments = [arguments[0], indices, *arguments[2:]]
        if name in DOMAINS and not self._is_decomposing:
            arguments, named = self._checked(op, arguments, named)
        if name not in RULES:
            if (composed := self._decomposed(op, arguments, named)) is not NotImplemented:
                return composed
            if is_mutable:
                raise CaptureError(
                    f"{op} at {self.line()} updates its arguments in a way that cannot be "
                    "captured; use a form that returns its results"
                )
        if name == "_grouped_mm":
            result = _grouped_result(*arguments, **named)
        else:
            result = self._precedents.run(op, arguments, named)
        results = result if isinstance(result, list | tuple) else [result]
        if any(isinstance(x, torch.Tensor) for x in results):
            if self._is_decomposing and name not in RULES:
                raise _NoRule
            self.define(op, arguments, named, results)
        return result

    def _effect(self, op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        self.define(op, arguments, named, [torch.empty((), dtype=torch.bool)])
        self.nodes[-1] = replace(self.nodes[-1], is_effect=True)

    def _checked(
        self, op: Any, arguments: Sequence[Any], named: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def require(tensor: torch.Tensor, holds: torch.Tensor, complaint: str) -> torch.Tensor:
            self.define(
                "require", [tensor, holds, complaint], {}, [same := torch.empty_like(tensor)]
            )
            return same

        names = (argument.name for argument in schema_of(op).arguments)
        given = dict(zip(names, arguments, strict=False)) | named
        with self:
            values = list((given | DOMAINS[name_of(op)](require, given)).values())
        return values[: len(arguments)], dict(zip(named, values[len(arguments) :], strict=True))

    def _decomposed(self, op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        if (decomposition := decomposition_of(op)) is None or op.is_view:
            return NotImplemented
        outer, self._is_decomposing = self._is_decomposing, True
        try:
            with self:
                result = decomposition(*arguments, **named)
                if result is NotImplemented:
                    return result
                # It may return an operand or a view of one, where the op makes a new tensor.
                given = [x for x in [*arguments, *named.values()] if isinstance(x, torch.Tensor)]
                roots = [self.contents(x).root for x in given]
                return _each_tensor(
                    result, lambda x: x.clone() if self.contents(x).root in roots else x
                )
        except (_NoRule, *_NEEDS_DATA):
            return NotImplemented
        finally:
            self._is_decomposing = outer

    def _in_place(self, op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        target, name = arguments[0], op.overloadpacket.__name__
        name = name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1]
        namespace = getattr(torch.ops, op.namespace)
        plain = getattr(namespace, f"{name}_functional", None) or getattr(namespace, name, None)
        if plain is None or name in ("set", "resize"):
            raise CaptureError(f"{op} at {self.line()} cannot be captured; use a form that returns")
        # torch leaves out an argument that has its default, and the plain op's may be another.
        for declared in schema_of(op).arguments[len(arguments) :]:
            if not declared.kwarg_only and declared.name not in named:
                arguments = [*arguments, declared.default_value]
        with self:
            result = plain(*arguments, **named)
        if torch.Tag.inplace_view in op.tags:
            self._contents[id(target)] = target, self.contents(result)
            self._precedents.forget(target)
            return op(*arguments, **named)
        return self._written(target, result)

    def _into(
        self, op: Any, arguments: Sequence[Any], named: dict[str, Any], outs: list[str]
    ) -> Any:
        targets = [named.pop(name) for name in outs]
        with self:
            result = op.overloadpacket(*arguments, **named)
        if len(targets) == 1:
            return self._written(targets[0], result)
        return tuple(map(self._written, targets, result))

    def _written(self, target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise CaptureError(
                f"{self.line()} writes {result.dtype} {list(result.shape)} into {target.dtype} "
                f"{list(target.shape)}; compute it out of place"
            )
        with self:
            value = self.value(result if result.dtype is target.dtype else result.to(target.dtype))
        self.contents(target).write(value, self.nodes, self.line())
        if isinstance(target, FakeTensor):
            target.constant = None
        return target

    def _constant(self, real: torch.Tensor) -> torch.Tensor:
        """From `torch.tensor`. The function may update it, and must find it fresh at each call."""
        made: torch.Tensor = aten.lift_fresh.default(real)
        if isinstance(real, FakeTensor):
            self.define(aten.clone.default, [real], {}, [made])
        elif real.numel() > 1:
            # One from torch.from_numpy shares its memory.
            self.constants.update([id(real)] * real.untyped_storage().resizable())
            self.define(aten.clone.default, [self.fake(real)], {}, [made])
        else:
            with disable_current_modes():
                number = real.item() if real.numel() else 0
            self.define(aten.full.default, [real.shape, number], {}, [made])
        return made

    def renumber_lines(self, old_numbers: Mapping[int, int]) -> None:
        """For autograd's nodes that have been given each other's sequence numbers."""
        lines = self._forward_lines
        lines |= {new: lines[old] for new, old in old_numbers.items() if old in lines}

    def line(self) -> str:
        """The user's line. A backward op has that of the op that it differentiates."""
        is_again = self.reruns.is_running_again
        if not is_again and (differentiating := current_autograd_node()) is not None:
            line = self._forward_lines.get(sequence_number_of(differentiating))
            if line is not None:
                return self._line(line + " (backward)", module_of(line))
        line = self._line(calling_line(), self.module())
        self._forward_lines.setdefault(next_sequence_number() - 1, line)
        return with_note(line, RECOMPUTED) if is_again else line

    def module(self) -> str:
        """The name of the submodule that is running, if that is known."""
        return ""


@cache
def _is_question(op: Any) -> bool:
    """Whether it asks for a device, a size or the like."""
    return op.namespace == "prim" or not has_kernel(op.name())


@cache
def _is_recorded_as_it_is(op: Any) -> bool:
    """Whatever its operands are, `_run` has no case for it."""
    name = name_of(op)
    has_case = name in DOMAINS or name in ("index_put", "_grouped_mm") or "as_strided" in name
    return name in RULES and not (has_case or schema_of(op).is_mutable or can_decompose(op))


def _is_effect(op: Any, arguments: Sequence[Any]) -> bool:
    """Whether it reads tensors, and neither returns nor updates any, as an assertion does."""
    schema = schema_of(op)
    if schema.returns or schema.is_mutable or name_of(op) in _WITHOUT_EFFECT:
        return False
    return any(isinstance(x, torch.Tensor) for x in tree_leaves(arguments))


def _is_reshape(x: torch.Tensor, view: torch.Tensor) -> bool:
    """torch's pools only restride their axes of size 1."""
    return view.is_contiguous() and not view.storage_offset() and view.numel() == x.numel()


def _grouped_result(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any) -> Any:
    """torch's own shape function takes only bfloat16, though its CPU kernel takes more."""
    stack = () if left.ndim != right.ndim else (left if offs is None else offs).shape[:1]
    return left.new_empty(*stack, left.shape[-2], right.shape[-1])


def _each_tensor(argument: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(argument, torch.Tensor):
        return change(argument)
    if isinstance(argument, (list, tuple)):
        items = [change(x) if isinstance(x, torch.Tensor) else x for x in argument]
        return items if isinstance(argument, list) else tuple(items)
    return argument
