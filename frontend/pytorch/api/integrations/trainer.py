"""transformers' `Trainer` saves from one rank, and a parallelized model needs them all."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.api.integrations.accelerator import check_setup
from shardfuse.frontend.pytorch.api.integrations.patching import Methods, Stock
from shardfuse.frontend.pytorch.api.integrations.states import gathered, giving, is_sharded
from shardfuse.launch.communicator import Communicator


def _init(stock: Stock, trainer: Any, *arguments: Any, **named: Any) -> None:
    stock(*arguments, **named)
    if is_sharded(trainer.model):
        check_setup(trainer.accelerator)
        job = Communicator.instance()
        if trainer.args.save_on_each_node and job.local_size() < job.size():
            raise OptionError(
                "rank 0 alone writes a parallelized model, so save_on_each_node would leave the "
                "other hosts with no weights; drop it, and save to a file system that they share"
            )


def _save_model(stock: Stock, trainer: Any, *arguments: Any, **named: Any) -> None:
    model, saves = trainer.model, trainer.args.should_save
    if is_sharded(model) and not _has_own_format(model):
        with giving(model, gathered(model.state_dict(), saves)):
            stock(*arguments, **named)
        return
    if is_sharded(model) and not saves:
        folder = arguments[0] if arguments else named.get("output_dir")
        model.save_pretrained(trainer.args.output_dir if folder is None else folder)
    stock(*arguments, **named)


def _has_own_format(model: Any) -> bool:
    """Whether Trainer calls its `save_pretrained`."""
    return any(kind.__name__ in ("PreTrainedModel", "PeftModel") for kind in type(model).__mro__)


def _save_optimizer(stock: Stock, trainer: Any, folder: str) -> None:
    if not is_sharded(trainer.model):
        stock(folder)
        return
    optimizer = trainer.optimizer
    with giving(optimizer, gathered(optimizer.state_dict(), trainer.args.should_save)):
        stock(folder)


def _load_optimizer(stock: Stock, trainer: Any, folder: str | None) -> None:
    """Trainer would put the whole state on every GPU."""
    files = [Path(folder or "", name) for name in ("optimizer.pt", "scheduler.pt")]
    if not (folder and is_sharded(trainer.model) and all(map(Path.is_file, files))):
        stock(folder)
        return
    for owner, file in zip((trainer.optimizer, trainer.lr_scheduler), files, strict=True):
        owner.load_state_dict(torch.load(file, "cpu", weights_only=True, mmap=True))


METHODS: Methods = {
    "__init__": _init,
    "save_model": _save_model,
    "_save_optimizer_and_scheduler": _save_optimizer,
    "_load_optimizer_and_scheduler": _load_optimizer,
}
