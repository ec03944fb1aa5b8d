"""The bounded cache in which each stage keeps what it has made for earlier calls."""

from collections.abc import Callable, Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Cache(dict[Key, Value]):
    """Evicts the oldest entry. A hit is a plain dict's: it is fast, and changes nothing.

    Ranks that add the same entries therefore evict the same ones, whatever else each looks up.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def put(self, key: Key, value: Value) -> list[Value]:
        """Returns what it evicted."""
        self[key] = value
        return [self.pop(next(iter(self)))] if len(self) > self.limit else []

    def refresh(self, key: Key, make: Callable[[], Value]) -> Value:
        """Finds or makes an entry, which becomes the newest: the least recently used goes first."""
        self.put(key, value := self.pop(key) if key in self else make())
        return value
