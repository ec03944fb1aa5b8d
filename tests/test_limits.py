"""What is too large is refused, and what is kept between calls is bounded."""

import gc
import os
import weakref

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition
from shardfuse.errors import LimitError
from shardfuse.limits import MAX_FILE_BYTES, MAX_MESH_SIZE, MAX_TENSOR_RANK
from shardfuse.multidevice.execution.executor import MAX_BOUND_SIZES, MAX_BOUND_STRIDES, Executor
from shardfuse.segmenter import SegmentedFusion


def negations(ndim, count=1):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1] * ndim)
        for _ in range(count):
            x = fd.ops.neg(x)
        fd.add_output(x)
    return fd


def test_tensor_rank():
    x = torch.randn([2] * MAX_TENSOR_RANK)
    assert torch.equal(negations(x.ndim).execute([x])[0], -x)
    with pytest.raises(LimitError, match="T0 has 17 dimensions, and the limit is 16; merge"):
        negations(x.ndim + 1).execute([x[None]])


def test_ops(monkeypatch):
    monkeypatch.setattr("shardfuse.multidevice.execution.planner.MAX_OPS", 5)
    negations(1, 5).explain([torch.ones(2)])
    with pytest.raises(LimitError, match="has 6 ops, and the limit is 5; cut it"):
        negations(1, 6).explain([torch.ones(2)])


def test_mesh_size():
    assert DeviceMesh(range(MAX_MESH_SIZE)).size == MAX_MESH_SIZE
    with pytest.raises(LimitError, match="a mesh has 65,537 ranks"):
        DeviceMesh(range(MAX_MESH_SIZE + 1))


def test_file_size(tmp_path):
    (path := tmp_path / "large.json").touch()
    os.truncate(path, MAX_FILE_BYTES + 1)
    with pytest.raises(LimitError, match=r"large\.json has 134,217,729 bytes"):
        SegmentedFusion.load(path)


@pytest.mark.parametrize(
    ("most", "make"),
    [
        (MAX_BOUND_SIZES, lambda n: torch.ones(2 + n)),
        (MAX_BOUND_STRIDES, lambda n: torch.ones(1000)[:: 2 + n][:4]),
    ],
)
def test_old_calls_are_forgotten(most, make):
    executor, calls = Executor(negations(1).fusion), []
    for n in range(most + 10):
        assert executor.run([x := make(n)])[0].tolist() == [-1] * len(x)
        calls.append(weakref.ref(executor.latest))
    gc.collect()
    assert [call() is not None for call in calls] == [False] * 10 + [True] * most
