"""Slow work of a first call: shown as one self-erasing line, and never taken for a stall."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardfuse.options import shows_progress

# Seconds. Work that ends sooner shows nothing.
DELAY = 0.3


class _Line:
    """Shows the innermost of the texts."""

    def __init__(self) -> None:
        self._texts: dict[object, str] = {}
        self._lock = threading.RLock()
        self._is_due = self._is_shown = False

    def innermost(self) -> str | None:
        with self._lock:
            return next(reversed(self._texts.values()), None)

    def set(self, key: object, text: str) -> None:
        with self._lock:
            self._texts[key] = text
            if self._is_shown:
                self._draw()
            elif not self._is_due and shows_progress(os.isatty(2)):
                self._is_due = True
                timer = threading.Timer(DELAY, self._appear)
                timer.daemon = True
                timer.start()

    def remove(self, key: object) -> None:
        with self._lock:
            del self._texts[key]
            if self._is_shown:
                self._draw()

    def _appear(self) -> None:
        with self._lock:
            self._is_due = False
            if self._texts:
                self._draw()

    def _draw(self) -> None:
        self._is_shown = bool(self._texts)
        text = f"shardfuse: {self.innermost()}..." if self._is_shown else ""
        os.write(2, f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}\r".encode())


_LINE = _Line()


def current_work() -> str | None:
    return _LINE.innermost()


@contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Shows `text` on the terminal of rank 0, if the block is slow. It gives a way to change it."""
    key = object()
    _LINE.set(key, text)
    try:
        yield lambda text: _LINE.set(key, text)
    finally:
        _LINE.remove(key)
