"""Attention's backward, as the first release recorded and saved it."""

import torch
import torch.nn.functional as F

from shardfuse import DeviceMesh, FusionDefinition
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from shardfuse.segmenter import SegmentedFusion
from tests.programs import shard
from tests.segmenter.test_files import SAVED


def gradients_in_a_ring():
    with FusionDefinition() as fd:
        gradient, *heads = given = [fd.define_tensor([1, 2, 6, 4]) for _ in range(4)]
        output, logsumexp, *stream = fd.ops.sdpfa_fwd(*heads, is_causal=True)
        for x in fd.ops.sdpfa_bwd(gradient, *heads, output, logsumexp, None, True, *stream, None):
            fd.add_output(x)
        for x in given:
            shard(x, DeviceMesh(range(2)), 2)
    return fd


def test_it_still_matches_its_fusion_and_runs():
    saved = SegmentedFusion.load(SAVED / "v1_ring_backward.json", gradients_in_a_ring().fusion)
    gradient, *heads = given = list(torch.randn(4, 1, 2, 6, 4))
    _, expected = torch.autograd.functional.vjp(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), tuple(heads), gradient
    )
    found = simulate(
        2, lambda job: Executor(saved, job).run([x.chunk(2, 2)[job.rank()] for x in given])
    )
    torch.testing.assert_close([torch.cat(x, 2) for x in zip(*found, strict=True)], list(expected))
