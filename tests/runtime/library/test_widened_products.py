"""Products of halves that give their float32 sums."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardfuse.ir import ops
from shardfuse.ir.ops.attrs import ProductAttrs
from shardfuse.options import read_options
from shardfuse.runtime.cpu.backend import cpu_backend
from shardfuse.runtime.kernels.kernel import Strided
from shardfuse.runtime.library import products
from shardfuse.runtime.library.calls import LIBRARY

CASES = [
    (ops.LINEAR, [2, 3, 37], [5, 37], [5]),
    (ops.LINEAR, [37], [9, 37]),
    (ops.LINEAR, [9, 37], [2, 3, 37], [2, 3]),
    (ops.LINEAR, [3, 0], [5, 0], [5]),
    (ops.LINEAR, [2, 0, 4], [5, 4]),
    (ops.MATMUL, [37], [37]),
    (ops.MATMUL, [2, 3, 37], [37]),
    (ops.MATMUL, [37], [2, 37, 3]),
    (ops.MATMUL, [4, 1, 3, 37], [2, 37, 5]),
]


def integers(shape, dtype=torch.bfloat16):
    """Their sums are exact in float32, and too long for a half."""
    return torch.randint(-99, 100, shape).to(dtype)


def exact(op, given):
    return LIBRARY[op]([x.float() if x.is_floating_point() else x for x in given], op.attrs(), 1)[0]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        self.made.append((function, result := function(*arguments, **named or {})))
        return result


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_the_cpu(case, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK", 80)
    op, *shapes = case
    given = list(map(integers, shapes))
    torch.testing.assert_close(
        LIBRARY[op](given, op.attrs(widens=True), 1)[0], exact(op, given), rtol=0, atol=0
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_elsewhere_the_library_is_asked_for_float32(case):
    op, *shapes = case
    given = list(map(integers, shapes))
    on_meta = [x.to("meta") for x in given]
    with Calls() as calls:
        (found,) = LIBRARY[op](on_meta, op.attrs(widens=True), 1)
    assert (found.dtype, found.shape) == (torch.float32, exact(op, given).shape)
    called = {function for function, _ in calls.made}
    assert called & {torch.ops.aten.mm.dtype, torch.ops.aten.bmm.dtype} or not given[0].numel()
    assert torch.ops.aten._to_copy.default not in called


@pytest.mark.parametrize("shapes", [([9, 37], [3, 37, 5]), ([3, 5, 37], [37, 9]), ([5, 9], [9, 4])])
def test_grouped(shapes):
    given = [*map(integers, shapes), torch.tensor([3, 3, 8])]
    found = LIBRARY[ops.GROUPED_MM](given, ops.GROUPED_MM.attrs(widens=True), 1)[0]
    torch.testing.assert_close(found, exact(ops.GROUPED_MM, given), rtol=0, atol=0)


@pytest.mark.parametrize("shapes", [([4, 1024], [1024, 2048]), ([2048, 1024], [1024, 4])])
def test_a_weight_is_never_whole_in_float32(shapes):
    given = list(map(integers, shapes))
    with Calls() as calls:
        LIBRARY[ops.MATMUL](given, ops.MATMUL.attrs(widens=True), 1)
    made = [x for _, x in calls.made if isinstance(x, torch.Tensor) and x.dtype is torch.float32]
    assert max(x.numel() for x in made) <= 2048 * 1024 / 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_few_rows_are_a_routine_of_ours(dtype):
    backend = cpu_backend(None, read_options().cache_dir)
    for count, width, depth in itertools.product((0, 1, 5), (0, 3, 9000), (0, 7, 67)):
        given = integers([depth, count], dtype).t(), integers([width, depth + 3], dtype)[:, 3:]
        expected = exact(ops.LINEAR, given)
        *operands, result = (Strided((*x.shape,), x.stride(), x.dtype) for x in (*given, expected))
        (found,) = backend.routine(ops.LINEAR, ProductAttrs(widens=True), operands, [result])(
            *given
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_cpu_with_no_half_products_rounds_once_too(monkeypatch, case):
    monkeypatch.setattr(products, "cpu_multiplies", lambda dtype: False)
    op, *shapes = case
    given = list(map(integers, shapes))
    (result,) = LIBRARY[op](given, op.attrs(), 1)
    torch.testing.assert_close(result, exact(op, given).bfloat16(), rtol=0, atol=0)
