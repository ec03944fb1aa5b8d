"""Waiting for all ranks, at a cost to each that does not grow with their number."""

import torch.distributed as dist


class RollCall:
    """Each rank signs once. The key `complete` appears when all have."""

    def __init__(self, store: dist.Store, name: str, size: int) -> None:
        self.keys = [f"{name}/{key}" for key in ("signed", "count", "complete")]
        self._signed, self._count, self.complete = self.keys
        self._store = store
        self._size = size

    def sign(self, rank: int) -> None:
        append(self._store, self._signed, f"{rank} ")
        if self._store.add(self._count, 1) == self._size:
            self._store.set(self.complete, "")

    def absent(self) -> list[int]:
        signed = set(map(int, peek(self._store, self._signed).split()))
        return [rank for rank in range(self._size) if rank not in signed]


def peek(store: dist.Store, key: str) -> bytes:
    """A key's value, without waiting for one. A key that is missing is made empty."""
    return store.compare_set(key, "", "")


def append(store: dist.Store, key: str, text: str) -> None:
    store.append(key, text)  # type: ignore[attr-defined]  # torch's stubs lack it
