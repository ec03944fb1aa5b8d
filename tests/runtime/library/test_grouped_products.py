"""The path that a GPU with a grouped kernel takes, on a stand-in that keeps that kernel's rules."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from shardfuse.ir import ops
from shardfuse.ir.ops.attrs import GroupedProductAttrs
from shardfuse.runtime.library import grouped_products
from shardfuse.runtime.library.calls import LIBRARY, reads_on_host

FORMS = ["rows", "columns", "depth"]


@pytest.fixture
def launches(monkeypatch):
    """torch's CPU form checks types and strides. The rest is from its GroupMMCommon.cuh."""
    calls, real = [], F.grouped_mm

    def kernel(left, right, *, offs):
        calls.append((left, right))
        assert offs.is_contiguous() and len(offs) <= grouped_products._MOST_GROUPS
        if left.is_meta:
            return real(left, right, offs=offs)
        assert left.ndim == 2 and not left.data_ptr() % 16 and not right.data_ptr() % 16
        starts = F.pad(offs, (1, 0))[:-1]
        steps = [left.stride(0), right.stride(0)] if right.ndim == 3 else []
        assert not any(n % 8 for n in steps or [left.stride(1), right.stride(0)])
        result = real(left, right, offs=offs)
        result[slice(offs[-1], None) if right.ndim == 3 else starts == offs] = math.nan
        return result

    monkeypatch.setattr(grouped_products, "has_grouped_kernel", lambda *_: True)
    monkeypatch.setattr(F, "grouped_mm", kernel)
    return calls


def operands(form, groups, rows, depth, width):
    """Small integers make every sum exact."""
    shapes = {
        "rows": ([rows, depth], [groups, depth, width]),
        "columns": ([groups, width, depth], [depth, rows]),
        "depth": ([depth, rows], [rows, width]),
    }
    return [torch.randint(-3, 4, shape).bfloat16() for shape in shapes[form]]


def expected(form, left, right, ends):
    owner = torch.arange(right.shape[form == "columns"] if form != "rows" else len(left))
    member = F.one_hot((owner[:, None] >= ends).sum(1), len(ends) + 1)[:, :-1]
    formula = {"rows": "rk,gkn,rg->rn", "columns": "gmk,kr,rg->mr", "depth": "mr,rn,rg->gmn"}
    return torch.einsum(formula[form], left.float(), right.float(), member.float()).bfloat16()


def product(left, right, ends, **attrs):
    return LIBRARY[ops.GROUPED_MM]([left, right, ends], GroupedProductAttrs(**attrs), 1)[0]


def orders(matrix):
    shifted = torch.cat([matrix.new_zeros(1), matrix.flatten()])[1:].view(matrix.shape)
    return matrix, matrix.mT.contiguous().mT, torch.stack([matrix, matrix], -1)[..., 0], shifted


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(16, 8, 16), (13, 5, 3), (13, 1, 1)])
def test_one_launch_takes_any_sizes_strides_and_groups(launches, form, sizes):
    ends = torch.tensor([[0, 3, 3, 10], [0] * 4]).t().contiguous()[:, 0]
    left, right = operands(form, 4, *sizes)
    for given in itertools.product(orders(left), orders(right)):
        assert torch.equal(product(*given, ends), expected(form, left, right, ends))
    assert len(launches) == 16


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(0, 4, 8, 8), (2, 0, 8, 8), (2, 4, 0, 8), (2, 4, 8, 0)])
def test_an_empty_product_launches_nothing(launches, form, sizes):
    given = *operands(form, *sizes), torch.full(sizes[:1], sizes[1])
    assert torch.equal(product(*given), expected(form, *given)) and not launches


@pytest.mark.parametrize("form", FORMS)
def test_more_groups_than_one_launch_takes(launches, form, monkeypatch):
    monkeypatch.setattr(grouped_products, "_MOST_GROUPS", 3)
    given = *operands(form, 9, 20, 8, 8), torch.tensor([1, 4, 4, 5, 9, 11, 11, 16, 18])
    assert torch.equal(product(*given), expected(form, *given)) and len(launches) > 2


def test_the_forward_and_the_backward_copy_no_aligned_operand(launches):
    (rows, weights), ends = operands("rows", 2, 5, 8, 16), torch.tensor([2, 5])
    gradient = product(rows, weights, ends)
    product(gradient, weights.mT, ends), product(rows.mT, gradient, ends)
    given = {x.data_ptr() for x in (rows, weights, gradient)}
    assert {x.data_ptr() for call in launches for x in call} == given


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("own", [(), (1, 4)])
def test_the_host_reads_no_offset(launches, form, own):
    """A meta tensor has no values to read."""
    left, right = operands(form, 3, 13, 5, 8)
    shape = expected(form, left, right, torch.zeros(3)).shape
    ends = torch.empty(5 if own else 3, dtype=torch.int64, device="meta")
    assert product(left.to("meta"), right.to("meta"), ends, own_groups=own).shape == shape


@pytest.mark.parametrize("ends", [[3, 2], [-1, 4], [2, 6], [2, 2**32 + 3]])
def test_bad_offsets_fail_an_assertion_before_the_launch(launches, ends):
    with pytest.raises(RuntimeError, match="pass where each group ends"):
        product(*operands("rows", 2, 5, 8, 8), torch.tensor(ends))
    assert not launches


def test_which_calls_read_on_the_host(monkeypatch):
    gpu = torch.device("cuda")
    for major, has_kernel in [(8, False), (12, False), (9, True), (10, True)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, major=major: (major, 0))
        assert reads_on_host(ops.GROUPED_MM, torch.bfloat16, gpu) is not has_kernel
    assert reads_on_host(ops.GROUPED_MM, torch.bfloat16, gpu, widens=True)
    assert reads_on_host(ops.GROUPED_MM, torch.float16, gpu)
    assert reads_on_host(ops.COUNT_ROWS, torch.int32, gpu)
    assert not reads_on_host(ops.LINEAR, torch.bfloat16, gpu)
