import math

import pytest
import torch

from benchmarks.programs import PROGRAMS, define
from shardfuse import DataType, FusionDefinition
from tests.programs import random_program, seeds, simulate_program


def run(function, x):
    with FusionDefinition() as fd:
        fd.add_output(function(fd.ops, fd.from_pytorch(x)))
    return fd.execute([x])[0]


@pytest.mark.parametrize("seed", seeds(quick=100, exhaustive=1000))
def test_random_program(seed):
    simulate_program(random_program(seed), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_transformer_kernels_at_sizes_around_a_tile(name, dtype):
    program = PROGRAMS[name]
    fd = define(program, program.inputs(2, 2, dtype, "cpu"))
    for shape in [(0, 5), (3, 31), (2, 33), (513, 65), (3, 2049), (2, 150_001), (70_001, 9)]:
        inputs = program.inputs(*shape, dtype, "cpu")
        program.check(fd.execute(inputs), inputs)


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [("softmax", "normalization"), ("layer_norm", "normalization"), ("bias_gelu", "pointwise")],
)
def test_one_kernel_that_moves_the_least(name, scheduler):
    inputs = PROGRAMS[name].inputs(64, 256, torch.float32, "meta")
    plan = define(PROGRAMS[name], inputs).explain(inputs)
    least = sum(x.nbytes for x in inputs) + inputs[0].nbytes
    assert [(k.scheduler, k.bytes_moved) for k in plan.kernels] == [(scheduler, least)]
    assert not plan.library_calls


@pytest.mark.parametrize(("name", "ulps"), [("exp", 2), ("tanh", 6), ("erf", 6)])
def test_vector_math_over_all_magnitudes(name, ulps):
    x = torch.arange(-(2**31), 2**31, 1021, dtype=torch.int64).int().view(torch.float32)
    x = torch.cat([x, torch.tensor([math.inf, -math.inf, 0.0, -0.0])])
    result, exact = run(lambda ops, x: getattr(ops, name)(x), x), getattr(x.double(), name)()
    finite = exact.float().isfinite()
    torch.testing.assert_close(result[~finite], exact.float()[~finite], equal_nan=True)
    spacing = torch.ldexp(torch.ones_like(exact), exact.frexp().exponent - 24).clamp(min=2**-149)
    assert ((result - exact).abs() / spacing)[finite].max() <= ulps
    assert torch.equal(result[-4:], exact[-4:].float())
    assert name == "exp" or result[finite].abs().max() == 1


@pytest.mark.parametrize(
    ("dtype", "half"), [(DataType.Half, torch.float16), (DataType.BFloat16, torch.bfloat16)]
)
def test_half_conversions_are_exact(dtype, half):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    widened = run(lambda ops, x: ops.cast(x, DataType.Float), every)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), widened * 1.001])
    x = torch.cat([x, torch.tensor([65519.0, 65520.0, 3.4e38])])
    rounded = run(lambda ops, x: ops.cast(x, dtype), x)
    torch.testing.assert_close(rounded, x.to(half), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("shape", "dims"), [((1 << 23,), [0]), ((1 << 21, 4), [0])])
def test_long_sums_are_accurate_and_ignore_the_thread_count(shape, dims):
    x, threads, totals = torch.rand(shape) + 0.1, torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            totals.append(run(lambda ops, x: ops.sum(x, dims), x))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*totals)
    torch.testing.assert_close(totals[0], x.double().sum(dims).float())


@pytest.mark.parametrize("shape", [(50, 70), (300_000, 3)])
def test_normalizing_the_outer_axis(shape):
    def softmax(ops, x):
        exp = ops.exp(ops.sub(x, ops.max(x, [0], True)))
        return ops.div(exp, ops.sum(exp, [0], True))

    x = torch.randn(shape)
    torch.testing.assert_close(run(softmax, x), x.double().softmax(0).float(), rtol=1e-5, atol=0)


def test_normalizing_an_expanded_axis():
    def softmax(ops, x):
        exp = ops.exp(ops.broadcast_in_dim(x, [6, 12], [0]))
        return ops.div(exp, ops.sum(exp, [0, 1], True))

    x = torch.randn(6)
    torch.testing.assert_close(run(softmax, x), x.softmax(0)[:, None].expand(6, 12) / 12)


def test_a_scaled_softmax_of_huge_values_has_no_nan():
    x = torch.randn(4, 100) * 1e12
    result = run(lambda ops, x: PROGRAMS["softmax"].fused(ops, ops.mul(x, 0.3)), x)
    torch.testing.assert_close(result, (x * 0.3).softmax(-1))


def test_integer_division_by_zero_does_not_end_the_process():
    def divide(ops, x):
        return ops.div(-(2**63), x)

    with pytest.raises(RuntimeError, match=r"ZeroDivisionError: div at .*test_cpu\.py"):
        run(divide, torch.tensor([1, 0, 2]))
    assert run(divide, torch.tensor([-1, 2])).tolist() == [-(2**63), -(2**62)]


@pytest.mark.parametrize("columns", [256, 333])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_that_go_past_the_cache(monkeypatch, columns, dtype):
    """Most rows of 333 start off a cache line, and end in less than a run."""
    x = torch.randn(130, columns).to(dtype)

    def run():
        with FusionDefinition() as fd:
            given = fd.from_pytorch(x)
            fd.add_output(fd.ops.softmax(given, -1))
            fd.add_output(fd.ops.gt(fd.ops.segment_set(given), 0))
        return fd.execute([x]), [kernel.cpu_source for kernel in fd.explain([x]).kernels]

    expected, plain = run()
    monkeypatch.setattr("shardfuse.codegen.cpu.STREAMED_BYTES", 1)
    found, streamed = run()
    assert all("sf::stream(" in source for source in streamed)
    assert not any("sf::stream(" in source for source in plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
