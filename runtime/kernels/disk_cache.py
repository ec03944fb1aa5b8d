"""Compiled kernels on disk, named by a hash of all that went into them.

An entry is a file and its checksum, as loading a damaged library can crash the process. The
checksum's time of change is when the entry was last used.
"""

import atexit
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from shardfuse.errors import CompileError

MAX_BYTES = 512 << 20

# Seconds. Another process may be about to load, or still be building, what is newer.
_IN_USE, _ABANDONED = 60, 3600
_LOCK_TIMEOUT = 300
_OURS = re.compile(r"[0-9a-f]{32}\.")
# By folder, what this process has written since it last pruned.
_UNPRUNED_BYTES: dict[Path, int] = {}


def cached_file(
    folder: Path,
    ingredients: Iterable[str],
    suffix: str,
    build: Callable[[Path], None],
    max_bytes: int = MAX_BYTES,
) -> Path:
    """The file for these ingredients, which `build` writes unless some process already has."""
    name = hashlib.sha256("\0".join(ingredients).encode()).hexdigest()[:32] + suffix
    if not why_unusable(folder, to_write=False) and _is_intact(folder / name):
        return folder / name
    problem = why_unusable(folder, to_write=True)
    if problem is None:
        try:
            return _entry(folder / name, build, max_bytes)
        except OSError as error:
            problem = f"cannot be written ({error.strerror})"
    remedy = "set SHARDFUSE_CACHE_DIR to a folder that you alone can write to"
    try:
        spare = _spare_folder()
        path = _entry(spare / name, build, max_bytes)
    except OSError as error:
        raise CompileError(
            f"the kernel cache {folder} {problem}, and a temporary one failed ({error}); {remedy}"
        ) from error
    warnings.warn(
        f"the kernel cache {folder} {problem}, so {spare} stands in; {remedy}", stacklevel=1
    )
    return path


def why_unusable(folder: Path, to_write: bool) -> str | None:
    """Why a folder will not do. Kernels are code, so nobody else may be able to put one there."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return f"cannot be made ({error.strerror})"
    if status.st_uid not in (os.geteuid(), 0):
        return "belongs to another user"
    has_own_group = status.st_gid == status.st_uid
    if status.st_mode & (0o002 if has_own_group else 0o022):
        return "can be written by other users"
    if to_write and not (status.st_mode & 0o200 and os.access(folder, os.W_OK)):
        return "is read-only"
    return None


def _entry(path: Path, build: Callable[[Path], None], max_bytes: int) -> Path:
    with _lock(path.with_suffix(".lock")):
        if _is_intact(path):
            return path
        with tempfile.TemporaryDirectory(prefix=f"{path.stem}.", dir=path.parent) as workspace:
            build(built := Path(workspace, path.name))
            size = built.stat().st_size
            _checksum_path(built).write_bytes(_checksum(built))
            for file in (_checksum_path(built), built):
                file.chmod(0o600)
                os.replace(file, path.with_name(file.name))
    # Looking through a full cache takes as long as a compile, so most builds do not.
    unpruned = _UNPRUNED_BYTES.get(path.parent, max_bytes) + size
    _UNPRUNED_BYTES[path.parent] = 0 if unpruned > max_bytes // 128 else unpruned
    if unpruned > max_bytes // 128:
        _prune(path.parent, max_bytes)
    return path


def _is_intact(path: Path) -> bool:
    try:
        is_intact = _checksum_path(path).read_bytes() == _checksum(path)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        os.utime(_checksum_path(path))
    return is_intact


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".sha256")


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """It only spares other ranks the work, so a stuck holder, or no locks at all, stop nobody."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_TIMEOUT
    try:
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.01)
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)


def _prune(folder: Path, max_bytes: int) -> None:
    """Drops the entries that were used longest ago, and what killed builders have left."""
    entries: dict[str, list[tuple[os.DirEntry[str], os.stat_result]]] = {}
    now = time.time()
    for file in filter(lambda file: _OURS.match(file.name), os.scandir(folder)):
        with contextlib.suppress(OSError):  # another process may be pruning too
            if not file.is_dir():
                status = file.stat()
                entries.setdefault(file.name[:32], []).append((file, status))
            elif now - file.stat().st_mtime > _ABANDONED:
                shutil.rmtree(file)
    used = {key: max(status.st_mtime for _, status in files) for key, files in entries.items()}
    total = sum(status.st_size for files in entries.values() for _, status in files)
    for key in sorted(used, key=used.__getitem__):
        if total <= max_bytes or now - used[key] < _IN_USE:
            return
        for file, status in entries[key]:
            total -= status.st_size
            Path(file).unlink(missing_ok=True)


@cache
def _spare_folder() -> Path:
    """One that this user's ranks share; or, if someone else has taken its name, a new one."""
    folder = Path(tempfile.gettempdir(), f"shardfuse-{os.geteuid()}")
    if folder.is_symlink() or why_unusable(folder, to_write=True):
        folder = Path(tempfile.mkdtemp(prefix="shardfuse-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
