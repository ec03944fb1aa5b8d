"""Stops a save at each of its file operations in turn, with an error or as a kill would."""

import errno
import itertools
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from shardfuse.errors import ShardfuseError

OPERATIONS = [(os, "fsync"), (os, "replace"), (os, "link"), (os, "unlink"), (os, "mkdir")]


@contextmanager
def before_each_operation(act):
    def watched(original):
        def operation(*arguments, **named):
            act()
            return original(*arguments, **named)

        return operation

    with ExitStack() as stack:
        for owner, name in (*OPERATIONS, (Path, "open")):
            stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        yield


def as_if_killed(folder, save):
    """Copies of the folder as it was before each operation."""
    copies, busy = [], []

    def take_copy():
        if not busy:
            busy.append(True)
            copies.append(shutil.copytree(folder, f"{folder}-killed-{len(copies)}"))
            busy.clear()

    with before_each_operation(take_copy):
        save()
    return [*map(Path, copies)]


def after_each_failure(folder, save):
    """Copies of the folder, each after a save into it, with whether that raised."""
    for failing in itertools.count():
        copy, count = shutil.copytree(folder, f"{folder}-failed-{failing}"), itertools.count()

        def fail(count=count, failing=failing):
            if next(count) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with before_each_operation(fail):
                save(Path(copy))
        except ShardfuseError as error:
            assert "No space left" in str(error)
            yield Path(copy), True
        else:
            if next(count) <= failing:
                return
            yield Path(copy), False
