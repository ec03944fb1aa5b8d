"""Makes a parallelized module work with the libraries that train and save models."""

from __future__ import annotations

from functools import partial

from torch import nn

from shardfuse.frontend.pytorch.api.export import save_pretrained


def integrate(module: nn.Module) -> None:
    if hasattr(type(module), "save_pretrained"):
        vars(module)["save_pretrained"] = partial(save_pretrained, module)
