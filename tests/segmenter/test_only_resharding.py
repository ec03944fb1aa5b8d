"""`only_segment_resharding_exprs=True` gives the right result, or an error, through every entry."""

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition, FusionExecutorCache
from shardfuse.errors import ShardingError
from shardfuse.multidevice import MultiDeviceExecutor, shard_tensor
from shardfuse.multidevice.simulator import simulate
from shardfuse.segmenter import (
    SegmentCandidateFinder,
    SegmentCandidateFinderOptions,
    SegmentedFusion,
)
from tests.programs import shard

FLAG = SegmentCandidateFinderOptions(only_segment_resharding_exprs=True)
X = torch.arange(36.0).view(6, 6) % 7
EXPECTED = [X.sum(0) + X.sum(1), (X @ X).relu().sum(1), X.cumsum(0) - X.amax(1)]


def define(axis):
    """No one kernel computes any of the outputs. An axis of None leaves out the mesh."""
    with FusionDefinition() as fd:
        x, ops = fd.define_tensor([6, 6]), fd.ops
        outputs = [
            ops.add(ops.sum(x, [0]), ops.sum(x, [1])),
            ops.sum(ops.relu(ops.matmul(x, x)), [1]),
            ops.sub(ops.cumsum(x, 0), ops.max(x, [1])),
        ]
        for output in outputs:
            fd.add_output(whole := ops.set(output))
            if axis is not None:
                shard(whole, DeviceMesh([0, 1]))
        if axis is not None:
            shard(x, DeviceMesh([0, 1]), axis)
    return fd


def cache(fd, inputs, path):
    return FusionExecutorCache(fd.fusion, FLAG).execute(inputs)


def assigned_cache(fd, inputs, path):
    fd.fec = FusionExecutorCache(fd.fusion, FLAG)
    fd.check(inputs)
    return fd.validate(inputs, _disable_options=["stitch", "horizontal", "recompute"])


def segment(fd, inputs, path):
    fd.fec = FusionExecutorCache(fd.fusion, FLAG)
    return FusionExecutorCache(fd.segment(inputs), FLAG).execute(inputs)


def saved(fd, inputs, path):
    FusionExecutorCache(fd.fusion, FLAG).segment(inputs).save(path)
    return FusionExecutorCache(SegmentedFusion.load(path, fd.fusion)).execute(inputs)


def finder(fd, inputs, path):
    segmented = SegmentCandidateFinder.segment(fd.fusion, inputs, FLAG)
    return FusionExecutorCache(segmented).execute(inputs)


def finder_after_planning(fd, inputs, path):
    planned = fd.segment(inputs).fusion
    segmented = SegmentCandidateFinder.segment(planned, None, FLAG, can_merge=lambda *group: False)
    return FusionExecutorCache(segmented).execute(inputs)


def multi_device_executor(fd, inputs, path):
    """It takes no options, and always cuts so."""
    return MultiDeviceExecutor(fd.fusion).run(inputs)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(
    "entry",
    [cache, assigned_cache, segment, saved, finder, finder_after_planning, multi_device_executor],
)
def test_an_entry_is_right_or_refuses(entry, axis, tmp_path):
    def run(job):
        fd, path = define(axis), tmp_path / f"{job.rank()}.json"
        inputs = [X if axis is None else shard_tensor(X, fd.fusion.inputs()[0])]
        if entry is finder and axis is not None:
            with pytest.raises(ShardingError, match=r"not worked out; use fd\.segment"):
                entry(fd, inputs, path)
        else:
            torch.testing.assert_close(entry(fd, inputs, path), EXPECTED)

    simulate(1 if axis is None else 2, run)
