"""One self-erasing line on the terminal, while a first call plans and compiles."""

import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardfuse.options import is_first_rank

# Seconds. Work that ends sooner shows nothing.
DELAY = 0.3


class _Line:
    """Shows the innermost of the texts. Its thread lives only while there is one."""

    def __init__(self) -> None:
        self._texts: dict[object, str] = {}
        self._changed = threading.Condition()
        self._has_thread = self._is_shown = False

    def set(self, key: object, text: str) -> None:
        with self._changed:
            self._texts[key] = text
            if self._is_shown:
                self._draw()
            if not self._has_thread:
                self._has_thread = True
                threading.Timer(DELAY, self._appear).start()

    def remove(self, key: object) -> None:
        with self._changed:
            del self._texts[key]
            if self._is_shown:
                self._draw()

    def _appear(self) -> None:
        with self._changed:
            self._has_thread = False
            if self._texts:
                self._draw()

    def _draw(self) -> None:
        self._is_shown = bool(self._texts)
        text = f"shardfuse: {next(reversed(self._texts.values()))}..." if self._texts else ""
        os.write(2, f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}\r".encode())


_LINE = _Line()


@contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Shows `text` on the terminal of rank 0, if the block is slow. It gives a way to change it."""
    if not (sys.stderr and sys.stderr.isatty() and is_first_rank()):
        yield lambda text: None
        return
    key = object()
    _LINE.set(key, text)
    try:
        yield lambda text: _LINE.set(key, text)
    finally:
        _LINE.remove(key)
