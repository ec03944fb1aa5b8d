"""Has the kernel refuse writes, which also binds native code and child processes."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

# From linux/landlock.h and linux/prctl.h. The C library has no wrappers.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
# Writing, removing files, making anything, and moving. Removing an empty folder loses nothing.
_CHANGES = sum(1 << bit for bit in (1, *range(5, 14)))
_TRUNCATE = 1 << 14  # since version 3


def write_only_in(folders: Iterable[Path]) -> bool:
    """Binds this thread and all that it starts, for good. Returns whether the kernel could."""
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes) -> int:
        return int(libc.syscall(*(ctypes.c_long(x) if type(x) is int else x for x in arguments)))

    if (version := call(_CREATE_RULESET, 0, 0, _ASK_VERSION)) < 2:  # 1 forbids most renames
        return False
    rights = _CHANGES | _TRUNCATE * (version >= 3)
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_bound = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_bound
