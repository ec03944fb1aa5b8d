"""Works out what an op returns only once for each form of its operands.

A model's layers repeat the same ops on the same shapes. torch has a cache for that too, but it
builds each result from its symbolic sizes again, which is most of the time of a capture.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import Value
from shardfuse.frontend.pytorch.graph.symbols import Symbols
from shardfuse.frontend.pytorch.torch_private import another_fake
from shardfuse.frontend.pytorch.torch_symbolic import remembering
from shardfuse.runtime.torch_private import FakeTensor

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = {
    *(int, float, bool, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}


class _NoForm(Exception):
    """More than its form may bear on the result, as for a fake tensor whose value is known."""


class Precedents:
    """For ops that update nothing. A result shares its storage with the earlier ones like it."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._results: dict[Hashable, Any] = {}
        # One Value stands for each form. Holding a tensor keeps its id from being used again.
        self._forms: dict[Hashable, Value] = {}
        self._forms_by_id: dict[int, tuple[torch.Tensor, Value]] = {}

    def run(self, op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if (key := self._key_of_call(op, arguments, named)) in self._results:
            return self._another(self._results[key])
        result = op(*arguments, **named)
        made = result if isinstance(result, list | tuple) else [result]
        if key is not None and all(map(_has_form, made)):
            self._results[key] = self._another(result)  # the function may reshape its own in place
        return result

    def find(self, op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """What `run` would return, if it need not run the op; or else None."""
        earlier = self._results.get(self._key_of_call(op, arguments, named))
        return None if earlier is None else self._another(earlier)

    def value_like(self, tensor: torch.Tensor) -> Value:
        if (known := self._forms_by_id.get(id(tensor))) is not None:
            return Value(known[1].shape, known[1].dtype)
        model = self._form(tensor) if _has_form(tensor) else self._first_like(tensor)
        return Value(model.shape, model.dtype)

    def forget(self, tensor: torch.Tensor) -> None:
        """For one that has been reshaped in place."""
        self._forms_by_id.pop(id(tensor), None)

    def _key_of_call(self, op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if op.namespace not in ("aten", "prims"):  # a user's shape function may read anything
            return None
        settings = torch.get_default_dtype(), torch.is_inference_mode_enabled()
        try:
            return id(op), settings, *named, *map(self._key, (*arguments, *named.values()))
        except _NoForm:
            return None

    def _key(self, given: Any) -> Any:
        if (known := self._forms_by_id.get(id(given))) is not None:
            return known[1]
        if (kind := type(given)) in _PLAIN:
            return kind, given
        if kind in _SYMBOLS:
            return given.node.expr
        if isinstance(given, list | tuple):
            return tuple(map(self._key, given))
        if _has_form(given):
            return self._form(given)
        raise _NoForm

    def _form(self, tensor: Any) -> Value:
        if id(tensor) not in self._forms_by_id:
            # torch makes its results' sizes afresh, and this is the first place to meet them.
            sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
            formulas = (x if type(x) is int else remembering(x.node).expr for x in sizes)
            kind = tensor.dtype, tensor.fake_device, tensor.is_conj(), tensor.is_neg()
            if (key := (kind, *formulas)) not in self._forms:
                self._forms[key] = self._first_like(tensor)
            self._forms_by_id[id(tensor)] = tensor, self._forms[key]
        return self._forms_by_id[id(tensor)][1]

    def _first_like(self, tensor: torch.Tensor) -> Value:
        self._symbols.fix_if_tangled(shape := tuple(tensor.shape))
        return Value(shape, tensor.dtype)

    def _another(self, result: Any) -> Any:
        if type(result) is not FakeTensor:
            return type(result)(map(self._another, result))
        made = another_fake(result)
        self._forms_by_id[id(made)] = made, self._form(result)
        return made


def _has_form(tensor: Any) -> bool:
    return type(tensor) is FakeTensor and tensor.constant is None and not tensor.is_sparse
