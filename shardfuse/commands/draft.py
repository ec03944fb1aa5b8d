"""A draft of the file system: a script sees its own changes, and the real files stay as they are.

The draft starts as one link to the real root. To change an entry, each linked folder above it
becomes a folder of links, and nothing is ever written through a link:

    root -> /        after writing /run/log:    root/usr -> /usr
                                                root/run/data -> /run/data
                                                root/run/log
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path


class Draft:
    """Each `to_` method takes an absolute path, and returns the one to use in its place."""

    def __init__(self, root: Path, real_folders: Sequence[Path]) -> None:
        """Changes inside `real_folders` are really made."""
        root.symlink_to("/")
        self._root = root
        self._real_folders = [folder.resolve() for folder in real_folders]
        self._unlisted: dict[Path, Path] = {}  # folders that may be crossed, but not read

    def to_list(self, path: Path) -> Path:
        at, parts = self._root, self._outside(path).parts[1:]
        for depth, part in enumerate(parts):
            if at.is_symlink():
                return at.parent.joinpath(at.readlink(), *parts[depth:])
            at = self._child(at, part)
        return at.parent / at.readlink() if at.is_symlink() else at

    def to_read(self, path: Path) -> Path:
        found, real = self.to_list(path), self._outside(path)
        return real if found.is_dir() and os.path.isdir(real) else found

    def to_name(self, path: Path) -> Path:
        """For making, renaming or removing the entry itself."""
        path = self._outside(path)
        if self._is_real(path):
            return path
        at = self._root
        for part in path.parts[1:]:
            if at.is_symlink():
                self._open_up(at)
            at = self._child(at, part)
        return at

    def to_change(self, path: Path, keeps_contents: bool = True) -> Path:
        at = self.to_name(path)
        if at.is_symlink() and at.is_relative_to(self._root):
            if (real := at.resolve()).is_dir():
                self._open_up(at)
            else:
                at.unlink()
                if real.is_file() and keeps_contents:
                    shutil.copy2(real, at)
                elif real.exists():
                    at.touch()
        return at

    def to_overwrite(self, path: Path) -> Path:
        return self.to_change(path, keeps_contents=False)

    def _outside(self, path: Path) -> Path:
        """A script can come by the draft's own paths, as a file's `name` or the working folder."""
        return "/" / path.relative_to(self._root) if path.is_relative_to(self._root) else path

    def _is_real(self, path: Path) -> bool:
        if path.parts[1:2] in (("dev",), ("proc",)) and not path.is_relative_to("/dev/shm"):
            return True
        places = (path.parent.resolve(), path.resolve())  # a link may lead in, or out
        return all(any(map(place.is_relative_to, self._real_folders)) for place in places)

    def _open_up(self, link: Path) -> None:
        real = link.parent / link.readlink()
        try:
            names = os.listdir(real)
        except PermissionError:
            names, self._unlisted[link] = [], real
        link.unlink()
        link.mkdir()
        for name in names:
            os.symlink(real / name, link / name)

    def _child(self, folder: Path, name: str) -> Path:
        child, real = folder / name, self._unlisted.get(folder)
        if real is not None and os.path.lexists(real / name) and not os.path.lexists(child):
            child.symlink_to(real / name)
        return child
