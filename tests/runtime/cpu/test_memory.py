import random

import pytest
import torch

import shardfuse as sf
from shardfuse import FusionDefinition
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cpu.memory import RESULTS, SLACK, SMALLEST_BLOCK, Budget


def test_a_results_memory_is_used_again_only_when_its_last_view_has_gone():
    x = torch.ones(SMALLEST_BLOCK)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.from_pytorch(x), fd.define_scalar()))
    for keep in (lambda y: y[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage):
        (first,) = fd.execute([x, 2.0])
        address, kept = first.data_ptr(), keep(first)
        del first
        assert (other := fd.execute([x, 3.0])[0]).data_ptr() != address
        del kept
        (last,) = fd.execute([x, 4.0])
        assert other.eq(3).all() and last.untyped_storage().resizable()
        # `numpy` leaves a storage that cannot be resized, which no later result may have.
        assert last.data_ptr() == address or keep is torch.Tensor.numpy
        del last


@pytest.mark.parametrize("change", ["resize_", "share_memory_", "numpy"])
def test_a_result_owns_its_memory_whatever_became_of_an_earlier_one(change):
    x = torch.arange(SMALLEST_BLOCK + 3.0)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.from_pytorch(x)))
    for _ in range(2):
        (result,) = fd.execute([x])
        storage = result.untyped_storage()
        assert storage.resizable() and not storage.is_shared() and len(storage) == x.nbytes
        getattr(result, change)(*[4 * len(x)] * (change == "resize_"))
        assert torch.equal(result[: len(x)], -x)
        del result, storage


@pytest.mark.parametrize("kinds", [["arena"], ["results"], ["arena", "results"]])
def test_the_pools_hold_little_more_than_their_peak(kinds):
    budget = Budget()
    for turn, size in enumerate(range(SMALLEST_BLOCK, 8 * SLACK, 3_000_017)):
        assert len(getattr(budget, kinds[turn % len(kinds)]).take(size)) == size
        assert budget.held_bytes <= size + SLACK + (2 << 20)


def test_buffers_that_come_and_go_keep_their_contents(monkeypatch):
    monkeypatch.setattr("shardfuse.runtime.cpu.memory._SEGMENT", 32 << 20)
    budget, draw, live = Budget(), random.Random(0), {}
    for turn in range(1, 250):
        pool = draw.choice([budget.arena, budget.arena, budget.results])
        storage = pool.take(draw.randrange(SMALLEST_BLOCK, 12 << 20))
        live[turn] = torch.empty(0, dtype=torch.uint8).set_(storage).fill_(turn)
        del storage
        for old in draw.sample(list(live), draw.choice([0, 0, 0, 0, 1, len(live)])):
            assert live.pop(old)[::4093].eq(old).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_torchs_large_products_come_from_the_pool_too(dtype):
    """Small integers make every sum exact."""
    shapes = ([300, 2, 1], [256, 1], [256])
    rows, weight, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in shapes)
    inputs = [rows.transpose(0, 1), weight, bias]
    with FusionDefinition() as fd:
        x, w, b = map(fd.from_pytorch, inputs)
        fd.add_output(fd.ops.linear(x, w, b))
        fd.add_output(fd.ops.matmul(x, fd.ops.permute(w, [1, 0])))
    for is_tracked in (False, True):
        product = inputs[0] @ weight.requires_grad_(is_tracked).t()
        for found, expected in zip(fd.execute(inputs), (product + bias, product), strict=True):
            pooled = [kept.address for kept in RESULTS._kept[found.nbytes]]
            assert torch.equal(found, expected) and found.data_ptr() in pooled


def test_what_a_reduce_scatter_sends_is_not_kept_as_a_result():
    """Whole gradients in that pool would each stay, and fragment the C library's heap."""
    mesh, x = sf.DeviceMesh([0, 1], ["x"]), torch.ones(2, 2 * SMALLEST_BLOCK + 6)

    def summed(_):
        total = sf.compile(lambda x: x.exp().sum(0), out_specs=sf.P("x"))
        return total(sf.shard(x, mesh, sf.P("x"))).local

    shard, _ = simulate(2, summed)
    assert RESULTS._kept.get(shard.nbytes) and not RESULTS._kept.get(2 * shard.nbytes)
