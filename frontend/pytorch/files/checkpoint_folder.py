"""A torch.distributed.checkpoint folder that is whole at every moment.

Each save writes data files with names of its own, and then replaces `.metadata` in one rename.
Only after that do the earlier files go. The ranks need no process group for it.
"""

from __future__ import annotations

import io
import math
import os
import pickle
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardfuse.files import create, make_folder, only_writer, sync
from shardfuse.frontend.pytorch.files.together import CheckpointError, shared, together
from shardfuse.frontend.pytorch.files.torch_private import StorageInfo
from shardfuse.frontend.pytorch.files.weight_files import identity_of
from shardfuse.frontend.pytorch.placed import placed
from shardfuse.frontend.pytorch.tensor.distributed_checkpoint import boxes
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.replicas import holders

METADATA = ".metadata"
_OURS = r"shardfuse-[0-9a-f]{32}-(?:\d+\.distcp|metadata)"
_DATA_FILE = rf"{_OURS}|__\d+_\d+\.distcp"  # the second is torch's
_FORMAT_VERSION = "1.0.0"  # torch's
_BLOCK_BYTES = 1 << 24
_DAMAGED = "load another checkpoint, or copy this one again"


class Entry(NamedTuple):
    """`path` is where torch puts it in nested dicts and lists. Bytes are a `torch.save`."""

    path: tuple[str | int, ...]
    content: torch.Tensor | bytes


def write_folder(
    job: Communicator, purpose: str, folder: Path, entries: Mapping[str, Entry]
) -> None:
    """Ranks pass the same sharded tensors. Any other entry is passed by one rank only."""
    stem = f"shardfuse-{shared(job, purpose, uuid.uuid4().hex * (job.rank() == 0))[0]}"
    data, draft = folder / f"{stem}-{job.rank()}.distcp", folder / f"{stem}-metadata"
    with ExitStack() as stack:
        with together(job, purpose):
            make_folder(folder)
            if job.rank() == 0:
                stack.enter_context(only_writer(folder))
                earlier = _clear_leftovers(folder)
        try:
            with together(job, purpose):
                own = _write_data(data, entries, job.rank())
            parts = job.control.gather(pickle.dumps(own), purpose)
            with together(job, purpose):
                if job.rank() == 0:
                    _write_metadata(draft, [*map(pickle.loads, parts)], stem)
        except CheckpointError:  # all ranks have it, so rank 0 will not commit these files
            _remove(data, draft)
            raise
        with together(job, purpose):
            if job.rank() == 0:
                draft.replace(folder / METADATA)
                sync(folder)
                _remove(*(folder / name for name in earlier))


def _clear_leftovers(folder: Path) -> set[str]:
    """Removes what killed saves have left. Returns the files that the next commit replaces."""
    path = folder / METADATA
    metadata = path.read_bytes() if path.exists() else b""
    if metadata and Metadata.__module__.encode() not in metadata and not _is_cut(metadata):
        raise CheckpointError(
            f"{path} is not a checkpoint's, and would be overwritten; save to another folder"
        )
    # Unpickling it might run code, which a save has no cause to do.
    listed = {name.decode() for name in re.findall(_DATA_FILE.encode(), metadata)}
    ours = {name for name in os.listdir(folder) if re.fullmatch(_OURS, name)}
    if not _is_cut(metadata):
        _remove(*(folder / name for name in ours - listed))
    return listed | ours


def _is_cut(metadata: bytes) -> bool:
    return metadata.startswith(pickle.PROTO) and not metadata.endswith(pickle.STOP)


def _remove(*files: Path) -> None:
    """A file that stays does no harm, and the next save tries again."""
    for file in files:
        with suppress(OSError):
            file.unlink()


def _write_data(file: Path, entries: Mapping[str, Entry], rank: int) -> Metadata:
    """Returns this rank's part of the metadata."""
    part = Metadata({}, {key: entry.path for key, entry in entries.items()}, {})
    written: dict[object, dict[torch.Size, tuple[torch.Size, StorageInfo]]] = {}
    with create(file) as stream:
        for key, (_, content) in entries.items():
            if isinstance(content, bytes):
                part.state_dict_metadata[key] = BytesStorageMetadata()
                part.storage_data[MetadataIndex(key)] = _append(stream, file.name, content)
                continue
            if (identity := identity_of(content)) not in written:  # tied names share their bytes
                own = _boxes(content) if _writes(rank, key, content) else {}
                written[identity] = {
                    start: (box.shape, _append(stream, file.name, box))
                    for start, box in own.items()
                }
            stored = TensorStorageMetadata(TensorProperties(content.dtype), content.shape, [])
            part.state_dict_metadata[key] = stored
            for start, (shape, place) in written[identity].items():
                stored.chunks.append(ChunkStorageMetadata(start, shape))
                part.storage_data[MetadataIndex(key, start)] = place
    return part


def _writes(rank: int, key: str, tensor: torch.Tensor) -> bool:
    """Ranks that hold the same parts share the work."""
    if (where := placed(tensor).distribution) is None:
        return True
    team = holders(where.layout, rank)
    return bool(team) and team[zlib.crc32(key.encode()) % len(team)] == rank


def _boxes(tensor: torch.Tensor) -> dict[torch.Size, torch.Tensor]:
    own = placed(tensor)
    found = boxes(own) if own.distribution else {torch.Size([0] * tensor.ndim): own.local}
    return {start: box.detach() for start, box in found.items() if box.numel()}


class _Checksummed:
    """It holds back a failed write, after which torch's archive writer may abort the process."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.crc32 = stream, 0
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            self.crc32 = zlib.crc32(data, self.crc32)
            if self.error is None:
                self._stream.write(data)
        except BaseException as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def _append(stream: BinaryIO, name: str, content: torch.Tensor | bytes) -> StorageInfo:
    start, writer = stream.tell(), _Checksummed(stream)
    if isinstance(content, bytes):
        writer.write(content)
    else:
        on_host = content.cpu()  # torch.save writes all the memory that a view is part of
        is_view = on_host.untyped_storage().nbytes() != on_host.nbytes
        torch.save(on_host.clone() if is_view else on_host, cast(BinaryIO, writer))
    if writer.error is not None:
        raise writer.error
    place = StorageInfo(name, start, stream.tell() - start)
    vars(place)["crc32"] = writer.crc32  # torch keeps it, and pays it no heed
    return place


def _write_metadata(draft: Path, parts: Sequence[Metadata], stem: str) -> None:
    whole = Metadata({}, {}, {}, StorageMeta(save_id=stem), _FORMAT_VERSION)
    for rank, part in enumerate(parts):
        if not (draft.parent / f"{stem}-{rank}.distcp").exists():
            raise CheckpointError(
                f"rank 0 cannot see the file that rank {rank} wrote; give every rank the same "
                "path, on a file system that they share"
            )
        whole.planner_data |= part.planner_data
        whole.storage_data |= part.storage_data
        for key, stored in part.state_dict_metadata.items():
            first = whole.state_dict_metadata.setdefault(key, stored)
            if first is not stored and isinstance(first, TensorStorageMetadata):
                first.chunks += cast(TensorStorageMetadata, stored).chunks
    for key, stored in whole.state_dict_metadata.items():
        if isinstance(stored, TensorStorageMetadata):
            count = sum(math.prod(chunk.sizes) for chunk in stored.chunks)
            if count != math.prod(stored.size):
                raise CheckpointError(
                    f"the ranks' parts of {key} do not make one tensor; pass the same sharded "
                    "tensors on every rank"
                )
    with create(draft) as stream:
        pickle.dump(whole, stream)
    sync(draft.parent)  # the data files' names must outlast a crash, if the rename does


@dataclass
class _Filler:
    """As much of a LoadPlanner as torch's reader uses."""

    boxes: Mapping[Any, torch.Tensor]

    def resolve_tensor(self, item: ReadItem) -> torch.Tensor:
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        return self.boxes[item.dest_index.offset][tuple(slice(at, at + n) for at, n in spans)]

    def commit_tensor(self, item: ReadItem, tensor: torch.Tensor) -> None:
        pass


class Folder:
    """Reads one that any program wrote with torch.distributed.checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path, self._reader = path, FileSystemReader(path)
        data = (path / METADATA).read_bytes()
        self.fingerprint = str(zlib.crc32(data))
        try:
            metadata = pickle.loads(data)
            self._stored, self._places = metadata.state_dict_metadata, metadata.storage_data
            paths = metadata.planner_data or {}
            self.paths = {key: tuple(paths.get(key, [key])) for key in self._stored}
            self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        except Exception as error:
            raise CheckpointError(
                f"its {METADATA} is damaged, or is not a checkpoint's ({error}); {_DAMAGED}"
            ) from error
        self._checked: set[tuple[str, int]] = set()

    def kind(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        """A tensor's shape and dtype, or None if the key is not a tensor's."""
        if isinstance(stored := self._stored.get(key), TensorStorageMetadata):
            return tuple(stored.size), stored.properties.dtype
        return None

    def value(self, key: str) -> Any:
        self._check(place := self._places[MetadataIndex(key)], key)
        return torch.load(io.BytesIO(b"".join(self._blocks(place))), "cpu", weights_only=False)

    def check(self, key: str, target: torch.Tensor) -> None:
        """Raises if `fill` would, and changes nothing."""
        for item in self._items(key, _boxes(target)):
            self._check(self._places[item.storage_index], key)

    def fill(self, key: str, target: torch.Tensor) -> None:
        """Reads only the pieces of which this rank holds a part."""
        self.check(key, target)
        items = self._items(key, own := _boxes(target))
        self._reader.read_data(LoadPlan(items), cast(Any, _Filler(own))).wait()

    def are_tied(self, first: str, second: str) -> bool:
        """Whether the two keys stand for the same bytes."""
        ours, theirs = (
            [self._places[MetadataIndex(key, x.offsets)] for x in self._stored[key].chunks]
            for key in (first, second)
        )
        return ours == theirs

    def _items(self, key: str, own: Mapping[torch.Size, torch.Tensor]) -> list[ReadItem]:
        stored = self._stored[key]
        stored = replace(stored, chunks=[x for x in stored.chunks if 0 not in x.sizes])
        chunks = [ChunkStorageMetadata(start, box.shape) for start, box in own.items()]
        items = create_read_items_for_chunk_list(key, stored, chunks)
        if sum(math.prod(x.lengths) for x in items) != sum(x.numel() for x in own.values()):
            raise CheckpointError(f"it lacks a part of {key}; {_DAMAGED}")
        return items

    def _check(self, place: StorageInfo, key: str) -> None:
        if (place.relative_path, place.offset) in self._checked:
            return
        file = self.path / place.relative_path
        if not file.exists() or file.stat().st_size < place.offset + place.length:
            raise CheckpointError(f"{file}, which holds {key}, is missing or cut short; {_DAMAGED}")
        if not self._is_intact(place):
            raise CheckpointError(f"{key} in {file} has changed since its save; {_DAMAGED}")
        self._checked.add((place.relative_path, place.offset))

    def _is_intact(self, place: StorageInfo) -> bool:
        if (expected := vars(place).get("crc32")) is not None:
            found = 0
            for block in self._blocks(place):
                found = zlib.crc32(block, found)
            return bool(found == expected)
        if place.transform_descriptors:  # it is compressed, say
            return True
        try:  # torch wrote it as an archive, whose checksums are 0 if the user turned them off
            with zipfile.ZipFile(io.BytesIO(b"".join(self._blocks(place)))) as archive:
                return (name := archive.testzip()) is None or not archive.getinfo(name).CRC
        except zipfile.BadZipFile:
            return False

    def _blocks(self, place: StorageInfo) -> Iterator[bytes]:
        with (self.path / place.relative_path).open("rb") as stream:
            stream.seek(place.offset)
            for done in range(0, place.length, _BLOCK_BYTES):
                yield stream.read(min(place.length - done, _BLOCK_BYTES))
