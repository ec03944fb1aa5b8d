"""Lets a capture go on where the function needs a tensor's values. The graph breaks there.

A capture has no values, so it is given those that the call has read so far, and guesses the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfuse.frontend.pytorch.graph.breaks import Break, Breaking, Reading
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, CaptureError, Node, Value, name_of
from shardfuse.frontend.pytorch.graph.symbols import Symbols
from shardfuse.frontend.pytorch.state.access import can_be_symbol
from shardfuse.frontend.pytorch.torch_private import disable_current_modes

aten = torch.ops.aten
MAX_BREAKS, MAX_NUMBERS_READ = 256, 256
# A loop may never end on guesses, so a capture makes this many, or as many as it has readings.
_GUESSES = 16


class Readings:
    def __init__(self, breaking: Breaking, symbols: Symbols) -> None:
        self.breaks: list[Break] = []
        self._given, self._likely, self._reads_symbols = breaking
        self._symbols = symbols
        self._latest: dict[tuple[str, torch.dtype, int], Reading] = {}
        self._found: dict[Value, Tensor] = {}  # by mask

    @property
    def has_guessed(self) -> bool:
        return len(self.breaks) > len(self._given)

    def read(self, tensor: Tensor) -> list[Any]:
        """Its elements, in order."""
        recording, place = RECORDING.get(), len(self.breaks)
        source, count = recording.line(), int(tensor.numel())
        if count > MAX_NUMBERS_READ or place == MAX_BREAKS:
            raise CaptureError(
                f"{source} reads more than {MAX_NUMBERS_READ} numbers, or comes after "
                f"{MAX_BREAKS} other breaks"
            )
        known = max(len(self._given), len(self._likely))
        if place == known + max(known, _GUESSES):
            raise CaptureError(f"{source} needs values that earlier breaks decide")
        key = (source, tensor.dtype, count)
        reading = self._given[place] if place < len(self._given) else self._guess(place, key)
        self._latest[key] = reading
        is_symbol = tuple(self._reads_symbols and can_be_symbol(x) for x in reading)
        self.breaks.append(Break(recording.value(tensor), source, reading, is_symbol))
        with disable_current_modes():
            pairs = zip(reading, is_symbol, strict=True)
            return [self._symbols.read(x, source) if varies else x for x, varies in pairs]

    def _guess(self, place: int, key: tuple[str, torch.dtype, int]) -> Reading:
        _, dtype, count = key
        for at in self._likely[place : place + 1]:
            if (at.source, at.value.dtype, len(at.reading)) == key:
                return at.reading
        if dtype is torch.bool:  # most branches on a tensor lead to an error, or another rare case
            return (False,) * count
        number = 1.5 + 0j if dtype.is_complex else 1.5 if dtype.is_floating_point else 2
        return self._latest.get(key, (number,) * count)

    def nested(self, tensor: Tensor) -> Any:
        """As `tolist` gives them."""
        elements = iter(self.read(tensor))

        def take(shape: Sequence[int]) -> Any:
            return [take(shape[1:]) for _ in range(shape[0])] if shape else next(elements)

        return take(tensor.shape)

    def spelled(self, op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        """An op that needs values, as a break and ops that need none. Else NotImplemented."""
        spell = _SPELLINGS.get(name_of(op))
        return NotImplemented if spell is None else spell(self, *arguments, **named)

    def places(self, mask: Tensor) -> Tensor:
        """Of the elements that are set, in the flattened mask."""
        if (value := RECORDING.get().value(mask)) not in self._found:
            is_set = mask.reshape(-1).to(torch.bool)
            (count,) = self.read(is_set.sum())
            # The others add 0 to a neighbour's slot, where one spare slot would be contended for.
            own = torch.arange(is_set.shape[0], device=mask.device) * is_set
            slots = own.new_zeros(count + 1).scatter_add(0, is_set.cumsum(0), own)
            self._found[value] = slots[1:]
        return self._found[value]

    def knows_masks(self, indices: Sequence[Tensor | None]) -> bool:
        """Whether there are some, and all were counted before, as a backward's were."""
        masks = [RECORDING.get().value(x) for x in indices if _is_mask(x)]
        return bool(masks) and all(mask in self._found for mask in masks)

    def without_masks(self, x: Tensor, indices: Sequence[Any]) -> list[Tensor | None]:
        plain: list[Tensor | None] = []
        for index in indices:
            if _is_mask(index) and index.shape != x.shape[len(plain) : len(plain) + index.ndim]:
                raise IndexError(f"a mask of {index.shape} does not fit a tensor of {x.shape}")
            plain += _unraveled(self.places(index), index.shape) if _is_mask(index) else [index]
        return plain


def is_never_true(nodes: Sequence[Node], value: Value) -> bool:
    """Whether it is `rand() < 0`, as a layer with no chance of being dropped asks."""
    makers = {result: node for node in nodes[-8:] for result in node.results}
    if (test := makers.get(value)) is None or test.op is not aten.lt.Scalar:
        return False
    drawn, chance = test.arguments
    while drawn in makers and makers[drawn].name == "detach":
        drawn = makers[drawn].arguments[0]
    is_zero = isinstance(chance, int | float) and chance <= 0
    return is_zero and drawn in makers and makers[drawn].name == "rand"


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _unraveled(places: Tensor, shape: Sequence[int]) -> list[Tensor]:
    columns = []
    for size in shape[:0:-1]:
        places, column = places // max(size, 1), places % max(size, 1)
        columns.append(column)
    return [places, *reversed(columns)][: len(shape)]


def _nonzero(readings: Readings, x: Tensor) -> Tensor:
    columns = _unraveled(places := readings.places(x), x.shape)
    return torch.stack(columns, 1) if columns else places.new_empty(places.shape[0], 0)


def _masked_select(readings: Readings, x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[readings.places(mask)]


def _repeat_interleave(readings: Readings, repeats: Tensor, output_size: None = None) -> Any:
    return aten.repeat_interleave.Tensor(repeats, output_size=repeats.sum().item())


def _bincount(readings: Readings, x: Tensor, weights: Any = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.is_floating_point() or not x.numel() or weights is not None:
        return NotImplemented
    x = x.long()
    (length,) = readings.read((x.max() + 1).clamp(min=minlength))
    return x.new_zeros(length).scatter_add(0, x, torch.ones_like(x))


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": lambda readings, x: readings.read(x)[0],
    "equal": lambda readings, a, b: a.shape == b.shape and readings.read((a == b).all())[0],
    "allclose": lambda readings, *given: readings.read(torch.isclose(*given).all())[0],
    "nonzero": _nonzero,
    "index": lambda readings, x, indices: aten.index(x, readings.without_masks(x, indices)),
    "masked_select": _masked_select,
    "repeat_interleave": _repeat_interleave,
    "bincount": _bincount,
}
