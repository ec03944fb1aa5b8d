"""Makes a parallelized module work with the libraries that train and save models."""

from __future__ import annotations

from functools import partial

from torch import nn

from shardfuse.frontend.pytorch.api.export import save_pretrained
from shardfuse.frontend.pytorch.api.integrations import adapters


def integrate(module: nn.Module) -> None:
    parts = [module, *adapters.parallelize_base(module)]
    for part in parts:
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = partial(save_pretrained, part)
    adapters.integrate(module)
