"""The settings of torch's that change what every function does."""

from typing import Any, NamedTuple

import torch

from shardfuse.runtime.torch_private import is_autocasting


class Settings(NamedTuple):
    grad_mode: bool
    default_dtype: torch.dtype
    autocast: Any


def torch_settings() -> Settings:
    autocast = is_autocasting() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    return Settings(torch.is_grad_enabled(), torch.get_default_dtype(), autocast)
