"""Makes a parallelized module work with the libraries that train and save models."""

from __future__ import annotations

from functools import partial

from torch import nn

from shardfuse.frontend.pytorch.api.integrations import accelerator, adapters, trainer
from shardfuse.frontend.pytorch.api.integrations.patching import patch_when_imported
from shardfuse.frontend.pytorch.files.export import save_pretrained


def integrate(module: nn.Module) -> None:
    for part in (module, *adapters.parallelize_base(module)):
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = partial(save_pretrained, part)
    adapters.integrate(module)
    patch_when_imported("accelerate.accelerator", "Accelerator", accelerator.METHODS)
    patch_when_imported("transformers.trainer", "Trainer", trainer.METHODS)
