"""Writes a file for the user, whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """An earlier file stays until the new one is on the disk. Of several writers, the last wins."""
    given, data = Path(path), text.encode(errors="replace")
    if given.exists() and not given.is_file():  # a pipe or a device must not be replaced
        given.write_bytes(data)
        return
    target = given.resolve()  # nor must a link
    temporary = target.with_name(f".shardfuse-{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(given)) from None
    finally:
        temporary.unlink(missing_ok=True)
