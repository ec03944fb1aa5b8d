"""Four neighbouring elements share a Philox block, and no number shows how a kernel got it."""

import itertools
import re

import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, FusionExecutorCache
from shardfuse.codegen.cuda.schedule import Gpu
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cuda.nvrtc import compile_cuda
from shardfuse.runtime.reference.evaluate import evaluate_reference
from shardfuse.segmenter import SegmentedFusion
from tests.codegen.cuda.test_cuda import sampled
from tests.emulator.driver import new_emulator
from tests.launchers import SAVED
from tests.programs import Program, check_on_rank, shard

# Each of Philox's ten rounds multiplies by this once. PTX writes it signed or not.
MULTIPLIER = re.compile(rf"mul\S+\s.*, ({0xCD9E8D57}|{0xCD9E8D57 - 2**32});")


def noise(ops, x, draw="uniform"):
    return getattr(ops, draw)(0, 1, x.shape(), rng_seed=-3, rng_offset=5, dtype=x.dtype())


def dropout(ops, x):
    return ops.where(ops.lt(noise(ops, x), 0.75), x, 0)


def rescaled(ops, x):
    drawn = ops.mul(x, noise(ops, x))
    return ops.sub(drawn, ops.max(drawn, [1], keepdim=True))


def noisy_transpose(ops, x):
    turned = ops.permute(x, [1, 0])
    return ops.add(turned, noise(ops, turned))


def shifted(ops, x):
    drawn = ops.add(x, noise(ops, x))
    return ops.cat([x, drawn], 1)


PROGRAMS = {
    "pointwise": dropout,
    "normal": lambda ops, x: ops.add(x, noise(ops, x, "normal")),
    "along rows": lambda ops, x: ops.max(dropout(ops, x), [1]),
    "across rows": lambda ops, x: ops.max(dropout(ops, x), [0]),
    "two passes": rescaled,
    "transposed input": noisy_transpose,
    "transposed noise": lambda ops, x: ops.permute(dropout(ops, x), [1, 0]),
    "joined": shifted,
    "cut": lambda ops, x: ops.slice(dropout(ops, x), [0, 1], [2, 5]),
}


def dropout_then_noise():
    with FusionDefinition() as fd:
        fd.add_output(PROGRAMS["normal"](fd.ops, dropout(fd.ops, fd.define_tensor([-1, -1]))))
    return fd


@pytest.mark.parametrize(
    ("name", "dtype", "blocks"),
    [
        ("pointwise", DataType.Float, 1),  # for 4 elements
        ("pointwise", DataType.BFloat16, 2),  # for 8
        ("normal", DataType.Float, 2),  # for 4, which take two numbers each
        ("two passes", DataType.Float, 1),
    ],
    ids=str,
)
def test_a_thread_runs_one_philox_for_four_numbers(name, dtype, blocks):
    seeds = torch.tensor(1), torch.tensor(2)  # unknown to the compiler, which so folds no round
    with FusionDefinition() as fd:
        x, stream = fd.define_tensor([-1, -1], dtype=dtype), list(map(fd.from_pytorch, seeds))
        draw = fd.ops.normal if name == "normal" else fd.ops.uniform
        drawn = fd.ops.mul(x, draw(0, 1, x.shape(), rng_seed=stream[0], rng_offset=stream[1]))
        if name == "two passes":
            drawn = fd.ops.sub(drawn, fd.ops.max(drawn, [1], keepdim=True))
        fd.add_output(fd.ops.cast(drawn, dtype))
    given = torch.empty(64, 64, dtype=torch.float32 if dtype is DataType.Float else torch.bfloat16)
    (kernel,) = fd.explain([given, *seeds]).kernels
    rounds = len(MULTIPLIER.findall(compile_cuda(kernel.cuda_source, "sm_90").ptx))
    assert 9 * blocks <= rounds <= 10 * blocks  # blocks of one stream share their first round


# Rows of 24 keep every block whole. Rank 0 has 8 of 15 columns, so its rows start within blocks.
CUTS = [
    ((20, 24), 1, None),
    ((20, 24), 2, 1),
    ((3, 15), 2, 1),
    ((5, 6), 2, 0),
    ((2, 4100), 1, None),
]


@pytest.mark.parametrize(
    ("name", "dtype", "cut"),
    [
        ("pointwise", torch.float32, CUTS[2]),
        ("normal", torch.float64, CUTS[1]),
        *sampled(itertools.product(PROGRAMS, (torch.float32, torch.float64), CUTS), 0.06),
    ],
    ids=str,
)
def test_the_numbers_are_the_references_on_any_backend_width_and_sharding(name, dtype, cut):
    (shape, ranks, axis), emulator = cut, new_emulator(Gpu(multiprocessors=4))
    kind = DataType.Float if dtype is torch.float32 else DataType.Double
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape, dtype=kind)
        fd.add_output(PROGRAMS[name](fd.ops, x))
        if axis is not None:
            shard(x, DeviceMesh(range(ranks)), axis)
    program, exact = Program(fd, [torch.rand(shape, dtype=dtype)]), name != "normal"
    for options in ({}, {"choose_backend": emulator.backend}):
        simulate(ranks, lambda rank: check_on_rank(program, rank, exact=exact, **options))  # noqa: B023


def test_an_older_file_with_random_numbers_opens_for_its_fusion_and_runs():
    fd, x = dropout_then_noise(), torch.rand(3, 8)
    saved = SegmentedFusion.load(SAVED / "v1_noise.json", fd.fusion)
    (result,) = FusionExecutorCache(saved).execute([x])
    torch.testing.assert_close(result, evaluate_reference(fd.fusion, [x])[0])
