"""For a model that no rank can hold: build it with no weights, then read only this rank's."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from shardfuse.errors import InputError, ShardfuseError
from shardfuse.frontend.pytorch.files.conversions import Source, as_the_model_has_them
from shardfuse.frontend.pytorch.files.weight_files import DTYPES, raw_bytes, stored_tensors
from shardfuse.frontend.pytorch.placed import after_update, named_state, placed
from shardfuse.frontend.pytorch.tensor.empty import reallocate_for_loading, unmark
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, user_attributes
from shardfuse.launch.communicator import Communicator
from shardfuse.progress import progress

# A tensor of the module, and what the files hold under its names.
_Match = tuple[torch.Tensor, list[Source]]

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_MOST_NAMED = 8


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules made inside have parameters on the meta device, and real buffers.

    Under `torch.device("meta")`, a buffer that no file holds, such as a rotary table, is lost.
    """
    built: list[nn.Module] = []
    stand_ins: Any = WeakIdKeyDictionary()  # a parameter that two modules are given stays one

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        built.append(module)
        if not parameter.is_meta and parameter not in stand_ins:
            made = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(made).update(user_attributes(parameter))
            stand_ins[parameter] = made
        return stand_ins.get(parameter)

    with (
        register_module_parameter_registration_hook(to_meta),
        register_module_buffer_registration_hook(lambda module, *_: built.append(module)),
        register_module_module_registration_hook(lambda module, *_: built.append(module)),
    ):
        yield
    unmark(built)


def load_safetensors(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fills a parallelized module from a .safetensors file, an index of them, or a folder.

    A name in the file may lack the module's leading part, as "wte.weight" for
    "transformer.wte.weight". A model of transformers also gets the weights that transformers would
    rename or stack. If any rank cannot load all its tensors, all raise and change nothing.
    """
    is_shared = any(isinstance(x, ShardedTensor) for x in named_state(module).values())
    with _failing_together() if is_shared else nullcontext():
        stored = as_the_model_has_them(module, stored_tensors(Path(path)))
        matches = _matches(module, stored, path)
        used = {source.name for _, sources in matches for source in sources}
        unused = {source.name for source in stored.values()} - used
        for tensor, sources in matches:
            for source in sources:
                _check_kind(tensor, source, unused)
            if _device(tensor).type != "meta":
                _check_values(tensor, sources)
    _warn_of_losses(module, matches, unused, path)
    with progress("loading weights") as show:
        for number, (tensor, sources) in enumerate(matches, 1):
            show(f"loading weight {number} of {len(matches)}")
            _fill(tensor, sources[0])


def untie(module: nn.Module, path: Path) -> list[str]:
    """Gives a parameter of its own to each tied name whose saved values differ. Returns those."""
    stored = as_the_model_has_them(module, stored_tensors(path))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first, apart = dict[int, Source](), []
    for name, parameter in parameters.items():
        if name in stored and _differ(first.setdefault(id(parameter), stored[name]), stored[name]):
            owner, _, attribute = name.rpartition(".")
            own = nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            setattr(module.get_submodule(owner), attribute, own)
            apart.append(name)
    return apart


@contextmanager
def _failing_together() -> Iterator[None]:
    """Hosts may have different files, and each rank sees only its own slices."""
    control, purpose = Communicator.instance().control, "loading weights"
    try:
        yield
    except ShardfuseError as error:
        control.exchange(f"{purpose}: {error}", purpose)
        raise
    for rank, message in enumerate(control.exchange(purpose, purpose)):
        if message != purpose:
            is_error = message.startswith(purpose)
            what = f"failed in {message}" if is_error else "is elsewhere; load on every rank"
            raise InputError(f"rank {rank} {what}")


def _matches(module: nn.Module, stored: Mapping[str, Source], path: object) -> list[_Match]:
    state = named_state(module)
    held = {id(tensor) for tensor in state.values()}
    saved = {name: x for name, x in module.state_dict(keep_vars=True).items() if id(x) in held}
    owners: dict[str, str] = {}
    found = defaultdict[int, list[Source]](list)
    for name, tensor in saved.items():
        short = name.partition(".")[2]
        if (key := name if name in stored or short in state else short) in stored:
            if saved[owners.setdefault(key, name)] is not tensor:
                raise InputError(
                    f"{stored[key]} could be {owners[key]} or {name}; load it into the submodule "
                    "that it was saved from"
                )
            found[id(tensor)].append(stored[key])
    for name, tensor in saved.items():
        if (short := name.partition(".")[2]) in stored and short not in owners:
            found[id(tensor)].append(stored[short])  # under both names, so the two must agree
    # load_state_dict too does without a batch norm's count, which older files lack.
    needed = {name: x for name, x in saved.items() if not name.endswith("num_batches_tracked")}
    if missing := [name for name, x in needed.items() if id(x) not in found]:
        raise InputError(
            f"{path} lacks {_named(missing)}; build the model from that file's configuration"
        )
    unfilled = (name for name, x in state.items() if x.is_meta and id(x) not in found)
    if lost := [name for name in unfilled if _device(state[name]).type != "meta"]:
        raise InputError(
            f"{path} lacks {_named(lost)}, which would stay on the meta device; build the model "
            "under shardfuse.meta_parameters(), which keeps buffers real"
        )
    tensors = {id(x): x for x in saved.values()}
    return [(tensors[key], sources) for key, sources in found.items()]


def _check_kind(tensor: torch.Tensor, source: Source, unused: Collection[str]) -> None:
    if source.shape != tuple(tensor.shape):
        raise InputError(
            f"{source} is {list(source.shape)}, but the model's is {list(tensor.shape)}; build "
            "the model from that file's configuration"
        )
    dtype, remedy = DTYPES.get(source.type_name), "load a checkpoint that is not quantized"
    if dtype is None:
        raise InputError(f"{source} is {source.type_name}, which shardfuse cannot read; {remedy}")
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if is_weight and not dtype.is_floating_point and not dtype.is_complex:
        raise InputError(f"{source} is {dtype}, but the model's is {tensor.dtype}; {remedy}")
    if dtype.itemsize == 1 and dtype != torch.bool:
        owner = source.name[: source.name.rfind(".") + 1]
        is_scale = re.compile(rf"{re.escape(owner)}[^.]*scale|{re.escape(source.name)}[._]").match
        if scales := sorted(filter(is_scale, unused)):
            raise InputError(
                f"{source} is {dtype}, and the model has no place for its {scales[0]}; {remedy}"
            )


def _check_values(tensor: torch.Tensor, sources: Sequence[Source]) -> None:
    """Reads the file only where names and types leave a doubt."""
    first, *others = sources
    for other in dict.fromkeys(others):
        if _differ(first, other):
            raise InputError(
                f"{first} and {other} differ, but are one tensor in the model; untie them, or "
                "keep one of them in the file"
            )
    dtype, wanted = DTYPES[first.type_name], tensor.dtype
    are_floats = dtype.is_floating_point and wanted in _FLOATS
    if dtype == wanted or (are_floats and not _may_overflow(dtype, wanted)):
        return
    for chunk in _own_chunks(tensor, first):
        converted = chunk.to(wanted)
        if are_floats:
            fits = torch.equal(converted.isinf(), chunk.isinf())
        else:  # the way back alone would miss a lost sign
            fits = torch.equal(converted.to(dtype), chunk)
            fits &= torch.equal(converted.to(torch.complex128), chunk.to(torch.complex128))
        if not fits:
            raise InputError(
                f"{first} has {dtype} values that the model's {wanted} cannot hold; give the "
                "model's tensor the file's dtype"
            )


def _may_overflow(dtype: torch.dtype, wanted: torch.dtype) -> bool:
    return torch.finfo(dtype).max / 2 > torch.finfo(wanted).max


def _differ(first: Source, second: Source) -> bool:
    if first == second or (first.type_name, first.shape) != (second.type_name, second.shape):
        return first != second
    return _digest(first) != _digest(second)


def _digest(source: Source) -> bytes:
    digest = hashlib.sha256()
    for chunk in source.chunks():
        digest.update(raw_bytes(chunk))
    return digest.digest()


def _warn_of_losses(
    module: nn.Module, matches: Sequence[_Match], unused: Collection[str], path: object
) -> None:
    rounded = [
        f"{source.name} ({dtype} to {tensor.dtype})"
        for tensor, (source, *_) in matches
        if (dtype := DTYPES[source.type_name]) in _FLOATS and tensor.dtype in _FLOATS
        if torch.finfo(dtype).eps < torch.finfo(tensor.dtype).eps
    ]
    if rounded:
        warnings.warn(f"loading {path} rounds {_named(rounded)}", stacklevel=3)
    # transformers' models list what their published files hold to no purpose.
    harmless = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    if extra := sorted(name for name in unused if not any(re.search(x, name) for x in harmless)):
        warnings.warn(f"the model has no place for {_named(extra)}, in {path}", stacklevel=3)


def _named(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    return listed if len(names) == 1 else f"{len(names)} tensors: {listed}"


def _device(tensor: torch.Tensor) -> torch.device:
    """Where its values go. In a dry run they go nowhere."""
    local = placed(tensor).local
    return Communicator.instance().device() if local.is_meta else local.device


def _own_chunks(tensor: torch.Tensor, source: Source) -> Iterator[torch.Tensor]:
    local, shape, where = placed(tensor)
    if local.numel() and _device(tensor).type != "meta":
        yield from source.chunks(where.region(shape) if where else None)


def _fill(tensor: torch.Tensor, source: Source) -> None:
    local = placed(tensor).local
    if local.device != (device := _device(tensor)):
        local = reallocate_for_loading(tensor, device)
    rows, done = torch.atleast_1d(local.detach()), 0
    for chunk in _own_chunks(tensor, source):
        rows[done : done + len(chunk)] = chunk
        done += len(chunk)
    after_update(tensor)  # a pending backward must not use the new values
