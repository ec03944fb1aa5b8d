"""Replaces the files of a `save_pretrained`, so that the weights are whole at every moment.

transformers reads the single file if there is one, and else the files that the index lists. Each
change between the earlier weights and the new ones is therefore one rename or one removal.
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

from shardfuse.files import make_folder, only_writer, sync

_DRAFT = r"\.shardfuse-export-[0-9a-f]{32}"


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


def write_index(path: Path, index: Any) -> None:
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _commit(draft: Path, folder: Path, names: Names) -> None:
    files = sorted(str(x.relative_to(draft)) for x in draft.rglob("*") if x.is_file())
    for path in (*(draft / name for name in files), draft, folder):
        sync(path)
    shards = [name for name in files if names.is_shard(name)]
    others = [name for name in files if name not in (*shards, names.single, names.index)]
    if shards:
        # The new shards may have the earlier ones' names, so for a moment they are read in place.
        index = json.loads((draft / names.index).read_bytes())
        places = {name: f"{draft.name}/{file}" for name, file in index["weight_map"].items()}
        write_index(interim := draft / ".index", index | {"weight_map": places})
        sync(interim)
        interim.replace(folder / names.index)
        sync(folder)
        (folder / names.single).unlink(missing_ok=True)
    elif names.single in files:
        (draft / names.single).replace(folder / names.single)
    for name in others:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    sync(folder)
    if shards:
        for name in shards:
            _twin(draft / name).replace(folder / name)
        sync(folder)
        (draft / names.index).replace(folder / names.index)
    elif names.single in files:
        (folder / names.index).unlink(missing_ok=True)
    else:
        return
    sync(folder)
    for name in filter(names.is_shard, set(os.listdir(folder)).difference(shards)):
        (folder / name).unlink()


def _twin(file: Path) -> Path:
    twin = file.with_name(f".{file.name}")
    try:
        twin.hardlink_to(file)
    except OSError:  # not every file system has links
        sync(shutil.copyfile(file, twin))
    return twin


def _remove_drafts(folder: Path) -> None:
    """But for one that an index lists, as it does if a save was killed at that moment."""
    with suppress(OSError):
        indices = b"".join(x.read_bytes() for x in folder.glob("model.safetensors.index*.json"))
        for name in os.listdir(folder):
            if re.fullmatch(_DRAFT, name) and name.encode() not in indices:
                shutil.rmtree(folder / name)
