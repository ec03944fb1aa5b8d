import torch

from shardfuse import FusionDefinition
from shardfuse.runtime.cpu_memory import SMALLEST_BLOCK, BlockPool
from shardfuse.runtime.linear import linear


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
        assert fd.execute([x, 4.0])[0].data_ptr() == address and other.eq(3).all()


def test_a_pool_holds_at_most_twice_its_peak():
    pool = BlockPool()
    for size in range(SMALLEST_BLOCK, 40 * SMALLEST_BLOCK, 100_003):
        assert len(pool.take(size)) == size
        assert pool.held_bytes <= 2 * 1.125 * size


def test_a_large_product_takes_any_strides():
    rows, weight, bias = (
        torch.randint(-3, 4, [2 * n for n in s]).float() for s in ([40, 128], [128, 128], [128])
    )
    for left in (rows[:40, :128], rows[:40, :128].contiguous().view(2, 20, 128)):
        for right in (
            weight[::2, ::2],
            *(weight[:128, :128].contiguous().transpose(0, n) for n in (0, 1)),
        ):
            assert torch.equal(linear(left, right, bias[::2]), left @ right.t() + bias[::2])
