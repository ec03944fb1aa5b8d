"""Compiled kernels on disk, named by a hash of all that went into them."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from shardfuse.errors import CompileError


def cached_file(
    folder: Path, ingredients: Iterable[str], suffix: str, build: Callable[[Path], None]
) -> Path:
    """The file for these ingredients, which `build` writes unless some process already has."""
    path = folder / (hashlib.sha256("\0".join(ingredients).encode()).hexdigest()[:32] + suffix)
    if path.exists():
        return path
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The lock spares the other ranks of a host the work. The rename is what keeps readers safe.
        with open(lock_path := path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=folder) as workspace:
                    build(built := Path(workspace, path.name))
                    os.replace(built, path)
            lock_path.unlink(missing_ok=True)
    except OSError as error:
        raise CompileError(
            f"cannot write to the kernel cache {folder}: {error}; "
            "set SHARDFUSE_CACHE_DIR to a folder that you can write to"
        ) from error
    return path
