"""`save_pretrained` for a parallelized model of transformers'.

transformers writes the configuration, and decides the weights' names. The weights themselves are
gathered and written one at a time.
"""

from __future__ import annotations

import copy
import os
import shutil
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from shardfuse.frontend.pytorch.files.export_folder import Names, replacing, write_json
from shardfuse.frontend.pytorch.files.together import (
    CheckpointError,
    begin,
    on_first_rank,
    together,
)
from shardfuse.frontend.pytorch.files.weight_files import Stored, identity_of, lay_out
from shardfuse.frontend.pytorch.placed import distribution_of, memory_of, placed
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.torch_private import TorchDispatchMode
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.runtime.torch_private import tree_leaves

_State = dict[str, torch.Tensor]
_LARGEST_SHARD = "50GB"  # as in transformers


@torch.no_grad()
def save_pretrained(module: Any, path: Any = None, **options: Any) -> None:
    """Every rank calls it, and rank 0 writes. Rank 0 may call it alone if it holds every weight.

    The options are transformers'. An earlier export stays until this one is whole.
    """
    folder = Path(options.pop("save_directory", path))
    for option in ("push_to_hub", "distributed_checkpoint"):
        if options.pop(option, False):
            raise CheckpointError(
                f"a parallelized model's save_pretrained has no {option}; save without it, and "
                "then upload the folder, or use shardfuse.save_checkpoint"
            )
    options.pop("is_main_process", None)
    given, job = options.pop("state_dict", None), Communicator.instance()
    if isinstance(job, DryRun):
        return
    state = dict(module.state_dict() if given is None else given)
    purpose = f"saving the model to {folder}"
    if all(map(_is_on_first_rank, state.values())):

        def write_alone() -> None:
            export = _export_of(module, state, options)
            export.write(folder, iter(export.groups))

        on_first_rank(job, purpose, write_alone)
        return
    facts = [f"{name} is {x.dtype} of shape {list(x.shape)}" for name, x in state.items()]
    begin(job, "save_pretrained", [f"the folder is {os.fspath(folder)}", *facts])
    with together(job, purpose):
        export = _export_of(module, state, options)
    with together(job, purpose):
        remaining = iter(export.groups)
        try:
            if job.rank() == 0:
                export.write(folder, remaining)
        except Exception:
            export.take_part(remaining)  # the other ranks do not know yet
            raise
        export.take_part(remaining)


def _export_of(module: Any, state: _State, options: Mapping[str, Any]) -> _Export:
    is_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    if getattr(module, "_hf_peft_config_loaded", False) and is_transformers:
        shapes = _shapes(state)
        adapters = set(map(id, module.get_adapter_state_dict(state_dict=dict(shapes)).values()))
        names = [name for name, x in shapes.items() if id(x) in adapters]
        return _Export(module, state, options, [names])
    is_ordinary = is_transformers and getattr(module, "hf_quantizer", None) is None
    if is_ordinary and find_spec("transformers.core_model_loading"):  # from version 5 on
        return _Streamed(module, state, options)
    return _Export(module, state, options, [list(state)])


class _Export:
    """The module's class writes the weights, from whole copies on rank 0.

    `groups` names the tensors that are gathered together, in the order in which all ranks do so.
    """

    def __init__(
        self, module: Any, state: _State, options: Mapping[str, Any], groups: Sequence[list[str]]
    ) -> None:
        if unmade := [name for group in groups for name in group if state[name].is_meta]:
            raise CheckpointError(f"{unmade[0]} is on the meta device; give it its values first")
        self._module, self._state, self._options, self.groups = module, state, options, groups
        self._names = Names(options.get("variant"))

    def write(self, folder: Path, groups: Iterator[list[str]]) -> None:
        with replacing(folder, self._names) as draft:
            self._write(draft, groups)

    def take_part(self, groups: Iterable[list[str]]) -> None:
        for group in groups:
            for name in self._distinct(group).values():
                _whole(self._state[name])

    def _distinct(self, group: list[str]) -> dict[object, str]:
        return {identity_of(self._state[name]): name for name in group}

    def _gathered(self, group: list[str]) -> _State:
        wholes = {key: _whole(self._state[x]).cpu() for key, x in self._distinct(group).items()}
        return {name: wholes[identity_of(self._state[name])] for name in group}

    def _write(self, draft: Path, groups: Iterator[list[str]]) -> None:
        if (card := draft.with_name("README.md")).is_file():  # libraries keep what it says
            shutil.copy(card, draft)
        state, stand_in = _shapes(self._state), copy.copy(self._module)
        state |= self._gathered(next(groups))
        vars(stand_in)["state_dict"] = lambda *arguments, **named: dict(state)
        type(stand_in).save_pretrained(stand_in, str(draft), **self._options)


class _Streamed(_Export):
    """A group is one tensor, unless transformers joins several into one as it saves."""

    def __init__(self, module: Any, state: _State, options: Mapping[str, Any]) -> None:
        from transformers.modeling_utils import remove_tied_weights_from_state_dict

        # It finds ties by their memory, which neither sharded nor meta tensors have.
        tokens: defaultdict[object, torch.Tensor] = defaultdict(lambda: torch.ones(1, device="cpu"))
        ignored = getattr(module, "_keys_to_ignore_on_save", None) or ()
        tied = {name: tokens[identity_of(x)] for name, x in state.items() if name not in ignored}
        kept = {name: state[name] for name in remove_tied_weights_from_state_dict(tied, module)}
        self._module, self._options, shapes = module, options, _shapes(kept)
        with _Origins(shapes) as origins:
            self._saved = self._converted(shapes)
        # Most are only renamed, and need no conversion of their values.
        sources = {id(x): name for name, x in shapes.items()}
        self._renamed = {
            sources[id(x)]: name for name, x in self._saved.items() if id(x) in sources
        }
        super().__init__(module, kept, options, origins.groups())

    def _converted(self, state: _State) -> _State:
        from transformers.core_model_loading import revert_weight_conversion

        if not self._options.get("save_original_format", True):
            return state
        return dict(revert_weight_conversion(self._module, dict(state)))

    def _write(self, draft: Path, groups: Iterator[list[str]]) -> None:
        with _without_progress_bars():  # it would show that it writes no weights
            type(self._module).save_pretrained(self._module, draft, state_dict={}, **self._options)
        (draft / self._names.single).unlink(missing_ok=True)
        places = self._lay_out(draft)
        for group in groups:
            self._write_group(group, places)
        if places:
            raise CheckpointError(
                f"{next(iter(places))} cannot be made from the weights one at a time; pass "
                "save_original_format=False"
            )

    def _write_group(self, group: list[str], places: dict[str, Stored]) -> None:
        wholes = self._gathered(group)
        if len(group) == 1 and group[0] in self._renamed:
            places.pop(self._renamed[group[0]]).write(wholes[group[0]])
        else:
            for name, tensor in self._converted(wholes).items():
                places.pop(name).write(tensor)

    def _lay_out(self, draft: Path) -> dict[str, Stored]:
        from huggingface_hub import split_torch_state_dict_into_shards

        shapes = _shapes(self._saved)
        split = split_torch_state_dict_into_shards(
            shapes,
            filename_pattern=self._names.shard("{suffix}"),
            max_shard_size=self._options.get("max_shard_size", _LARGEST_SHARD),
        )
        places: dict[str, Stored] = {}
        for file, names in split.filename_to_tensors.items():
            places |= lay_out(draft / file, {name: shapes[name] for name in names})
        if split.is_sharded:
            metadata = {"total_parameters": self._module.num_parameters(), **split.metadata}
            index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
            write_json(draft / self._names.index, index)
        return places


class _Origins(TorchDispatchMode):
    """Finds which of some tensors meet in an op, themselves or through what is made of them."""

    def __init__(self, state: _State) -> None:
        super().__init__()
        self._groups = {name: [name] for name in state}
        # Each tensor is kept, so that no other gets its memory.
        self._sources: dict[Hashable, tuple[str, torch.Tensor]] = {
            memory_of(x): (name, x) for name, x in state.items()
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        known = (self._sources.get(memory_of(x)) for x in tensors)
        if names := [source[0] for source in known if source]:
            joined = list(dict.fromkeys(x for name in names for x in self._groups[name]))
            self._groups |= dict.fromkeys(joined, joined)
            self._sources |= {memory_of(x): (names[0], x) for x in tensors}
        return result

    def groups(self) -> list[list[str]]:
        return list({id(group): group for group in self._groups.values()}.values())


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


def _shapes(state: _State) -> _State:
    return {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in state.items()}


def _is_on_first_rank(tensor: torch.Tensor) -> bool:
    where = distribution_of(tensor)
    return where is None or (where.is_replicated and 0 in where.mesh)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """At least on rank 0."""
    own = placed(tensor)
    return own.local if _is_on_first_rank(tensor) else moved(own, None).local
