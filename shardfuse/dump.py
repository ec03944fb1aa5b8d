"""`NVFUSER_DUMP` output: each dump is one titled block, written whole."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardfuse.errors import OptionError
from shardfuse.options import GLOBAL_DUMPS, Options

Write = Callable[[str], None]

_begun: set[Path] = set()


def write_to_stdout(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


@dataclass(frozen=True)
class Dumper:
    names: frozenset[str] = frozenset()
    rank: int = 0
    write: Write = write_to_stdout

    @staticmethod
    def chosen(options: Options, rank: int, size: int, write: Write) -> Dumper:
        """What the flags ask of this rank. In one stream, what all ranks share is written once."""
        spans = options.dump_ranks or (range(size),)
        if (first := min(span.start for span in spans)) >= size:
            raise OptionError(
                f"SHARDFUSE_DUMP_RANKS starts at rank {first}, but the job has {size} rank(s); "
                "name ranks that it has"
            )
        if not any(rank in span for span in spans):
            return NO_DUMPS
        if options.dump_dir is not None:
            return Dumper(
                options.dumps, rank, partial(_append, options.dump_dir / f"rank{rank}.txt")
            )
        names = options.dumps if rank == first else options.dumps.difference(GLOBAL_DUMPS)
        return Dumper(names, rank, write)

    def __call__(self, name: str, render: Callable[[], str]) -> None:
        if name in self.names:
            self.write(f"===== {name} (rank {self.rank}) =====\n{render().rstrip()}\n\n")

    @contextmanager
    def lines(self, name: str) -> Iterator[Write | None]:
        """Gathers lines into one block. Gives None if that dump is off."""
        gathered: list[str] = []
        try:
            yield gathered.append if name in self.names else None
        finally:
            self(name, lambda: "\n".join(gathered))


NO_DUMPS = Dumper()


def _append(path: Path, text: str) -> None:
    """A run replaces the file of the run before."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if path in _begun else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise OptionError(
            f"SHARDFUSE_DUMP_DIR: cannot write {path} ({error}); name a folder of your own"
        ) from error
    _begun.add(path)
