"""Ranks that run every call together, each with a batch of its own."""

import pytest
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import ShardfuseError
from shardfuse.frontend.pytorch.api.integrations.turns import Turns
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.data_parallel.twins import gradients, mlp, rank, rows
from tests.frontend.pytorch.ranks import on_ranks


def tensor_parallel():
    return sf.parallelize(mlp(), sf.DeviceMesh([0, 1], ["tp"]), {"0.*": P("tp")})


@pytest.mark.parametrize(
    ("seeds", "merges", "calls"), [((0, 1), True, 2), ((0, 0), True, 1), ((0, 0), False, 2)]
)
@on_ranks(2)
def test_each_rank_gets_its_own_result_and_the_mean_gradient(seeds, merges, calls):
    parallel, plain, scales = tensor_parallel(), mlp(), []
    batches = [rows(3 + seed, seed) for seed in seeds]

    def forward(batch, scale):
        scales.append(scale)
        return {"used": parallel(batch) * scale, "unused": parallel(batch)}

    turns = Turns(Communicator.instance(), merges)
    own = turns.run(forward, (batches[rank()],), {"scale": 1 + seeds[rank()]})["used"]
    expected = [plain(batch) * (1 + seed) for batch, seed in zip(batches, seeds, strict=True)]
    assert_close(own, expected[rank()])
    assert len(scales) == calls
    own *= 2  # as Trainer scales a loss
    own.pow(2 + rank()).sum().backward()
    (sum((2 * x).pow(2 + n).sum() for n, x in enumerate(expected)) / 2).backward()
    assert_close(gradients(parallel), gradients(plain))


@on_ranks(2)
def test_different_inputs_that_need_gradients_are_refused():
    batch = rows(3, rank()).requires_grad_()
    with pytest.raises(ShardfuseError, match="differ"):
        Turns(Communicator.instance(), True).run(tensor_parallel(), (batch,), {})
