"""The strides that a ShardedTensor would have on one device, whatever its shard's are.

They decide whether `reshape` and `contiguous` copy, and so what a later update reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def span(self) -> range:
        """The part of its storage that it lies in, in bytes."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        end = self.offset if 0 in self.shape else self.offset + last + 1
        return range(self.offset * self.dtype.itemsize, end * self.dtype.itemsize)

    @property
    def repeated_axes(self) -> list[int]:
        """Those that `expand` made."""
        return [n for n, size in enumerate(self.shape) if size > 1 and not self.strides[n]]

    @property
    def is_dense(self) -> bool:
        return not self.repeated_axes and len(self.span) == self.meta().nbytes

    def meta(self) -> torch.Tensor:
        storage = torch.empty(
            self.span.stop // self.dtype.itemsize, dtype=self.dtype, device="meta"
        )
        return storage.as_strided(self.shape, self.strides, self.offset)


def strides_like(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Those of its clone, or None for contiguous ones."""
    return None if tensor.is_contiguous() else torch.empty_like(Geometry.of(tensor).meta()).stride()


def result_strides(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """For each tensor that the op returns. It is empty if torch cannot tell without data."""
    described = _rebuilt((arguments, tuple(named.values())), tuple, _described)
    return _result_strides(op, described, tuple(named))


@lru_cache(maxsize=1 << 12)
def _result_strides(op: Any, described: Any, names: tuple[str, ...]) -> list[Any]:
    try:
        arguments, values = _rebuilt(described, list, _stand_in)
        result = op(*arguments, **dict(zip(names, values, strict=True)))
    except Exception:  # shape functions raise all kinds, and the op itself will say what is wrong
        return []
    results = result if isinstance(result, list | tuple) else [result]
    return [x.stride() for x in results if isinstance(x, torch.Tensor)]


def _rebuilt(given: Any, container: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(given, list | tuple) and not isinstance(given, Geometry):
        return container(_rebuilt(x, container, change) for x in given)
    return change(given)


def _described(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return Geometry.of(argument)._replace(offset=0)
    if isinstance(argument, torch.device):
        return torch.device("meta")
    return 0.5 if isinstance(argument, float) else argument  # a rate changes at each step


def _stand_in(argument: Any) -> Any:
    return argument.meta() if isinstance(argument, Geometry) else argument
