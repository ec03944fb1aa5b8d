"""A `_foreach_` op as one plain op for each row: the entries at one place of its lists."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardfuse.frontend.pytorch.torch_private import schema_of

_RENAMED = {"norm": "linalg_vector_norm", "minimum": "clamp_max", "maximum": "clamp_min"}


def is_foreach(op: Any) -> bool:
    return bool(op.__name__.startswith("_foreach_"))


def one_at_a_time(op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    count = max(len(x) for x in arguments if isinstance(x, list | tuple))
    results = [on_row(op, arguments, named, place) for place in range(count)]
    return None if schema_of(op).is_mutable else results


def stem_of(op: Any) -> str:
    return str(op.overloadpacket.__name__).removeprefix("_foreach_").removesuffix("_")


def on_row(op: Any, arguments: Sequence[Any], named: Mapping[str, Any], place: int) -> Any:
    stem, suffix = stem_of(op), "_" * op.overloadpacket.__name__.endswith("_")
    own, options = [x[place] if isinstance(x, list | tuple) else x for x in arguments], dict(named)
    if stem in ("addcmul", "addcdiv") and own[3:]:
        value = own.pop()
        options["value"] = value[place].item() if isinstance(value, torch.Tensor) else value
    elif stem == "norm" and own[2:]:
        options["dtype"] = own.pop()
    return getattr(torch.ops.aten, _RENAMED.get(stem, stem) + suffix)(*own, **options)
