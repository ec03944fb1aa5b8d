"""Replaces the files of a `save_pretrained`, so that the model loads at every moment.

transformers reads the file that the configuration names, or else the single file if there is one,
or else the files that the index lists. So one rename or one removal takes it from the earlier
weights to the new ones.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfuse.files import create, make_folder, only_writer, sync

_DRAFT = r"\.shardfuse-export-[0-9a-f]{32}"
_CONFIG, _WEIGHTS_SETTING = "config.json", "transformers_weights"
_INTERIM_INDEX = "interim.safetensors.index.json"


@dataclass(frozen=True)
class Names:
    """Those that transformers gives the files of one variant's weights."""

    variant: str | None

    @property
    def single(self) -> str:
        return self.shard("")

    @property
    def index(self) -> str:
        return f"model.safetensors.index{self._infix}.json"

    def shard(self, suffix: str) -> str:
        return f"model{self._infix}{suffix}.safetensors"

    def is_shard(self, name: str) -> bool:
        suffix = re.search(r"-\d{5}-of-\d{5}", name)
        return suffix is not None and name == self.shard(suffix[0])

    @property
    def _infix(self) -> str:
        return "" if self.variant is None else f".{self.variant}"


@contextmanager
def replacing(folder: Path, names: Names) -> Iterator[Path]:
    """The block fills a hidden folder. If it succeeds, those files take their places."""
    make_folder(folder)
    with only_writer(folder):
        _remove_drafts(folder)
        try:
            (draft := folder / f".shardfuse-export-{uuid.uuid4().hex}").mkdir()
            yield draft
            _commit(draft, folder, names)
        finally:
            _remove_drafts(folder)


def write_json(path: Path, value: Any) -> Path:
    with create(path) as file:
        file.write(f"{json.dumps(value, indent=2, sort_keys=True)}\n".encode())
    return path


def _commit(draft: Path, folder: Path, names: Names) -> None:
    files = sorted(str(x.relative_to(draft)) for x in draft.rglob("*") if x.is_file())
    for path in (*(draft / name for name in files), draft, folder):
        sync(path)
    weights = [name for name in files if name == names.single or names.is_shard(name)]
    if weights:
        _replace_weights(draft, folder, names, weights)
    for name in sorted({*files} - {*weights, names.index}):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    sync(folder)


def _replace_weights(draft: Path, folder: Path, names: Names, weights: list[str]) -> None:
    """While several files change, an interim one leads readers to the new weights in the draft."""

    def put(file: Path, name: str) -> None:
        file.replace(folder / name)
        sync(folder)

    is_single, entry = weights == [names.single], draft / names.single
    if not is_single:
        index = json.loads((draft / names.index).read_bytes())
        places = {name: f"{draft.name}/{file}" for name, file in index["weight_map"].items()}
        entry = write_json(draft / _INTERIM_INDEX, index | {"weight_map": places})
    old, new = folder / _CONFIG, draft / _CONFIG
    # This setting knows no variants: it would give these weights to readers of any other.
    if names.variant is None and old.exists() and new.exists() and not _are_same(old, new):
        config = json.loads(new.read_bytes()) | {_WEIGHTS_SETTING: f"{draft.name}/{entry.name}"}
        put(write_json(draft / f".{_CONFIG}", config), _CONFIG)
    if not is_single:
        put(_twin(entry), names.index)
        (folder / names.single).unlink(missing_ok=True)
    for name in weights:
        put(_twin(draft / name), name)
    if is_single:
        (folder / names.index).unlink(missing_ok=True)
    else:
        put(draft / names.index, names.index)
    for name in filter(names.is_shard, set(os.listdir(folder)).difference(weights)):
        (folder / name).unlink()


def _are_same(first: Path, second: Path) -> bool:
    return first.read_bytes() == second.read_bytes()


def _twin(file: Path) -> Path:
    twin = file.with_name(f".{file.name}")
    try:
        twin.hardlink_to(file)
    except OSError:  # not every file system has links
        sync(shutil.copyfile(file, twin))
    return twin


def _remove_drafts(folder: Path) -> None:
    """But for one that an interim file leads to, as it does if a save was killed just then."""
    with suppress(OSError):
        leads = [*folder.glob("model.safetensors.index*.json"), *folder.glob(_CONFIG)]
        text = b"".join(file.read_bytes() for file in leads)
        for name in os.listdir(folder):
            if re.fullmatch(_DRAFT, name) and name.encode() not in text:
                shutil.rmtree(folder / name)
