import pytest
import torch

import shardfuse as sf
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.data_parallel.test_batches import Branches, both_plans
from tests.frontend.pytorch.data_parallel.twins import Twins, mlp, rank, rows, square_loss
from tests.frontend.pytorch.one_device import filled, whole
from tests.frontend.pytorch.ranks import kinds, on_ranks


def batches(step, sizes=(2, 3)):
    return [rows(size, 2 * step + n) for n, size in enumerate(sizes)]


def posted_reductions():
    """A list that grows by each one that this rank posts."""
    job, posted = Communicator.instance(), []
    post = job.post

    def noting(collective, send, receive):
        posted.extend([collective.kind] * bool(collective.reduction))
        return post(collective, send, receive)

    job.post = noting
    return posted


@both_plans
@on_ranks(2)
def test_the_total_is_averaged_once(plan):
    posted, twins = posted_reductions(), Twins(mlp(), plan)
    twins.backward(batches(0))
    once = [*posted]
    for step in range(2):  # the first time, on top of an averaged gradient
        posted.clear()
        with twins.parallel.no_sync():
            twins.backward(batches(step + 1))
            twins.backward(batches(step + 3))
            assert set(kinds(twins.parallel.explain(rows(2)).backward)) <= {"all_gather"}
        assert not posted and "not yet averaged" in repr(twins.parallel[0].bias.grad)
        twins.backward(batches(step + 5))
        assert posted == once
        twins.assert_same_gradients()
        twins.zero_grad()


@both_plans
@pytest.mark.parametrize("set_to_none", [True, False])
@on_ranks(2)
def test_zero_grad_drops_the_sum(plan, set_to_none):
    twins = Twins(mlp(), plan)
    with twins.parallel.no_sync():
        twins.backward(batches(0))
    twins.zero_grad(set_to_none=set_to_none)
    twins.backward(batches(1))
    twins.assert_same_gradients()


@both_plans
@on_ranks(2)
def test_a_step_with_no_last_backward_averages_by_itself(plan):
    twins = Twins(mlp(), plan)
    twins.backward(batches(0))
    with twins.parallel.no_sync():
        twins.backward(batches(1))
    for model in (twins.parallel, twins.plain):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(sf.full_state_dict(twins.parallel), twins.plain.state_dict())


@both_plans
@on_ranks(2)
def test_a_layer_that_the_last_batch_skips(plan):
    twins = Twins(filled(Branches().double()), plan)
    with twins.parallel.no_sync():
        twins.backward(batches(0, (5, 2)))
    twins.backward(batches(1))
    twins.assert_same_gradients()


@on_ranks(2)
def test_replicas_may_add_up_unequally_many_batches():
    twins = Twins(mlp(), {})
    with twins.parallel.no_sync():
        for seed in range(2 * rank()):
            square_loss(twins.parallel, rows(2, seed)).backward()
    (sum(square_loss(twins.plain, rows(2, seed)) for seed in range(2)) / 2).backward()
    twins.backward(batches(1))
    twins.assert_same_gradients()


@on_ranks(2)
def test_hooks_see_averaged_gradients():
    twins, seen = Twins(mlp(), {}), ([], [])
    for model, own in zip((twins.parallel, twins.plain), seen, strict=True):
        model[0].weight.register_post_accumulate_grad_hook(
            lambda x, own=own: own.append(whole(x.grad))
        )
    with twins.parallel.no_sync():
        twins.backward(batches(0))
    twins.backward(batches(1))
    torch.testing.assert_close(*seen)


@on_ranks(2)
def test_a_gradient_that_was_replaced_is_refused():
    twins = Twins(mlp(), {})
    with twins.parallel.no_sync():
        twins.backward(batches(0))
    stale = twins.parallel[0].weight.grad
    twins.backward(batches(1))
    with pytest.raises(sf.ShardfuseError, match=r"read \.grad again"):
        stale.full()
