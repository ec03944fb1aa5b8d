"""Finds the user's own lines on a stack, for errors and reports to name."""

import sys
from functools import cache
from types import FrameType

_LIBRARIES = ("shardfuse", "torch", "contextlib", "runpy", "threading")


@cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def user_lines(frame: FrameType | None, most: int) -> list[str]:
    """The innermost first."""
    lines: list[str] = []
    while frame is not None and len(lines) < most:
        if not _is_library(str(frame.f_globals.get("__name__"))):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return lines


def calling_line() -> str:
    return "".join(user_lines(sys._getframe(1), most=1)) or "<unknown>:0"


class Line(str):
    """A user's line that also knows the submodule which ran it. Layers' lines are still equal."""

    module: str


def in_module(text: str, module: str) -> str:
    if not module:
        return text
    (line := Line(text)).module = module
    return line


def module_of(source: str) -> str:
    return source.module if isinstance(source, Line) else ""


def with_note(source: str, note: str) -> str:
    return in_module(source + note, module_of(source))
