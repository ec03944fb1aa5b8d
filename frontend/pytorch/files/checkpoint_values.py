"""Python values with tensors in them, as the entries of a checkpoint.

The entries are those that torch.distributed.checkpoint would write, so it reads them. They lose
empty dicts, tuples and the types of keys. So each value also has an *outline*: a pickle of it in
which tensors are only references. Outlines name no class of shardfuse's.

An entry that is not sharded may differ between ranks. Rank 0's has the usual key, and a rank whose
own differs from that adds it under another.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.frontend.pytorch.files.checkpoint_folder import Entry, Folder
from shardfuse.frontend.pytorch.files.together import CheckpointError, shared, together
from shardfuse.frontend.pytorch.files.weight_files import raw_bytes
from shardfuse.frontend.pytorch.placed import distribution_of
from shardfuse.launch.communicator import Communicator
from shardfuse.runtime.torch_private import tree_leaves

RESERVED = "_shardfuse"
_VERSION = 1
_CONTENTS = f"{RESERVED}.contents"
_Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Saved:
    """A tensor in a checkpoint. `path` leads to it through dicts and lists, from a value's name."""

    key: str
    path: _Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    was_sharded: bool = False
    first: Saved | None = None  # rank 0's, if this rank had another

    def source_for(self, target: torch.Tensor | None) -> Saved:
        """A sharded tensor is one tensor for all ranks, so its parts must come from one."""
        is_sharded = target is not None and distribution_of(target) is not None
        return self.first if self.first and is_sharded else self


def has_state(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def entries_of(
    states: Mapping[str, Any], objects: Collection[str], notes: Mapping[str, Any], ranks: int
) -> dict[str, Entry]:
    """`objects` names the states that came from a `state_dict`. `notes` come back unchanged."""
    entries: dict[str, Entry] = {}
    for name, state in states.items():
        try:
            _add_value(entries, name, state, is_object=name in objects)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise CheckpointError(
                f"{name} cannot be pickled ({error}); leave it out, or give it a state_dict and "
                "a load_state_dict"
            ) from error
    contents = {"version": _VERSION, "ranks": ranks, "notes": dict(notes)}
    contents["is_object"] = {name: name in objects for name in sorted(states)}
    _add(entries, (RESERVED, "contents"), _saved(contents))
    return entries


def _add_value(entries: dict[str, Entry], name: str, state: Any, is_object: bool) -> None:
    references: defaultdict[int, list[tuple[Any, ...]]] = defaultdict(list)
    numbers = itertools.count()

    def add_tensor(path: _Path, tensor: torch.Tensor) -> None:
        where = distribution_of(tensor)
        if tensor.is_meta or (where and where.partial):
            problem = "is on the meta device" if tensor.is_meta else "is a Partial DTensor"
            raise CheckpointError(f"{key_of(path)} {problem}; give it its values first")
        references[id(tensor)].append((_add(entries, path, tensor), path, where is not None))

    class Outliner(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not is_object and has_state(value):
                raise CheckpointError(
                    f"{name} holds a {type(value).__name__}, which has a state_dict; pass that "
                    "under a name of its own"
                )
            if not _is_dense(value):
                return None
            if not references[id(value)]:  # it is in a tuple or an object, or it recurs there
                add_tensor((RESERVED, "tensors", name, str(next(numbers))), value)
            return references[id(value)].pop(0)

    for path, leaf in leaves((name,), state):
        if _is_dense(leaf):
            add_tensor(path, leaf)
        elif not has_state(leaf):
            with suppress(ShardfuseError):  # a ShardedTensor is in it, and the outline has that
                _add(entries, path, _saved(leaf))
    Outliner(outline := io.BytesIO()).dump(state)
    _add(entries, (RESERVED, "outlines", name), _saved(outline.getvalue()))


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def leaves(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """As torch flattens a state dict. It leaves tuples whole, but could not pickle all of them."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from leaves((*path, str(key)), inner)
    elif isinstance(value, list | tuple) and _is_opened(value):
        for place, inner in enumerate(value):
            yield from leaves((*path, place), inner)
    else:
        yield path, value


def _is_opened(value: object) -> bool:
    if isinstance(value, tuple):
        return any(isinstance(x, torch.Tensor) and distribution_of(x) for x in tree_leaves(value))
    if isinstance(value, list):
        return any(map(_is_opened, value))
    return isinstance(value, Mapping | torch.Tensor)


def key_of(path: _Path) -> str:
    return ".".join(map(str, path))


def _add(entries: dict[str, Entry], path: _Path, content: torch.Tensor | bytes) -> str:
    if key_of(path) in entries:  # as for the keys 1 and "1"
        path = (RESERVED, "doubles", str(len(entries)))
    entries[key_of(path)] = Entry(path, content)
    return key_of(path)


def _saved(value: object) -> bytes:
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def share_of(job: Communicator, purpose: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Those that this rank takes part in writing."""
    if job.size() == 1:
        return dict(entries)
    with together(job, purpose):
        digests = {key: _digest(key, entry.content) for key, entry in entries.items()}
    own = " ".join(filter(None, digests.values())) if job.rank() == 0 else None
    firsts = set((shared(job, purpose, own)[0] or "").split())
    share: dict[str, Entry] = {}
    for key, entry in entries.items():
        if job.rank() == 0 or digests[key] is None:
            share[key] = entry
        elif digests[key] not in firsts:
            _add(share, _own_path(job.rank(), key), entry.content)
    return share


def _digest(key: str, content: torch.Tensor | bytes) -> str | None:
    """None for a sharded tensor."""
    digest = hashlib.sha256(key.encode())
    if isinstance(content, bytes):
        digest.update(content)
    elif distribution_of(content) is None:
        digest.update(f"{content.dtype}{content.shape}".encode())
        digest.update(raw_bytes(content))
    else:
        return None
    return digest.hexdigest()[:20]


def _own_path(rank: int, key: str) -> _Path:
    return RESERVED, "ranks", str(rank), key


class Values:
    """Those in a folder, as one rank sees them."""

    def __init__(self, folder: Folder, job: Communicator) -> None:
        self.folder, self._rank = folder, job.rank()
        self.is_outlined = _CONTENTS in folder.paths
        self.notes: dict[str, Any] = {}
        self.is_object = {str(path[0]): False for path in folder.paths.values()}
        self._is_same_size = False
        if self.is_outlined:
            contents = folder.value(_CONTENTS)
            if contents["version"] > _VERSION:
                raise CheckpointError("a later release of shardfuse wrote it; upgrade to that")
            self.notes, self.is_object = contents["notes"], contents["is_object"]
            self._is_same_size = contents["ranks"] == job.size()

    def taken_from_first(self) -> set[str]:
        """The values that differed between ranks, if there are now more or fewer ranks."""
        paths = self.folder.paths
        own = (str(path[3]) for path in paths.values() if path[:2] == (RESERVED, "ranks"))
        firsts = (paths[key] for key in own if key in paths and not self._is_same_size)
        names = (path[2] if path[0] == RESERVED and path[2:] else path[0] for path in firsts)
        return self.is_object.keys() & set(map(str, names))

    def load(self, name: str | None, resolve: Callable[[Saved], Any] = lambda saved: saved) -> Any:
        """`resolve` gives what stands in each tensor's place. With no name, it loads all."""
        if not self.is_outlined:
            whole = self._nested(name, resolve)
            return whole if name is None else whole[name]

        def tensor(reference: Any) -> Any:
            key, path, was_sharded = reference
            saved = None
            for each in dict.fromkeys([key, self._own(key)]):
                if kind := self.folder.kind(each):
                    saved = Saved(each, path, *kind, was_sharded, saved)
            assert saved is not None
            return resolve(saved)

        class Filler(pickle.Unpickler):
            persistent_load = staticmethod(tensor)

        outline = self.folder.value(self._own(f"{RESERVED}.outlines.{name}"))
        return Filler(io.BytesIO(outline)).load()

    def _own(self, key: str) -> str:
        own = key_of(_own_path(self._rank, key))
        return own if self._is_same_size and own in self.folder.paths else key

    def _nested(self, name: str | None, resolve: Callable[[Saved], Any]) -> Any:
        """For a folder that torch wrote, in which the paths are all that is known."""
        root: dict[Any, Any] = {}
        for key, path in self.folder.paths.items():
            if name in (None, path[0]):
                inner = root
                for step in path[:-1]:
                    inner = inner.setdefault(step, {})
                kind = self.folder.kind(key)
                inner[path[-1]] = (
                    resolve(Saved(key, path, *kind)) if kind else _Leaf(self.folder.value(key))
                )
        return _with_lists(root)


@dataclass
class _Leaf:
    value: Any


def _with_lists(node: Any) -> Any:
    """In torch's paths, an int is a place in a list."""
    if not isinstance(node, dict):
        return node.value if isinstance(node, _Leaf) else node
    if node and all(isinstance(step, int) for step in node):
        return [_with_lists(node.get(place)) for place in range(max(node) + 1)]
    return {step: _with_lists(inner) for step, inner in node.items()}
