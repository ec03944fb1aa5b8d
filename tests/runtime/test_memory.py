import torch

from shardfuse import FusionDefinition
from shardfuse.runtime.cpu_memory import SMALLEST_BLOCK, BlockPool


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
