"""`recompute=`: activation checkpointing of submodules, with no change to the model."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_submodules(module: nn.Module, patterns: str | Sequence[str]) -> None:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    for name, submodule in module.named_modules():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            vars(submodule)["forward"] = partial(checkpoint, submodule.forward, use_reentrant=False)
