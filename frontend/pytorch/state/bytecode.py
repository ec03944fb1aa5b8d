"""What each instruction of a function looks up, as far as its bytecode says."""

from __future__ import annotations

import dis
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class Scope(Enum):
    ATTRIBUTE = auto()
    GLOBAL = auto()
    CELL = auto()
    LOCAL = auto()  # only in a function that imports, as the variable may then hold a module
    IDENTITY = auto()  # a variable, as in `name is True`
    IMPORT = auto()  # the name is a module's, with a relative import's dots


class Step(NamedTuple):
    """An attribute, or a subscript by a constant."""

    is_item: bool
    key: Any


Chain = tuple[Step, ...]


class Lookup(NamedTuple):
    scope: Scope
    name: str
    # What is at once taken from the value, as in `name.a["b"]`. None where the name is assigned.
    chain: Chain | None
    is_called: bool = False  # of a global


@lru_cache(maxsize=4096)
def lookups_of(code: CodeType) -> dict[int, Lookup]:
    """By the offset at which a trace function meets the instruction."""
    instructions: list[dis.Instruction] = []
    offsets: list[list[int]] = [[]]
    for instruction in dis.get_instructions(code):
        offsets[-1].append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
            offsets.append([])
    imports = any(instruction.opname == "IMPORT_NAME" for instruction in instructions)
    found = ((n, _lookup(instructions, n, imports)) for n in range(len(instructions)))
    return {offset: lookup for n, lookup in found if lookup for offset in offsets[n]}


@lru_cache(maxsize=256)
def offsets_of_messages(code: CodeType) -> set[int]:
    """Of the fields of an f-string that only says why one of transformers' checks failed."""
    offsets, start = set(), None
    for instruction in dis.get_instructions(code):
        name, place = instruction.opname, instruction.positions or dis.Positions()
        if name == "LOAD_GLOBAL" and instruction.argval == "torch_compilable_check":
            start = place.lineno, place.col_offset
        elif start and (name.startswith("FORMAT_") or name == "CONVERT_VALUE"):
            offsets.add(instruction.offset)
        elif name.startswith("CALL") and start == (place.lineno, place.col_offset):
            start = None
    return offsets


def _lookup(instructions: Sequence[dis.Instruction], place: int, imports: bool) -> Lookup | None:
    opcode, opname, name = (getattr(instructions[place], x) for x in ("opcode", "opname", "argval"))
    if opname == "IMPORT_FROM":
        start = max(n for n in range(place) if instructions[n].opname == "IMPORT_NAME")
        module = "." * instructions[start - 2].argval + instructions[start].argval
        return Lookup(Scope.IMPORT, module, (Step(False, name),))
    if opname == "IS_OP" and type(instructions[place - 1].argval) is bool:
        loaded = instructions[place - 2]
        if "LOAD_FAST" in loaded.opname or loaded.opname == "LOAD_DEREF":
            return Lookup(Scope.IDENTITY, _last_variable(loaded.argval), ())
    if opname == "MATCH_CLASS":
        return Lookup(Scope.ATTRIBUTE, "__dict__", ())
    if opcode in dis.hasname and opname != "IMPORT_NAME":
        scope = Scope.ATTRIBUTE if opname.endswith(("ATTR", "METHOD")) else Scope.GLOBAL
    elif opname.endswith("DEREF"):
        scope = Scope.CELL
    elif imports and "LOAD_FAST" in opname:
        scope, name = Scope.LOCAL, _last_variable(name)
    else:
        return None
    chain = _chain(instructions[place + 1 :]) if "LOAD" in opname else None
    is_called = opname == "LOAD_GLOBAL" and not chain and bool((instructions[place].arg or 0) & 1)
    return Lookup(scope, name, chain, is_called)


def _last_variable(loaded: str | tuple[str, str]) -> str:
    """One instruction may load two."""
    return loaded if isinstance(loaded, str) else loaded[-1]


def _chain(following: Sequence[dis.Instruction]) -> Chain:
    if following[0].opname in _LOADS_ATTRIBUTE:
        return Step(False, following[0].argval), *_chain(following[1:])
    is_constant = following[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    # Python 3.14 spells a subscript as a binary op.
    if is_constant and (following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]"):
        return Step(True, following[0].argval), *_chain(following[2:])
    return ()
