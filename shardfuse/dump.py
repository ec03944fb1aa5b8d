"""`NVFUSER_DUMP` output: each dump is one titled block, written whole."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


def write_to_stdout(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


@dataclass(frozen=True)
class Dumper:
    names: frozenset[str]
    rank: int
    write: Callable[[str], None]

    def __call__(self, name: str, render: Callable[[], str]) -> None:
        if name in self.names:
            self.write(f"===== {name} (rank {self.rank}) =====\n{render().rstrip()}\n\n")

    @contextmanager
    def lines(self, name: str) -> Iterator[Callable[[str], None] | None]:
        """Gathers lines into one block. Gives None if that dump is off."""
        gathered: list[str] = []
        try:
            yield gathered.append if name in self.names else None
        finally:
            self(name, lambda: "\n".join(gathered))
