"""Works out what an op returns only once for each form of its operands.

A model's layers repeat the same ops on the same shapes. torch has a cache for that too, but it
builds each result from its symbolic sizes again, which is most of the time of a capture.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from shardfuse.frontend.pytorch.torch_private import another_fake
from shardfuse.frontend.pytorch.torch_symbolic import remembering
from shardfuse.runtime.torch_private import FakeTensor

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (
    *(int, float, bool, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class _NoForm(Exception):
    """More than its form may bear on the result, as for a fake tensor whose value is known."""


class Precedents:
    """For ops that update nothing. A result shares its storage with the earlier ones like it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def run(self, op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if op.namespace not in ("aten", "prims"):  # a user's shape function may read anything
            return op(*arguments, **named)
        try:
            settings = torch.get_default_dtype(), torch.is_inference_mode_enabled()
            key = op, settings, tuple(named), _form([*arguments, *named.values()])
        except _NoForm:
            return op(*arguments, **named)
        if key in self._results:
            return _another(self._results[key])
        result = op(*arguments, **named)
        if all(map(_has_form, result if isinstance(result, list | tuple) else [result])):
            self._results[key] = _another(result)  # the function may reshape its own in place
        return result


def _has_form(tensor: Any) -> bool:
    return type(tensor) is FakeTensor and tensor.constant is None and not tensor.is_sparse


def _form(given: Any) -> Any:
    if (kind := type(given)) in _PLAIN:
        return kind, given
    if kind in _SYMBOLS:
        return given.node.expr
    if isinstance(given, list | tuple):
        return tuple(map(_form, given))
    if not _has_form(given):
        raise _NoForm
    # torch makes its results' sizes afresh, and this is the first place to meet them.
    sizes = (*given.shape, *given.stride(), given.storage_offset())
    flags = given.dtype, given.fake_device, given.is_conj(), given.is_neg()
    return flags, tuple(
        [size if type(size) is int else remembering(size.node).expr for size in sizes]
    )


def _another(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(another_fake, result))
    return another_fake(result)
