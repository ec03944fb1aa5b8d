"""Rolls a Fusion back."""

from typing import Self

from shardfuse.ir.graph.fusion import Fusion


class StatementGuard:
    """On exit, removes what this Fusion made inside, whatever others in its container did.

    The cost follows what is removed. Guards nest, and what an inner one keeps, an outer one can
    still remove.
    """

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._is_kept = False

    def __enter__(self) -> Self:
        self._outer = self._fusion.journal
        self._journal = self._fusion.journal = [] if self._outer is None else self._outer
        self._start = len(self._journal)
        return self

    def keep(self) -> None:
        self._is_kept = True

    def __exit__(self, *error: object) -> None:
        while not self._is_kept and len(self._journal) > self._start:
            self._journal.pop()()
            self._fusion.container.revision += 1
        self._fusion.journal = self._outer
