import errno
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import shardfuse as sf
from shardfuse.files import write_whole


@contextmanager
def full_disk():
    """A write stops after a few bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def trace_nothing(path):
    with sf.trace(path):
        pass


@pytest.mark.parametrize("kind", ["save", "draw", "trace"])
def test_a_write_that_fails_leaves_the_earlier_file(tmp_path, kind):
    with sf.FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([4])))
    segmented = fd.segment([torch.ones(4)])
    writers = {"save": segmented.save, "draw": segmented.draw, "trace": trace_nothing}
    (path := tmp_path / "file").write_text("earlier")
    with pytest.raises(OSError) as raised, full_disk():
        writers[kind](path)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_writers_of_one_path_never_mix(tmp_path):
    path, texts = tmp_path / "file", [str(rank) * 50_000 * rank for rank in range(1, 5)]

    def write_and_read(text):
        write_whole(path, text)
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, texts * 4)) <= set(texts)
    assert list(tmp_path.iterdir()) == [path]


def test_links_permissions_and_pipes_stay(tmp_path):
    (private := tmp_path / ("long" * 63)).touch(mode=0o600)
    (link := tmp_path / "link").symlink_to(private)
    write_whole(link, "é")
    assert link.is_symlink() and private.read_bytes() == "é".encode()
    assert private.stat().st_mode & 0o777 == 0o600
    reading, writing = os.pipe()
    with open(reading) as source:
        with open(writing):
            write_whole(f"/dev/fd/{writing}", "piped")
        assert source.read() == "piped"
