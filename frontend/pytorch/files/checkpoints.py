"""Saves a model, its optimizer and more, and loads them under any sharding and number of ranks."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardfuse.frontend.pytorch.files.together import CheckpointError, begin, shared, together
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.dry_run import DryRun

_DEFAULTS = (type(None), int, float, str)
# A dry run writes nothing, but its script may go on to load the Python values that it saved.
_DRY_SAVES = PerRank(dict[str, dict[str, Any]])


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """No save has finished there."""


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a save has finished in this folder. One rank may ask alone."""
    return Path(path, ".metadata").is_file() or os.path.abspath(path) in _DRY_SAVES.own()


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extra: Any
) -> None:
    """Writes a torch.distributed.checkpoint folder. An earlier one stays until this one is whole.

    `extra` holds Python values, and objects with a `state_dict`. What differs between ranks is
    kept for each of them. Every rank calls it, with the same path on a file system that they share.
    """
    # These import torch.distributed.checkpoint, which takes most of a second.
    from shardfuse.frontend.pytorch.files import checkpoint_folder, checkpoint_values
    from shardfuse.frontend.pytorch.files.checkpoint_objects import Objects

    job, purpose = Communicator.instance(), f"saving a checkpoint to {path}"
    begin(job, "save_checkpoint", _facts(optimizer, extra))
    if isinstance(job, DryRun):
        values = {name: x for name, x in extra.items() if not checkpoint_values.has_state(x)}
        _DRY_SAVES.own()[os.path.abspath(path)] = values
        return
    with together(job, purpose):
        folder, objects = _folder(path), Objects(model, optimizer, extra)
        states, notes = {**extra, **objects.states()}, objects.notes()
        entries = checkpoint_values.entries_of(states, objects.by_name, notes, job.size())
    own = checkpoint_values.share_of(job, purpose, entries)
    checkpoint_folder.write_folder(job, purpose, folder, own)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **extra: Any
) -> dict[str, Any]:
    """Loads the objects given, and returns the saved Python values. Every rank calls it.

    A number, a string or None in `extra` is returned if no value of that name was saved. Nothing
    changes until every rank has checked its part of the files. As they hold pickles, load only
    checkpoints that you trust. If there is none, the error is also a FileNotFoundError.
    """
    from shardfuse.frontend.pytorch.files import checkpoint_folder, checkpoint_values
    from shardfuse.frontend.pytorch.files.checkpoint_objects import Loader, Objects

    job, purpose = Communicator.instance(), f"loading the checkpoint in {path}"
    begin(job, "load_checkpoint", _facts(optimizer, extra))
    defaults = {name: x for name, x in extra.items() if not checkpoint_values.has_state(x)}
    if isinstance(job, DryRun) and os.path.abspath(path) in _DRY_SAVES.own():
        return defaults | _DRY_SAVES.own()[os.path.abspath(path)]
    with together(job, purpose):
        folder = checkpoint_folder.Folder(Path(path)) if has_checkpoint(_folder(path)) else None
    if len(seen := set(shared(job, purpose, folder.fingerprint if folder else None))) > 1:
        problem = "only some ranks find one" if None in seen else "the ranks find different ones"
        raise CheckpointError(
            f"{purpose} failed: {problem}; give every rank the same path, on a file system that "
            "they share"
        )
    if folder is None:
        raise MissingCheckpointError(
            f"there is no checkpoint in {path}, as it has no .metadata file; check the path, or "
            "ask shardfuse.has_checkpoint first"
        )
    with together(job, purpose):
        objects = Objects(model, optimizer, extra)
        if others := [name for name, x in defaults.items() if not isinstance(x, _DEFAULTS)]:
            raise CheckpointError(
                f"{others[0]} has no load_state_dict; leave it out, and take it from the result"
            )
        loader = Loader(checkpoint_values.Values(folder, job), objects, job)
        values = loader.python_values()
    for warning in loader.warnings:
        warnings.warn(f"{purpose} {warning}", stacklevel=2)
    for step in loader.steps:
        with together(job, purpose):
            step()
    return defaults | values


def _facts(optimizer: object, extra: dict[str, Any]) -> list[str]:
    given = ["model", *["optimizer"] * (optimizer is not None), *sorted(extra)]
    return [f"it is given {', '.join(given)}"]


def _folder(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path) or not os.fspath(path):
        raise CheckpointError(f"{path!r} is not a path on a file system; name a folder")
    return Path(path)
