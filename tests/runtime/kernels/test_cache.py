import multiprocessing
import os
import shutil
import signal
import stat
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest
import torch

from shardfuse import FusionDefinition
from shardfuse.errors import CompileError
from shardfuse.runtime.cpu.backend import cpu_backend
from shardfuse.runtime.kernels import disk_cache
from shardfuse.runtime.kernels.disk_cache import cached_file


def negate():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    return fd.execute([torch.ones(3)])[0].tolist()


def kernels_in(folder):
    return [path for path in folder.glob("*.so") if b"shardfuse_pointwise" in path.read_bytes()]


def entry(folder, key="a", text="built", **options):
    return cached_file(folder, [key], ".so", lambda path: path.write_text(text), **options)


@pytest.fixture(autouse=True)
def spare(monkeypatch, tmp_path_factory):
    """The folder that stands in for an unfit one."""
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path_factory.mktemp("tmp")))
    disk_cache._spare_folder.cache_clear()
    yield temporary / f"shardfuse-{os.geteuid()}"
    disk_cache._spare_folder.cache_clear()


def in_processes(count, work):
    """Forked, as importing torch again would take most of the test's time."""
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for step in (BaseProcess.start, BaseProcess.join):
        for process in processes:
            step(process)
    return [process.exitcode for process in processes]


def test_kernels_are_read_back_from_disk_unless_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(folder := tmp_path / "a cache"))
    assert negate() == [-1, -1, -1]
    (kernel,) = kernels_in(folder)
    before = kernel.stat()
    cpu_backend.cache_clear()
    assert negate() == [-1, -1, -1]
    assert (kernel.stat().st_ino, kernel.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, kernel)] == [0o700, 0o600]

    # In another folder, as this process has the first file mapped.
    shutil.copytree(folder, copy := tmp_path / "copy")
    os.truncate(copy / kernel.name, before.st_size // 2)
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(copy))
    assert negate() == [-1, -1, -1]
    assert (copy / kernel.name).stat().st_size == before.st_size


def test_the_key_holds_the_compiler_and_its_target(monkeypatch, tmp_path):
    """One command, which stands for another compiler or processor each time."""
    (compiler := tmp_path / "cxx").write_text('#!/bin/sh\nexec g++ "$@" -D"$FEATURE"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(tmp_path))
    for feature in ("OLD", "NEW"):
        monkeypatch.setenv("FEATURE", feature)
        cpu_backend.cache_clear()
        negate()
    assert len(kernels_in(tmp_path)) == 2


def test_eight_racing_processes_build_once(tmp_path):
    start = multiprocessing.get_context("fork").Barrier(8)

    def build(path):
        (tmp_path / f"built by {os.getpid()}").touch()
        time.sleep(0.2)
        path.write_text("built")

    def race():
        start.wait()
        assert cached_file(tmp_path, ["a"], ".so", build).read_text() == "built"

    assert in_processes(8, race) == [0] * 8
    assert len(list(tmp_path.glob("built by *"))) == 1


def test_a_kill_in_mid_write(tmp_path):
    def build(path):
        path.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_processes(1, lambda: cached_file(tmp_path, ["a"], ".so", build)) == [-signal.SIGKILL]
    (workspace,) = filter(Path.is_dir, tmp_path.iterdir())
    os.utime(workspace, (0, 0))
    assert entry(tmp_path).read_text() == "built"
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".sha256", ".so"]


def test_a_read_only_folder_is_still_read(tmp_path, spare):
    kept = entry(tmp_path)
    tmp_path.chmod(0o500)
    assert entry(tmp_path, text="again") == kept and kept.read_text() == "built"
    with pytest.warns(UserWarning, match="is read-only.*set SHARDFUSE_CACHE_DIR"):
        assert entry(tmp_path, "new").parent == spare
    tmp_path.chmod(0o700)


def test_a_folder_that_others_can_write_is_not_trusted(tmp_path, spare):
    entry(tmp_path, text="planted")
    tmp_path.chmod(0o777)
    spare.mkdir()
    spare.chmod(0o777)
    with pytest.warns(UserWarning, match="can be written by other users"):
        path = entry(tmp_path)
    assert path.read_text() == "built" and path.parent not in (tmp_path, spare)


def test_a_folder_that_cannot_be_made(spare):
    with pytest.warns(UserWarning, match="/dev/null/cache cannot be made"):
        assert entry(Path("/dev/null/cache")).parent == spare


def test_the_least_recently_used_entries_go(tmp_path):
    (users := tmp_path / "notes.txt").write_text("x" * 9000)
    paths = [entry(tmp_path, key, "x" * 1000) for key in "abc"]
    for age, path in enumerate([users, *paths]):
        for file in tmp_path.glob(f"{path.stem}.*"):
            os.utime(file, (age, age))
    entry(tmp_path, "a")
    entry(tmp_path, "d", "x" * 1000, max_bytes=3500)
    assert [path.exists() for path in (users, *paths)] == [True, True, False, True]


def test_a_failed_build_leaves_no_entry(tmp_path):
    def build(path):
        path.write_text("half")
        raise CompileError("stopped")

    with pytest.raises(CompileError, match="stopped"):
        cached_file(tmp_path, ["a"], ".so", build)
    assert not list(tmp_path.glob("**/*.so"))


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("CXX", "no-such-compiler", r"no-such-compiler.*install g\+\+"),
        ("PATH", "", r"none is on PATH; install g\+\+"),
    ],
)
def test_what_stops_a_build_is_named(monkeypatch, tmp_path, flag, value, message):
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(flag, value)
    with pytest.raises(CompileError, match=message):
        negate()
