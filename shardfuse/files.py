"""Writes files for the user, whole or not at all."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """An earlier file stays until the new one is on the disk. Of several writers, the last wins."""
    given, data = Path(path), text.encode(errors="replace")
    if given.exists() and not given.is_file():  # a pipe or a device must not be replaced
        given.write_bytes(data)
        return
    target = given.resolve()  # nor must a link
    temporary = target.with_name(f".shardfuse-{uuid.uuid4().hex}")
    try:
        with create(temporary) as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(given)) from None
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def create(path: Path) -> Iterator[BinaryIO]:
    """A file that must be new. What the block writes is on the disk when it ends."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Puts a file's contents on the disk, or a folder's names."""
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:  # some file systems do not do it for a folder
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


def make_folder(path: Path) -> None:
    """With its parents. Several processes may do so at once."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        with suppress(PermissionError):  # a folder may take new names and not show them
            sync(folder.parent)


@contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    """Waits for others that write there, if the file system has locks. A kill lets go of it."""
    with _opened(folder) as descriptor:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # a child that was forked meanwhile would keep the lock
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
