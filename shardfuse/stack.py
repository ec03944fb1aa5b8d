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
