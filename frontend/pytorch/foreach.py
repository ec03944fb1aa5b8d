"""torch's `_foreach_` ops, as one plain op for each tensor of their lists."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

_RENAMED = {"norm": "linalg_vector_norm", "minimum": "clamp_max", "maximum": "clamp_min"}


def is_foreach(op: Any) -> bool:
    return bool(op.__name__.startswith("_foreach_"))


def one_at_a_time(op: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    stem = name.removesuffix("_")
    plain = getattr(torch.ops.aten, _RENAMED.get(stem, stem) + name[len(stem) :])
    results = []
    for place in range(max(len(x) for x in arguments if isinstance(x, list | tuple))):
        own = [x[place] if isinstance(x, list | tuple) else x for x in arguments]
        scale = {"value": own.pop()} if stem in ("addcmul", "addcdiv") and own[3:] else {}
        results.append(plain(*own, **named, **scale))
    return results if name == stem else None
