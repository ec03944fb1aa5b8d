"""Follows a function's Python as it runs, and shows a Reach each name before it is used."""

from __future__ import annotations

import builtins
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

import torch

from shardfuse.frontend.pytorch.state.bytecode import Lookup, Scope, lookups_of, offsets_of_messages
from shardfuse.frontend.pytorch.state.libraries import is_impure_name, is_standard, is_trusted
from shardfuse.frontend.pytorch.state.messages import Messages
from shardfuse.frontend.pytorch.state.reach import Reach, Unrepeatable
from shardfuse.runtime.torch_private import FakeTensor
from shardfuse.stack import user_lines

_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_SPECIAL_BY_NAME = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")
_READ_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
# A Reach knows where these look.
_UNDERSTOOD = tuple(
    f"torch.nn.modules.module.Module.{name}" for name in ("__init__", *_SPECIAL_BY_NAME)
)
_NUMBERS: dict[type, Any] = {torch.SymFloat: 0.0, torch.SymInt: 0, torch.SymBool: False}


class _Role(Enum):
    FOLLOWED = auto()
    STANDARD = auto()  # the standard library's, which torch's own code calls too
    TRUSTED = auto()
    IMPURE = auto()
    RUN_ONCE = auto()
    PRINTS_SYMBOL = auto()
    ASKS_LOG_LEVEL = auto()
    LOGS = auto()


_ROLES = {
    "importlib._bootstrap._find_and_load": _Role.RUN_ONCE,
    "torch.SymInt.__repr__": _Role.PRINTS_SYMBOL,
    "torch.SymFloat.__repr__": _Role.PRINTS_SYMBOL,
    "logging.Logger.isEnabledFor": _Role.ASKS_LOG_LEVEL,
    "logging.Logger._log": _Role.LOGS,
}


class Tracer:
    """What fills a cache or imports a module runs inside `for_real`, as it will not run again."""

    def __init__(
        self,
        reach: Reach,
        for_real: Callable[[], AbstractContextManager[Any]],
        is_of_sizes: Callable[[Any], bool],
    ) -> None:
        self._reach, self._for_real = reach, for_real
        # These are classes too, so only the instruction that loads one to call it sees ours.
        self._conversions = {"type": _type, "float": _float, "int": partial(_int, is_of_sizes)}
        self._lent: tuple[dict[str, Any], str] | None = None
        # By id, which is quicker than a code object's hash. Holding the code keeps its id.
        self._roles: dict[int, tuple[CodeType, _Role]] = {}
        self._trusted: set[int] = set()  # nearly every call is one of these
        self._unseen: dict[int, dict[int, Lookup]] = {}
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._running_once: ExitStack | None = None
        self._trace = self._on_call
        self._log_levels: dict[Any, Callable[[], bool]] = {}
        self.messages = Messages()
        # The names of the attributes that a stand-in was asked for and lacked. A real one may not.
        self.missed_attributes: set[str] = set()

    @property
    def is_following(self) -> bool:
        return sys.gettrace() is self._trace and self._running_once is None

    @contextmanager
    def following(self) -> Iterator[None]:
        before = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends none unless some frame has asked
        sys.settrace(self._trace)
        try:
            yield
            # Python ends the tracing at a refusal, which a finalizer or a bare `except` may drop.
            if sys.gettrace() is not self._trace:
                raise Unrepeatable("the function does something that cannot be followed")
        finally:
            sys.settrace(before)
            while self._shadowed:
                namespace, name = self._shadowed.pop()
                del namespace[name]

    def unfollowed(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """For torch's own work, which is most of a capture and would take twice as long."""
        before = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*arguments, **named)
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if id(code := frame.f_code) in self._trusted or self._running_once is not None:
            return None
        if id(code) not in self._roles:
            self._roles[id(code)] = code, _role(frame)
        role = self._roles[id(code)][1]
        if role is _Role.TRUSTED:
            return self._trusted.add(id(code))
        if role is _Role.RUN_ONCE or code in self._reach.cached_code:
            return self._run_for_real(frame)
        if role is not _Role.FOLLOWED and not (frame.f_back and frame.f_back.f_trace):
            return None
        if role is _Role.IMPURE:
            refuse(f"calls {code.co_qualname}", frame.f_back)
        if role is _Role.PRINTS_SYMBOL:
            return (
                None if writes_message(frame.f_back) else _fix_for_printing(frame.f_locals["self"])
            )
        if role in (_Role.ASKS_LOG_LEVEL, _Role.LOGS):
            return self._on_logging(frame, role)
        if id(code) not in self._unseen:
            self._unseen[id(code)] = dict(lookups_of(code))
        frame.f_trace = self._on_instruction  # Python 3.13 wants it before the next line
        frame.f_trace_lines, frame.f_trace_opcodes = False, bool(self._unseen[id(code)])
        return self._on_instruction

    def _on_logging(self, frame: FrameType, role: _Role) -> Any:
        given = frame.f_locals
        if role is _Role.LOGS:
            if given["exc_info"] or given["extra"] or given["stack_info"]:
                refuse("logs more than a message", frame)
            diverted = self.messages.diverted(given["self"], given["msg"], given["args"])
            return self._run_for_real(frame, diverted)
        asked = self._log_levels.setdefault(
            (given["self"], given["level"]), partial(given["self"].isEnabledFor, given["level"])
        )
        self._reach.use_flag(asked, f"{given['self']}.isEnabledFor")
        return self._run_for_real(frame)

    def _run_for_real(self, frame: FrameType, *others: AbstractContextManager[Any]) -> Any:
        with ExitStack() as stack:
            for context in (*others, self._for_real()):
                stack.enter_context(context)
            frame.f_trace_lines, self._running_once = False, stack.pop_all()
        return self._on_end_of_running_once

    def _on_end_of_running_once(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and self._running_once is not None:
            self._running_once.close()
            self._running_once = None
        return self._on_end_of_running_once

    def _on_instruction(self, frame: FrameType, event: str, argument: Any) -> Any:
        unseen = self._unseen[id(frame.f_code)]
        if self._lent is not None:
            del self._lent[0][self._lent[1]]
            self._lent = None
        if (lookup := unseen.get(frame.f_lasti)) and not self._use(frame, lookup):
            del unseen[frame.f_lasti]
        return self._on_instruction

    def _use(self, frame: FrameType, lookup: Lookup) -> bool:
        """Returns whether it depends on the frame's variables, and so may differ next time."""
        try:
            return self._show(frame, lookup)
        except Unrepeatable as error:
            refuse(str(error), frame)

    def _show(self, frame: FrameType, lookup: Lookup) -> bool:
        reach, (scope, name, chain, is_called) = self._reach, lookup
        if is_called and name in self._conversions and name not in frame.f_globals:
            frame.f_globals[name], self._lent = self._conversions[name], (frame.f_globals, name)
            return True
        if scope is Scope.GLOBAL:
            self._show_global(frame, lookup)
        elif scope is Scope.IMPORT:
            with suppress(ImportError), self._for_real():
                module = importlib.import_module(name, frame.f_globals.get("__package__"))
                reach.use_constant(module, module.__name__, chain or ())
        elif scope is Scope.IDENTITY:
            if type(frame.f_locals.get(name)) is torch.SymBool:
                raise TypeError(f"{name} follows from a number that changes, and is tested with is")
            return True
        elif scope is Scope.LOCAL:
            if issubclass(type(value := frame.f_locals.get(name)), ModuleType):
                reach.use_constant(value, name, chain or ())
            return True
        elif name in _READ_ALL:
            for value in frame.f_locals.values():
                reach.use_all_attributes(value)
            return True
        elif name in (*_SPECIAL_BY_NAME, "format"):
            is_write = name in ("__setattr__", "__delattr__")
            for other in {name, *_names_in_strings(frame)}.difference(_READ_ALL):
                reach.use_name(Scope.ATTRIBUTE, other, None if is_write else ())
            return True
        else:
            reach.use_name(scope, name, chain)
        return False

    def _show_global(self, frame: FrameType, lookup: Lookup) -> None:
        namespace, (_, name, chain, _) = frame.f_globals, lookup
        if any(held is namespace and name == other for held, other in self._shadowed):
            return
        if name in namespace or name not in frame.f_builtins or chain is None:
            self._reach.use_global(namespace, name, chain)
        elif name in (*_BY_NAME, "vars", "isinstance", "print"):
            # Their arguments matter, which a trace function is not shown.
            own = {"isinstance": _isinstance, "print": self._print}
            namespace[name] = own.get(name) or self._watched(name)
            self._shadowed.append((namespace, name))
        else:
            self._reach.use_constant(frame.f_builtins[name], name, chain)

    def _print(self, *values: Any, **named: Any) -> None:
        (self.messages.print if self.is_following else print)(*values, **named)

    def _watched(self, builtin: str) -> Callable[..., Any]:
        def show(holder: Any, name: Any = "__dict__", *_: Any) -> None:
            is_asked = builtin in ("getattr", "hasattr") and isinstance(holder, FakeTensor)
            if is_asked and not hasattr(holder, name):
                self.missed_attributes.add(name)
            if name in _READ_ALL:
                self._reach.use_all_attributes(holder)
            else:
                self._reach.use_name(Scope.ATTRIBUTE, name, () if builtin == "getattr" else None)

        def watched(*arguments: Any) -> Any:
            if not arguments:
                return sys._getframe(1).f_locals
            if self.is_following:
                try:
                    self.unfollowed(show, *arguments)
                except Unrepeatable as error:
                    refuse(str(error), sys._getframe())
            return getattr(builtins, builtin)(*arguments)

        return watched


def writes_message(frame: FrameType | None) -> bool:
    """Whether the function, which has called this frame, is making a text that it cannot read."""
    while frame is not None and frame.f_trace is None:
        frame = frame.f_back
    return frame is not None and frame.f_lasti in offsets_of_messages(frame.f_code)


def refuse(what: str, frame: FrameType | None) -> NoReturn:
    raise Unrepeatable(f"{''.join(user_lines(frame, most=1)) or 'the function'} {what}") from None


def _role(frame: FrameType) -> _Role:
    module = str(frame.f_globals.get("__name__"))
    name = f"{module}.{frame.f_code.co_qualname}"
    if name in _ROLES:
        return _ROLES[name]
    if is_impure_name(name):
        return _Role.IMPURE
    if is_trusted(module) or name in _UNDERSTOOD:
        return _Role.TRUSTED
    return _Role.STANDARD if is_standard(module) else _Role.FOLLOWED


def _names_in_strings(frame: FrameType) -> list[str]:
    """Among its constants and variables: a string that is a name, or has a field like {0.name}."""
    texts = (x for x in (*frame.f_code.co_consts, *frame.f_locals.values()) if type(x) is str)
    return [name for text in texts for name in re.findall(r"(?:^|\.)(\w+)(?=$|[.:!}[])", text)]


def _fix_for_printing(symbol: Any) -> None:
    """Its text may be a cache's key, so that must be the number's. torch notes what is asked."""
    if isinstance(symbol, torch.SymFloat) or str(int(symbol)) != str(symbol):
        raise TypeError("a number that changes between calls is made into text")


def _isinstance(value: Any, kinds: Any) -> bool:
    """A symbol passes for the number that it stands for."""
    return isinstance(value, kinds) or isinstance(_NUMBERS.get(type(value), value), kinds)


def _type(*given: Any, **named: Any) -> Any:
    kind = type(*given, **named)
    return type(_NUMBERS[kind]) if kind in _NUMBERS else kind


def _float(*given: Any) -> Any:
    """`float`, but what a tensor or a symbol gives stays a symbol."""
    if _is_one_tensor(given):
        given = (given[0].item(),)
    is_symbol = len(given) == 1 and type(given[0]) in (torch.SymInt, torch.SymFloat)
    return torch.sym_float(given[0]) if is_symbol else float(*given)


def _int(is_of_sizes: Callable[[Any], bool], /, *given: Any, **named: Any) -> Any:
    """`int`, which fixes a size, and keeps any other symbol."""
    if _is_one_tensor(given):
        given = (given[0].item(),)
    if len(given) == 1 and type(given[0]) is torch.SymInt and not is_of_sizes(given[0]):
        return given[0]
    return int(*given, **named)


def _is_one_tensor(given: tuple[Any, ...]) -> bool:
    return len(given) == 1 and isinstance(given[0], torch.Tensor)
