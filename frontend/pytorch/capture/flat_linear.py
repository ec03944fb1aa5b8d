"""Under torch.func, torch 2.11 fails where `linear` flattens an operand of symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shardfuse.frontend.pytorch.torch_private import is_in_functorch_transform


class FlatLinear(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_transformed = function is F.linear and is_in_functorch_transform()
        if not is_transformed or not args or args[0].ndim <= 2:
            return function(*args, **kwargs or {})
        rows, *others = args
        flat = function(rows.flatten(0, -2), *others, **kwargs or {})
        return flat.view(*rows.shape[:-1], *flat.shape[1:])
