"""The owner of a Fusion's names."""

from __future__ import annotations

from collections import defaultdict


class IrContainer:
    """Numbers the statements of the Fusions that share it, so that names agree in every dump."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, int] = defaultdict(int)
        # Rises with every edit, so that a plan can tell that its definition has changed.
        self.revision = 0

    def next_number(self, kind: str) -> int:
        self.revision += 1
        self._counts[kind] = (number := self._counts[kind]) + 1
        return number

    def next_numbers(self, kind: str, count: int) -> range:
        self._counts[kind] = (first := self._counts[kind]) + count
        return range(first, first + count)

    def reserve(self, kind: str, number: int) -> None:
        """Marks a number that came from elsewhere as taken."""
        self._counts[kind] = max(self._counts[kind], number + 1)

    def fork(self) -> IrContainer:
        """A container that numbers on from here, leaving this one's next names as they are."""
        forked = IrContainer()
        forked._counts = self._counts.copy()
        return forked
