"""Keeps a dry run's script from changing files.

Python's file functions, and those of the usual libraries, are pointed at a `Draft`, so that the
script goes on as if it had written. What gets past them, the kernel refuses.
"""

import contextlib
import functools
import importlib.util
import json
import os
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from shardfuse.commands.draft import Draft
from shardfuse.commands.landlock import write_only_in
from shardfuse.files import write_whole
from shardfuse.frontend.pytorch.files.weight_files import DTYPES

Use = Callable[[Draft, Path], Path]
# Given a call's arguments by name, how it uses a path. None leaves the path alone.
Choice = Callable[[Mapping[str, Any]], Use | None]


def _always(use: Use) -> Choice:
    return lambda _: use


def _by_mode(given: Mapping[str, Any]) -> Use | None:
    if given.get("opener"):  # it calls os.open
        return None
    mode = set(given.get("mode", "r"))
    if "w" in mode:
        return Draft.to_overwrite
    return Draft.to_change if mode & set("ax+") else Draft.to_read


def _by_flags(given: Mapping[str, Any]) -> Use:
    if given["flags"] & os.O_TRUNC:
        return Draft.to_overwrite
    writes = given["flags"] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    return Draft.to_change if writes else Draft.to_read


def _by_database(given: Mapping[str, Any]) -> Use | None:
    return None if given.get("uri") or given["database"] in ("", ":memory:") else Draft.to_change


_READ, _LIST, _NAME = map(_always, (Draft.to_read, Draft.to_list, Draft.to_name))
_CHANGE, _OVERWRITE = map(_always, (Draft.to_change, Draft.to_overwrite))

# Functions, and their leading parameters. One that is no path has None.
_FUNCTIONS: dict[str, dict[str, Choice | None]] = {
    "builtins.open io.open tarfile.bltn_open bz2._builtin_open": {"file": _by_mode, "mode": None},
    "os.open": {"path": _by_flags, "flags": None},
    "os.stat os.lstat os.access os.readlink os.chdir os.listxattr os.getxattr": {"path": _READ},
    "os.listdir": {"path": _LIST},
    "os.mkdir os.mkfifo os.remove os.unlink": {"path": _NAME},
    "os.rmdir shutil.rmtree os.truncate": {"path": _CHANGE},
    "os.chmod os.chown os.utime os.setxattr os.removexattr": {"path": _CHANGE},
    "os.rename os.replace": {"src": _NAME, "dst": _NAME},
    "os.link": {"src": _CHANGE, "dst": _NAME},
    "os.symlink": {"src": None, "dst": _NAME},
    "sqlite3.connect": {"database": _by_database},
    "torch.save torch.serialization.save": {"obj": None, "f": _OVERWRITE},
    "torch.load torch.serialization.load": {"f": _READ},
    "safetensors.torch.save_file": {"tensors": None, "filename": _OVERWRITE},
    "safetensors.numpy.save_file": {"tensor_dict": None, "filename": _OVERWRITE},
    "safetensors.safe_open safetensors.torch.load_file safetensors.numpy.load_file": {
        "filename": _READ
    },
    "tokenizers.Tokenizer.save": {"self": None, "path": _OVERWRITE},
    "tokenizers.Tokenizer.from_file": {"path": _READ},
}


class Sandbox(contextlib.ExitStack):
    """Holds from now until it is closed. If `is_final`, the kernel's part never ends."""

    def __init__(self, is_final: bool) -> None:
        super().__init__()
        self._lock, self._thread = threading.RLock(), threading.local()
        made = tempfile.TemporaryDirectory(prefix="shardfuse-", ignore_cleanup_errors=True)
        scratch = Path(self.enter_context(made)).resolve()
        (temporary := scratch / "tmp").mkdir()
        real_folders = [temporary, *_download_caches()]
        self._draft = Draft(scratch / "root", real_folders)
        # This thread starts before the kernel's rules do, and so is free of them.
        self._free = self.enter_context(ThreadPoolExecutor(1))
        self._free.submit(setattr, self._thread, "is_direct", True).result()
        self.enter_context(mock.patch.dict(os.environ, TMPDIR=str(temporary)))
        self.enter_context(mock.patch.object(tempfile, "tempdir", str(temporary)))
        self._redirect_functions()
        if is_final and not write_only_in([scratch, Path("/dev"), *real_folders]):
            print(
                "shardfuse: this kernel lacks Landlock, so files are safe from the script's "
                "Python code, but not from native libraries or programs that it starts",
                file=sys.stderr,
            )

    def write_for_real(self, path: Path, text: str) -> None:
        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text)

        self._free.submit(write).result()

    def _redirect_functions(self) -> None:
        redirected: dict[str, Any] = {"os.scandir": functools.partial(self._scandir, os.scandir)}
        for names, parameters in _FUNCTIONS.items():
            for name in names.split():
                with contextlib.suppress(ImportError, AttributeError):
                    real = pkgutil.resolve_name(name)
                    needs_values = name == "safetensors.torch.save_file"
                    function = functools.partial(_save_shapes, real) if needs_values else real
                    # A partial, like a built-in function, does not become a method in a class.
                    call = functools.partial(self._call, function, parameters)
                    functools.update_wrapper(call, real, updated=())
                    is_method = "self" in parameters
                    redirected[name] = functools.partialmethod(call) if is_method else call
        for name, call in redirected.items():
            self.enter_context(mock.patch(name, call))

    def _call(
        self,
        function: Callable[..., Any],
        parameters: Mapping[str, Choice | None],
        /,
        *arguments: Any,
        **named: Any,
    ) -> Any:
        if getattr(self._thread, "is_direct", False):
            return function(*arguments, **named)
        given = dict(zip(parameters, arguments, strict=False)) | named
        if parameters.get("path") is _LIST and given.get("path") is None:
            given["path"] = "."
        uses = {
            name: use
            for name, choice in parameters.items()
            if choice and isinstance(given.get(name), str | bytes | os.PathLike)
            if (use := choice(given))
        }
        if not uses:
            return function(*arguments, **named)
        first = given[next(iter(uses))]
        self._thread.is_direct = True
        try:
            for name, use in uses.items():
                folder = given.get(f"{name}_dir_fd", given.get("dir_fd"))
                given[name] = self._in_draft(given[name], folder, use)
            leading = [given.pop(name) for name in list(parameters)[: len(arguments)]]
            return function(*leading, *arguments[len(leading) :], **given)
        except OSError as error:
            if error.filename:
                error.filename = os.fspath(first)
            raise
        finally:
            self._thread.is_direct = False

    def _in_draft(self, path: Any, folder: int | None, use: Use) -> Any:
        start = "" if folder is None else os.readlink(f"/proc/self/fd/{folder}")
        absolute = Path(os.path.abspath(os.path.join(start, os.fsdecode(path))))
        with self._lock:
            chosen = use(self._draft, absolute)
        if chosen == absolute or not os.fspath(path):
            return path
        return os.fsencode(chosen) if isinstance(path, bytes) else str(chosen)

    def _scandir(self, scandir: Callable[..., Any], path: Any = ".") -> Any:
        """The real one would show the draft's links, and its paths."""
        if self._call(lambda path: path, {"path": _LIST}, path) is path:
            return scandir(path)
        return _Entries(_Entry(name, os.path.join(path, name)) for name in os.listdir(path))


@dataclass(frozen=True)
class _Entry:
    """An `os.DirEntry`, which Python code cannot make."""

    name: str
    path: str

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self)

    def is_junction(self) -> bool:
        return False


class _Entries(Iterator[_Entry], contextlib.ExitStack):
    """What `os.scandir` returns: an iterator that can be closed."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        super().__init__()
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)


def _save_shapes(
    save_file: Callable[..., None],
    tensors: Mapping[str, torch.Tensor],
    filename: str,
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> None:
    """safetensors cannot save meta tensors. They become zeros, in a file that takes no space."""
    if not any(tensor.is_meta for tensor in tensors.values()):
        return save_file(tensors, filename, metadata, **options)
    header: dict[str, Any] = {"__metadata__": metadata or {}}
    type_names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entry = {"dtype": type_names[tensor.dtype], "shape": tensor.shape}
        header[name] = {**entry, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _download_caches() -> list[Path]:
    """What a dry run downloads is real, and is worth keeping."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    home = Path(os.environ.get("HF_HOME", usual))
    hub = Path(os.environ.get("HF_HUB_CACHE", home / "hub"))
    folders = [hub, *(home / name for name in ("xet", "modules", "datasets"))]
    folders = folders if importlib.util.find_spec("huggingface_hub") else []
    folders = [folder.expanduser() for folder in (*folders, Path(torch.hub.get_dir()))]
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return folders
