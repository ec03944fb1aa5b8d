"""transformers renames, stacks and reorders some weights between a model's files and the model."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.files.weight_files import DTYPES, Stored
from shardfuse.multidevice.resharding.regions import Region

# A converter, and the tensors that it takes, each with the pattern that it matched.
_Group = tuple[Any, list[tuple[str, Stored]]]


@dataclass(frozen=True)
class Converted:
    """A tensor that is made of stored ones. It goes by the name of the first."""

    first: Stored
    shape: tuple[int, ...]
    read: Callable[[Region], torch.Tensor] = field(repr=False)

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def type_name(self) -> str:
        return self.first.type_name

    def __str__(self) -> str:
        return f"what transformers makes of {self.first}"

    def chunks(self, region: Region | None = None) -> Iterator[torch.Tensor]:
        yield torch.atleast_1d(self.read(region or _whole(self.shape)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Converted:
        """`stack` and `cat`, which read nothing yet."""
        pieces, dim = args[0], (kwargs or {}).get("dim", 0)
        shape = function([torch.empty(x.shape, device="meta") for x in pieces], dim).shape
        read = partial(_read_joined, pieces, tuple(shape), dim % len(shape))
        return Converted(pieces[0].first, tuple(shape), read)


Source = Stored | Converted


def as_the_model_has_them(module: nn.Module, stored: Mapping[str, Stored]) -> Mapping[str, Source]:
    """What transformers has no place for keeps its name."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return stored
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, state = get_model_conversion_mapping(module), module.state_dict(keep_vars=True)
    renamings = [x for x in transforms if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, loading.WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    found: list[tuple[str, Source]] = []
    groups: dict[str, _Group] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, module.base_model_prefix, state
        )
        if name in state and pattern is not None:
            groups.setdefault(name, (by_pattern[pattern], []))[1].append((pattern, stored[key]))
        else:
            is_renamed = name in state and name.partition(".")[2] != key
            found.append((name if is_renamed else key, stored[key]))
    for name, group in groups.items():
        joins = (loading.MergeModulelist, loading.Concatenate)
        only_joins = all(type(step) in joins for step in group[0].operations)
        found += _outcome(module, name, group, only_joins).items()
    return _unique(found)


def _outcome(module: Any, name: str, group: _Group, only_joins: bool) -> dict[str, Converted]:
    """Unless the converter only joins tensors, a rank must read them whole to make its part."""
    converter, taken = group
    first = taken[0][1]
    if odd := [x for _, x in taken if x.type_name != first.type_name or x.type_name not in DTYPES]:
        raise InputError(
            f"{odd[0]} is {odd[0].type_name}, and cannot become part of {name}; load a checkpoint "
            "that is not quantized"
        )

    def convert(stand_in: Callable[[Stored], Any]) -> dict[str, Any]:
        own = copy.deepcopy(converter)
        for pattern, source in taken:
            own.add_tensor(name, source.name, pattern, stand_in(source))
        made = own.convert(name, model=module, config=module.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in made.items()}

    def read(key: str, region: Region) -> torch.Tensor:
        whole: torch.Tensor = convert(lambda x: _read(x, _whole(x.shape)))[key]
        return whole[region.index(whole.device)]

    try:
        if only_joins:
            return convert(lambda x: Converted(x, x.shape, partial(_read, x)))
        shaped = convert(lambda x: torch.empty(x.shape, dtype=DTYPES[x.type_name], device="meta"))
    except (RuntimeError, ValueError, LookupError) as error:
        raise InputError(
            f"transformers cannot make {name} from {first} and its like ({error}); build the "
            "model from that file's configuration"
        ) from error
    return {key: Converted(first, tuple(x.shape), partial(read, key)) for key, x in shaped.items()}


def _unique(found: Sequence[tuple[str, Source]]) -> dict[str, Source]:
    by_name: dict[str, Source] = {}
    for name, source in found:
        if by_name.setdefault(name, source) is not source:
            raise InputError(f"{by_name[name]} and {source} are both {name}; keep one of them")
    return by_name


def _whole(shape: Sequence[int]) -> Region:
    return Region(tuple((range(length),) for length in shape))


def _read(source: Stored, region: Region) -> torch.Tensor:
    if not region.count:
        return torch.empty(region.shape, dtype=DTYPES[source.type_name])
    return torch.cat(list(source.chunks(region))).view(region.shape)


def _read_joined(
    pieces: Sequence[Converted], shape: Sequence[int], axis: int, region: Region
) -> torch.Tensor:
    is_stack, whole, parts, start = len(pieces[0].shape) < len(shape), _whole(shape).axes, [], 0
    for piece in pieces:
        span = range(start, start := start + (1 if is_stack else piece.shape[axis]))
        own = region.part_of(Region((*whole[:axis], (span,), *whole[axis + 1 :])))
        if own.count:
            inner = Region(own.axes[:axis] + own.axes[axis + is_stack :])
            parts.append(piece.read(inner).view(own.shape))
    return torch.cat(parts, axis)
