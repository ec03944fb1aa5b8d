"""Loaded kernels, one for each distinct source."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

from shardfuse.codegen.printing.printer import Source
from shardfuse.progress import progress

Function = TypeVar("Function")


class Modules(Generic[Function]):
    def __init__(self, build: Callable[[str], Path], load: Callable[[Path, str], Function]) -> None:
        self._build = build
        self._load = load
        self._loaded: dict[str, Function] = {}

    def functions(self, sources: Iterable[Source]) -> list[Function]:
        """The entry of each source. New ones compile side by side."""
        sources = list(sources)
        missing = {
            source.text: source.entry for source in sources if source.text not in self._loaded
        }
        if missing:
            with progress("compiling") as show, ThreadPoolExecutor(os.cpu_count()) as pool:
                paths = pool.map(self._build, missing)
                for number, (text, entry) in enumerate(missing.items(), 1):
                    show(f"compiling kernel {number} of {len(missing)}")
                    self._loaded[text] = self._load(next(paths), entry)
        return [self._loaded[source.text] for source in sources]
