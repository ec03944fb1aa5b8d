"""Memory that several ranks of one host have mapped."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable


def shared_zeros(
    length: int, is_first: bool, exchange: Callable[[str], list[str]]
) -> mmap.mmap | None:
    """None on every rank unless all can map them. `exchange` gives each rank's message."""
    memory, path = None, ""
    with contextlib.ExitStack() as until_mapped:
        with contextlib.suppress(OSError):
            if is_first:
                made = tempfile.NamedTemporaryFile(prefix="shardfuse-", dir="/dev/shm")  # noqa: SIM115
                os.posix_fallocate(until_mapped.enter_context(made).fileno(), 0, length)
                path = made.name
        path = exchange(path)[0]
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), length)
        return memory if all(exchange("" if memory is None else "mapped")) else None
