import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardfuse import FusionDefinition
from shardfuse.errors import CompileError
from shardfuse.runtime.cpu_backend import cpu_backend
from shardfuse.runtime.disk_cache import cached_file


def negate():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    return fd.execute([torch.ones(3)])[0].tolist()


def test_kernels_are_read_back_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(folder := tmp_path / "a cache"))
    assert negate() == [-1, -1, -1]
    (kernel,) = folder.iterdir()
    before = kernel.stat()
    cpu_backend.cache_clear()
    assert negate() == [-1, -1, -1]
    assert (kernel.stat().st_ino, kernel.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_racing_builders_build_once(tmp_path):
    builds = []

    def build(path):
        builds.append(path)
        path.write_text("built")

    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: cached_file(tmp_path, ["a"], ".so", build), range(8)))
    assert len(builds) == 1 and [path.read_text() for path in paths] == ["built"]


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
        ("SHARDFUSE_CACHE_DIR", "/dev/null/cache", "set SHARDFUSE_CACHE_DIR"),
    ],
)
def test_what_stops_a_build_is_named(monkeypatch, tmp_path, flag, value, message):
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(flag, value)
    with pytest.raises(CompileError, match=message):
        negate()
