"""For a model that no rank can hold: build it with no weights, then read only this rank's."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardfuse.errors import FormatError, InputError
from shardfuse.frontend.pytorch.api.modules import named_state
from shardfuse.frontend.pytorch.placed import Placed, placed
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, wrap
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.resharding.regions import Region

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
# Rows are read this much at a time. Mapping the file would count all that is touched as ours.
_CHUNK_BYTES = 1 << 20


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules made inside have parameters on the meta device, and real buffers.

    Under `torch.device("meta")`, a buffer that no file holds, such as a rotary table, is lost.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


@dataclass(frozen=True)
class _Stored:
    path: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def load_safetensors(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fills a parallelized module from a .safetensors file, or a folder of them.

    A name in the file may lack the module's leading part, as "wte.weight" for
    "transformer.wte.weight". Nothing is changed unless every parameter is found.
    """
    stored = _index(Path(path))
    found: dict[int, tuple[torch.Tensor, _Stored]] = {}
    state, saved = named_state(module), module.state_dict().keys()
    for name, tensor in state.items():
        key = name if name in stored else name.partition(".")[2]
        if key in stored and name in saved:
            if stored[key].shape != tuple(tensor.shape):
                raise InputError(
                    f"{name} is {list(tensor.shape)}, but {stored[key].path} has "
                    f"{list(stored[key].shape)}; build the model from that file's configuration"
                )
            found.setdefault(id(tensor), (tensor, stored[key]))
    needed = (n for n, x in state.items() if x.is_meta or isinstance(x, nn.Parameter))
    if missing := [name for name in needed if id(state[name]) not in found]:
        raise InputError(
            f"{path} lacks {len(missing)} tensors, such as {missing[:3]}; check the model. Buffers "
            "that are not saved need a model built under shardfuse.meta_parameters()"
        )
    for tensor, source in found.values():
        _fill(tensor, source)


def _index(path: Path) -> dict[str, _Stored]:
    stored = {}
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    for file in files:
        try:
            with file.open("rb") as stream:
                length, size = int.from_bytes(stream.read(8), "little"), file.stat().st_size
                header = json.loads(stream.read(min(length, size, 1 << 27)))
            for name in sorted(header.keys() - {"__metadata__"}):
                entry = header[name]
                (start, end), dtype = entry["data_offsets"], _DTYPES[entry["dtype"]]
                is_whole = end - start == math.prod(entry["shape"]) * dtype.itemsize
                if not is_whole or not 0 <= start <= end <= size - 8 - length:
                    raise ValueError(f"{name} is cut short")
                stored[name] = _Stored(file, 8 + length + start, dtype, tuple(entry["shape"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FormatError(
                f"cannot read {file} as safetensors ({error!r}); check the path, or fetch it again"
            ) from error
    return stored


def _fill(tensor: torch.Tensor, source: _Stored) -> None:
    local, shape, where = placed(tensor)
    if local.is_meta:
        local = torch.empty_like(local, device=Communicator.instance().device())
        real = local
        if isinstance(tensor, ShardedTensor):
            real = wrap(Placed(local, shape, where), tensor.spec)
        is_parameter = isinstance(tensor, nn.Parameter)
        # In place, so that ties and references to the parameter hold.
        torch.utils.swap_tensors(
            tensor, nn.Parameter(real, tensor.requires_grad) if is_parameter else real
        )
    if not local.numel():
        return
    region = where.region(shape) if where else Region(tuple((range(n),) for n in shape))
    runs, *inner = region.axes or [(range(1),)]
    row_bytes = math.prod(shape[1:]) * source.dtype.itemsize
    step, rows, done = max(_CHUNK_BYTES // row_bytes, 1), torch.atleast_1d(local.detach()), 0
    with source.path.open("rb") as stream:
        for span in (run[at : at + step] for run in runs for at in range(0, len(run), step)):
            stream.seek(source.start + span.start * row_bytes)
            stream.readinto(data := bytearray(len(span) * row_bytes))
            chunk = torch.frombuffer(data, dtype=source.dtype).view(len(span), *shape[1:])
            own = Region(((range(len(span)),), *inner)).index(chunk.device)
            rows[done : done + len(span)] = chunk[own]
            done += len(span)
