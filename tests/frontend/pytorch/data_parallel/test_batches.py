"""Each replica brings its own batch, and the gradients are one device's on all of them."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardfuse as sf
from shardfuse import P, Split
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.data_parallel.twins import (
    FSDP,
    PAIR,
    Twins,
    gradients,
    mlp,
    rank,
    rows,
    square_loss,
)
from tests.frontend.pytorch.one_device import filled, whole
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks

GRID = sf.DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"])
STAGES = [sf.DeviceMesh(ranks, ["dp"]) for ranks in ([0, 2], [1, 3])]
both_plans = pytest.mark.parametrize("plan", [{}, FSDP], ids=["replicated", "fsdp"])
op_by_op = pytest.mark.filterwarnings("ignore:.* runs op by op")

ON_FOUR = {
    "uneven shards": (sf.DeviceMesh(range(4), ["dp"]), {"*": P("dp", stored="dp")}, "dp"),
    "tensor parallel": (GRID, {"0.*": P("tp"), "2.weight": P(None, "tp")}, "dp"),
    "both": (
        GRID,
        {"0.*": P(("tp", "dp"), stored="dp"), "2.weight": P("dp", "tp", stored="dp")},
        "dp",
    ),
    "stored outside": (GRID, {"0.*": P(("dp", "tp"), stored="dp")}, "dp"),
    "fused parts": (GRID, {"0.*": P(Split("tp", parts=2)), "2.weight": P(None, "dp")}, "dp"),
    "inner axis": (GRID, {"0.*": P("dp"), "2.weight": P("tp", "dp", stored="tp")}, "tp"),
    "hybrid": (GRID, {"*": P("tp", stored="tp")}, ("dp", "tp")),
    "pipeline": (GRID, {"0.*": (P("dp"), STAGES[0]), "2.*": (P(), STAGES[1])}, "dp"),
}
QUICK = ("both", "hybrid", "pipeline")


@both_plans
@on_ranks(2)
def test_any_sizes(plan):
    twins = Twins(mlp(), plan)
    for step, sizes in enumerate([(3, 5), (1, 4), (0, 2), (7, 7)]):
        twins.zero_grad()
        twins.backward([rows(size, 2 * step + n) for n, size in enumerate(sizes)])
        twins.assert_same_gradients()
    assert twins.captures() == [3, 1][rank()]  # sizes of 0 and 1 have captures of their own


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in QUICK)) for x in ON_FOUR]
)
@on_ranks(4)
def test_beside_other_parallelisms(name):
    mesh, plan, axes = ON_FOUR[name]
    twins = Twins(mlp(), plan, mesh, axes)
    batches = [rows(2 + n, n) for n in range(twins.replica.count)]
    with twins.parallel.no_sync():
        twins.backward(batches[::-1])
    twins.backward(batches)
    twins.assert_same_gradients()
    for parameter in twins.parallel.parameters():
        assert parameter.grad.local.shape == parameter.local.shape
    twins.parallel.check(batches[twins.replica.number])
    assert twins.parallel.explain(batches[0]).backward.rank == rank()


@on_ranks(4)
def test_microbatches():
    class WithLoss(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().sum()

    twins = Twins(WithLoss(*mlp()), ON_FOUR["pipeline"][1], GRID, microbatches=2)
    twins.backward([rows(4, 0), rows(6, 1)], lambda model, x: model(x))
    twins.assert_same_gradients()


@on_ranks(1)
def test_one_rank():
    twins = Twins(mlp(), FSDP, sf.DeviceMesh([0], ["dp"]))
    twins.backward([rows(3)])
    twins.assert_same_gradients()


@both_plans
@on_ranks(2)
def test_an_arguments_gradient_is_the_replicas_own(plan):
    twins = Twins(mlp(), plan)
    own, expected = (rows(3, rank()).requires_grad_() for _ in range(2))
    found = torch.autograd.grad(square_loss(twins.parallel, own), [own, twins.parallel[0].weight])
    square_loss(twins.plain, expected).backward()
    square_loss(twins.plain, rows(3, 1 - rank())).backward()
    torch.testing.assert_close(whole(found), [expected.grad, twins.plain[0].weight.grad / 2])
    assert not gradients(twins.parallel)


@on_ranks(2)
def test_one_rank_may_evaluate_alone():
    twins = Twins(mlp(), {})
    if rank() == 0:
        with torch.no_grad():
            torch.testing.assert_close(twins.parallel(rows(9)), twins.plain(rows(9)))
    twins.backward([rows(2, 0), rows(2, 1)])
    twins.assert_same_gradients()


@on_ranks(2)
def test_replicas_may_call_the_model_unequally_often():
    def loss(model, batch):
        return sum(square_loss(model, part) for part in batch.split(2))

    twins = Twins(mlp(), {})
    twins.backward([rows(2, 0), rows(6, 1)], loss)
    twins.assert_same_gradients()


class Branches(nn.Module):
    """Short batches skip a layer, and take the others in another order."""

    def __init__(self, by_value=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.by_value = by_value

    def forward(self, x):
        is_short = x.shape[0] < 4
        if is_short and self.by_value:
            x = x * x.abs().max().item()
        for number in (1, 0) if is_short else (0, 2, 1):
            x = self.layers[number](x).tanh()
        return x


@both_plans
@pytest.mark.parametrize("by_value", [False, True], ids=["captured", "one_is_not"])
@op_by_op
@on_ranks(2)
def test_replicas_may_take_other_branches(plan, by_value):
    twins = Twins(filled(Branches(by_value).double()), plan)
    for sizes in [(2, 5), (5, 3), (3, 3)]:
        twins.zero_grad()
        twins.backward([rows(size, n) for n, size in enumerate(sizes)])
        twins.assert_same_gradients()


@op_by_op
@on_ranks(4)
def test_op_by_op_beside_tensor_parallelism():
    plan = {"*.weight": P("tp", "dp", stored="dp"), "*.bias": P("tp")}
    twins = Twins(filled(Branches(by_value=True).double()), plan, GRID)
    twins.backward([rows(2, 0), rows(5, 1)])
    twins.assert_same_gradients()


@both_plans
@on_ranks(2)
def test_parameters_may_be_used_outside_the_forward(plan):
    def loss(model, batch):
        penalty = sum(x.norm() for x in model.parameters())
        inner = model[0](batch) @ whole_if_sharded(model[2].weight).T
        return (square_loss(model, batch) + 0.1 * penalty + inner.sum()) * len(batch)

    def whole_if_sharded(x):
        return x.full() if isinstance(x, sf.ShardedTensor) else x

    twins = Twins(mlp(), plan)
    twins.backward([rows(2, 0), rows(3, 1)], loss)
    twins.assert_same_gradients()


@both_plans
@on_ranks(2)
def test_inside_a_compiled_function(plan):
    twins = Twins(mlp(), plan)
    for loss in (square_loss, lambda model, batch: model[0](batch).sum()):
        compiled = sf.compile(loss)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twins.backward(
                [rows(2, 0), rows(3, 1)],
                lambda model, x: (loss if model is twins.plain else compiled)(model, x),  # noqa: B023
            )
        twins.assert_same_gradients()


@both_plans
@on_ranks(2)
def test_frozen_weights_cost_nothing(plan):
    module = mlp()
    module[2].requires_grad_(False)
    twins = Twins(module, plan)
    twins.backward([rows(2, 0), rows(3, 1)])
    twins.assert_same_gradients()
    moved = twins.parallel.explain(rows(2)).backward.collectives
    assert sum(x.nbytes for x in moved if x.kind != "all_gather") == 8 * (60 + 10)


@on_ranks(2)
def test_parameters_that_are_added_later_become_replicated():
    twins = Twins(mlp(), FSDP)
    twins.plain.append(filled(nn.Linear(5, 3).double()))
    twins.parallel.append(added := copy.deepcopy(twins.plain[-1]))
    optimizer = torch.optim.SGD(added.parameters(), 1.0)
    added.weight.data += rank()
    twins.backward([rows(2, 0), rows(3, 1)])
    twins.assert_same_gradients()
    optimizer.step()
    expected = twins.plain[-1].weight
    torch.testing.assert_close(whole(added.weight), expected - expected.grad)


@pytest.mark.parametrize("is_captured", [True, False])
@op_by_op
@on_ranks(2)
def test_buffers_follow_the_first_replica(is_captured):
    module = nn.Sequential(Branches(not is_captured), nn.BatchNorm1d(6)).double()
    twins = Twins(filled(module), FSDP)
    for step in range(2):
        twins.parallel(rows(3, 2 * step + rank()))
        twins.plain(rows(3, 2 * step))
    own = {name: x.local for name, x in twins.parallel.named_buffers()}
    torch.testing.assert_close(own, dict(twins.plain.named_buffers()))


@pytest.mark.parametrize("is_captured", [True, False])
@op_by_op
def test_random_numbers_differ_between_replicas_only(is_captured):
    class Dropped(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x if is_captured else x * x.max().item()), 0.5)

    def masks(_):
        model = sf.parallelize(Dropped(6, 64).double(), GRID, {"*": P("tp")}, data_parallel="dp")
        return [(model(rows(4)) == 0).tolist() for _ in range(2)]

    found = simulate(4, masks)
    assert found[0] == found[1] and found[2] == found[3]
    assert len({str(mask) for mask in (*found[0], *found[2])}) == 4


@on_ranks(2)
def test_a_copy_is_a_model_of_its_own():
    twins = Twins(mlp(), FSDP)
    twins.backward([rows(2, 0), rows(3, 1)])
    first, twins.parallel = twins.parallel, copy.deepcopy(twins.parallel)
    with first.no_sync():
        twins.backward([rows(2, 2), rows(3, 3)])
    assert twins.parallel[0].weight.grad._make_placed is None
    twins.assert_same_gradients()
    with pytest.raises(sf.ShardfuseError, match="ranks disagree"):
        [first, twins.parallel][rank()](rows(2))


@on_ranks(2)
def test_the_plan_shows_the_collectives_between_replicas():
    layers = (nn.Linear(512, 512, bias=False) for _ in range(3))
    model = sf.parallelize(nn.Sequential(*layers), PAIR, FSDP, data_parallel="dp")
    plan = model.explain(torch.empty(4, 512, device="meta"))

    def outline(plan):
        steps = (x for x in plan.steps if x not in plan.kernels)
        return [f"{x.kind} {x.cause[-8]}" if x in plan.collectives else x.op for x in steps]

    assert (
        outline(plan)
        == [*("all_gather 0", "all_gather 1", "linear", "all_gather 2")] + ["linear"] * 2
    )
    assert kinds(plan.backward) == {"all_gather": 2, "reduce_scatter": 3}
    assert outline(plan.backward)[-2:] == ["linear", "reduce_scatter 0"]
    assert all(x.is_overlapped for x in plan.collectives) and "<svg" in plan.backward.html()


@on_ranks(2)
def test_gradient_dtype():
    twins = Twins(mlp().float(), FSDP, gradient_dtype=torch.bfloat16)
    batches = [x.float() for x in (rows(2, 0), rows(3, 1))]
    twins.backward(batches)
    twins.assert_same_gradients(rtol=0.02, atol=0.1)
    assert all(torch.equal(x, x.bfloat16().float()) for x in gradients(twins.parallel).values())
    moved = twins.parallel.explain(batches[0]).backward.collectives
    count = sum(x.numel() for x in twins.plain.parameters())
    assert sum(x.nbytes for x in moved if x.kind != "all_gather") == 2 * count


@pytest.mark.parametrize("data_parallel", [None, "dp"])
@on_ranks(2)
def test_autocast_casts_a_weight_once_and_before_it_is_gathered(data_parallel):
    plain = filled(nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3))))
    model = sf.parallelize(plain, PAIR, FSDP, data_parallel=data_parallel)
    (x,) = drawn((4, 6), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        plan, results = model.explain(x), [model(x), plain(x)]
    for result in results:
        result.float().square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=0.02, atol=0.0)
    for each, count in ((plan, 3), (plan.backward, 2)):
        assert [x.nbytes for x in each.collectives if x.kind == "all_gather"] == [72] * count
    shard_casts = [x for x in plan.backward.kernels if x.bytes_moved == 18 * (4 + 2)]
    assert len(shard_casts) == (0 if data_parallel else 3)  # those of the gradients' shards


@on_ranks(2)
def test_what_is_refused():
    def refused(text, function, *arguments, **named):
        with pytest.raises(sf.ShardfuseError, match=text):
            function(*arguments, **named)

    refused("its axes|the axes of", Twins, mlp(), {}, data_parallel="tp")
    refused("mesh axis' name", Twins, mlp(), {}, data_parallel=1)
    refused("rank 1 is in no mesh", Twins, mlp(), {}, sf.DeviceMesh([0], ["dp"]))
    refused("float type", Twins, mlp(), {}, gradient_dtype=torch.int8)
    refused("is for data_parallel", sf.parallelize, mlp(), PAIR, {}, gradient_dtype=torch.half)
    refused("drop out_specs", Twins, mlp(), {}, out_specs=P())
    model = Twins(mlp(), {}).parallel
    refused("plain tensors", model, sf.shard(rows(4), PAIR, P("dp")))
    model[0].weight.local.add_(rank())
    refused("0.weight is replicated, but differs", square_loss(model, rows(2)).backward)


def packed(lengths, seed):
    """Documents end to end in one row, where only the positions show their edges."""
    ids = torch.randint(64, (1, sum(lengths)), generator=torch.Generator().manual_seed(seed))
    return ids, lengths


def test_packed_sequences():
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "use_cache": False}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    module = transformers.LlamaForCausalLM(config)

    def loss(model, batch):
        ids, lengths = batch
        if not hasattr(model, "no_sync"):  # the plain one takes each by itself
            return sum(model(part).logits.square().sum() for part in ids.split(lengths, 1))
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return model(ids, position_ids=positions).logits.square().sum()

    def train(_):
        twins = Twins(module, FSDP)
        for step, documents in enumerate([[(3, 4), (5, 2, 4)], [(2, 6), (1, 2, 2, 5)]]):
            twins.backward(
                [packed(lengths, 2 * step + n) for n, lengths in enumerate(documents)], loss
            )
            twins.assert_same_gradients(rtol=1e-4, atol=1e-5)
        assert twins.captures() == 1

    simulate(2, train)


@both_plans
@pytest.mark.parametrize("is_reentrant", [False, True])
@op_by_op
@on_ranks(2)
def test_a_checkpointed_batch_norm(plan, is_reentrant):
    """It is not captured, and the backward runs it again on the sharded parameters."""

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=is_reentrant)

    inner = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
    twins = Twins(filled(Checkpointed(nn.Linear(6, 6), inner).double()), plan)
    first = copy.deepcopy(twins.plain)
    twins.backward([rows(3, 0), rows(5, 1)])
    twins.assert_same_gradients()
    square_loss(first, rows(3, 0)).backward()
    own = {name: x.local for name, x in twins.parallel.named_buffers()}
    torch.testing.assert_close(own, dict(first.named_buffers()))
