"""Finds the tensors in safetensors files, reads parts of them, and writes them one by one."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardfuse.errors import FormatError
from shardfuse.files import create
from shardfuse.frontend.pytorch.placed import memory_of
from shardfuse.multidevice.resharding.regions import Region

DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"BOOL": torch.bool, "C64": torch.complex64},
}
# Rows are read this much at a time. Mapping the file would count all that is touched as ours.
_CHUNK_BYTES = 1 << 20
_LONGEST_HEADER = 1 << 27
_USUAL_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    start: int
    type_name: str  # only those in DTYPES can be read
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def chunks(self, region: Region | None = None) -> Iterator[torch.Tensor]:
        """A region, or the whole, a few rows at a time."""
        whole = tuple((range(length),) for length in self.shape)
        runs, *inner = (region.axes if region else whole) or [(range(1),)]
        dtype = DTYPES[self.type_name]
        if not (row_bytes := math.prod(self.shape[1:]) * dtype.itemsize):
            return
        step = max(_CHUNK_BYTES // row_bytes, 1)
        with _reading(self.path, "safetensors"), self.path.open("rb") as stream:
            for span in (run[at : at + step] for run in runs for at in range(0, len(run), step)):
                stream.seek(self.start + span.start * row_bytes)
                if stream.readinto(data := bytearray(len(span) * row_bytes)) < len(data):
                    raise ValueError(f"{self.name} is cut short")
                rows = torch.frombuffer(data, dtype=dtype).view(len(span), *self.shape[1:])
                yield rows[Region(((range(len(span)),), *inner)).index(rows.device)]

    def write(self, tensor: torch.Tensor) -> None:
        """Into the place that `lay_out` gave it."""
        assert (tuple(tensor.shape), tensor.dtype) == (self.shape, DTYPES[self.type_name])
        with self.path.open("r+b") as stream:
            stream.seek(self.start)
            stream.write(raw_bytes(tensor))


def lay_out(path: Path, tensors: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
    """Starts a file for tensors of these shapes and types, which may then come in any order."""
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {}
    end = 0
    # The widest types go first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        if tensor.dtype not in type_names:
            raise FormatError(f"{name} is {tensor.dtype}, which safetensors lacks; convert it")
        start, end = end, end + tensor.nbytes
        kind = {"dtype": type_names[tensor.dtype], "shape": tuple(tensor.shape)}
        entries[name] = {**kind, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with create(path) as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
    return {
        name: Stored(name, path, 8 + len(header) + x["data_offsets"][0], x["dtype"], x["shape"])
        for name, x in entries.items()
    }


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def identity_of(tensor: torch.Tensor) -> object:
    """Equal for the names of a tied tensor."""
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    return memory_of(tensor), view, tensor.is_conj(), tensor.is_neg()


def stored_tensors(path: Path) -> dict[str, Stored]:
    """Those of a file, an index or a folder. In a folder with an index, only its files count."""
    if not path.is_dir():
        return _indexed(path) if path.suffix == ".json" else _header(path)
    if (path / _USUAL_INDEX).exists():
        return _indexed(path / _USUAL_INDEX)
    # macOS leaves a hidden "._" twin beside each file that it copies.
    if indices := sorted(path.glob("[!.]*.safetensors.index*.json")):
        if len(indices) > 1:
            names = [index.name for index in indices]
            raise FormatError(f"{path} has several indices, {names}; pass the one to load")
        return _indexed(indices[0])
    if not (files := sorted(path.glob("[!.]*.safetensors"))):
        raise FormatError(f"{path} has no .safetensors file; check the path")
    stored: dict[str, Stored] = {}
    for file in files:
        for name, tensor in _header(file).items():
            if stored.setdefault(name, tensor) is not tensor:
                raise FormatError(
                    f"{stored[name]} is also in {file}, and no index says which counts; pass one "
                    "file, or move the other away"
                )
    return stored


def _indexed(index: Path) -> dict[str, Stored]:
    with _reading(index, "a safetensors index"):
        weight_map = json.loads(index.read_bytes(), object_pairs_hook=_unique)["weight_map"]
        files = {name: index.parent / file for name, file in weight_map.items()}
    if absent := sorted({file.name for file in files.values() if not file.exists()}):
        raise FormatError(
            f"{index} lists files that are not there, {absent}; fetch them, or remove the index if "
            "an earlier save has left it"
        )
    headers = {file: _header(file) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in headers[file]:
            raise FormatError(
                f"{index} puts {name} in {file}, which lacks it; fetch or save them again, together"
            )
    return {name: headers[file][name] for name, file in files.items()}


def _header(file: Path) -> dict[str, Stored]:
    stored = {}
    with _reading(file, "safetensors"), file.open("rb") as stream:
        length, size = int.from_bytes(stream.read(8), "little"), file.stat().st_size
        if length > min(size - 8, _LONGEST_HEADER):
            raise ValueError("it is cut short, or is another kind of file")
        header = json.loads(stream.read(length), object_pairs_hook=_unique)
        for name in sorted(header.keys() - {"__metadata__"}):
            entry = header[name]
            (start, end), dtype = entry["data_offsets"], DTYPES.get(entry["dtype"])
            is_whole = not dtype or end - start == math.prod(entry["shape"]) * dtype.itemsize
            if not is_whole or not 0 <= start <= end <= size - 8 - length:
                raise ValueError(f"{name} is cut short")
            shape = tuple(entry["shape"])
            stored[name] = Stored(name, file, 8 + length + start, entry["dtype"], shape)
    return stored


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two equal keys."""
    if doubled := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it lists {doubled[0]} twice")
    return dict(pairs)


@contextmanager
def _reading(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise FormatError(
            f"cannot read {file} as {kind} ({cause}); check the path, or fetch it again"
        ) from error
