"""A run that is saved and loaded goes on as if it had never stopped."""

import argparse
import copy
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, Split
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import filled, whole
from tests.frontend.pytorch.ranks import drawn, on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:torch.distributed is")

PAIR, TRIO = sf.DeviceMesh([0, 1], ["x"]), sf.DeviceMesh([0, 1, 2], ["x"])
GRID = sf.DeviceMesh([[0, 1], [2, 3]], ["dp", "x"])
STAGES = [sf.DeviceMesh([0], ["x"]), sf.DeviceMesh([1, 2], ["x"])]
SHARDINGS = {
    "plain": (1, copy.deepcopy),
    "plain on two ranks": (2, copy.deepcopy),
    "rows": (2, partial(sf.parallelize, mesh=PAIR, plan={"up.*": P("x"), "down.weight": P("x")})),
    "parts": (2, partial(sf.parallelize, mesh=PAIR, plan={"up.*": P(Split("x", parts=3))})),
    "empty shards": (3, partial(sf.parallelize, mesh=TRIO, plan={"down.*": P("x")})),
    "stages": (3, partial(sf.parallelize, mesh=STAGES[0], plan={"down.*": (P("x"), STAGES[1])})),
    "replicas": (
        4,
        partial(
            sf.parallelize,
            mesh=GRID,
            plan={"*.weight": P("dp", "x", stored="dp")},
            data_parallel="dp",
        ),
    ),
}
exactly = partial(assert_close, rtol=0, atol=0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.twin = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(4, 6)
        self.twin.weight = self.up.weight
        self.twin.bias.requires_grad_(False)
        self.scale, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(3))
        self.register_buffer("seen", torch.arange(3))
        self.register_buffer("nothing", torch.ones(0, 2))

    def forward(self, x):
        return self.down(self.up(x).tanh() + self.twin(x)) * self.scale


def blank(dtype=torch.float64):
    net = Net().to(dtype)
    for tensor in net.state_dict().values():
        tensor.zero_()
    return net


def made(dtype=torch.float64):
    return filled(Net()).to(dtype)


def adamw(model, **options):
    groups = [[x for x in model.parameters() if (x.ndim == 2) == wanted] for wanted in (1, 0)]
    return optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.3}], 0.1, **options)


def train(model, optimizer, steps, *followers):
    for step in steps:
        optimizer.zero_grad()
        model(drawn((5, 4), seed=step)[0].to(model.scale.dtype)).square().mean().backward()
        for each in (optimizer, *followers):
            each.step()
        # A capture sets a flag of torch's that optimizers read, and simulated ranks share it.
        sf.multidevice.Communicator.instance().barrier()


def check_resumes(folder, first, second, make_optimizer=adamw, make_second=None, new=blank):
    def parts(model, make):
        optimizer = make(model)
        return model, optimizer, optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)

    def save(job):
        model, optimizer, scheduler = parts(SHARDINGS[first][1](start), make_optimizer)
        train(model, optimizer, range(2), scheduler)
        sf.save_checkpoint(folder, model, optimizer, scheduler=scheduler, step=2)

    def resume(job):
        model, optimizer, scheduler = parts(SHARDINGS[second][1](empty), make_second)
        assert sf.load_checkpoint(folder, model, optimizer, scheduler=scheduler) == {"step": 2}
        assert model.twin.weight is model.up.weight
        assert model.unused not in optimizer.state and model.twin.bias not in optimizer.state
        train(model, optimizer, range(2, 4), scheduler)
        assert_close(sf.full_state_dict(model), plain.state_dict())

    start, empty, make_second = made(), new(), make_second or make_optimizer
    plain, optimizer, scheduler = parts(made(), make_optimizer)
    train(plain, optimizer, range(4), scheduler)
    simulate(SHARDINGS[first][0], save)
    simulate(SHARDINGS[second][0], resume)


QUICK = [("rows", "parts"), ("plain on two ranks", "rows"), ("parts", "plain")]
OTHERS = [("empty shards", "stages"), ("stages", "replicas"), ("replicas", "empty shards")]


@pytest.mark.parametrize(
    ("first", "second"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in OTHERS)]
)
def test_another_sharding(tmp_path, first, second):
    check_resumes(tmp_path / "new" / "folder", first, second)


OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.01),
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.9),
    "tensor rate": lambda parameters: optim.Adam(parameters, torch.tensor(0.1), amsgrad=True),
    "NAdam": partial(optim.NAdam, foreach=True),
    **{x: getattr(optim, x) for x in ("Adafactor", "Adagrad", "ASGD", "Rprop", "RMSprop")},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("first", ["plain", "parts"])
def test_each_kind_of_state(tmp_path, kind, first):
    def make(model):
        return OPTIMIZERS[kind]([*model.up.parameters(), model.down.weight, model.scale])

    check_resumes(tmp_path, first, "rows", make)


@pytest.mark.parametrize("ways", [({"fused": True}, {"foreach": True}), ({}, {"fused": True})])
def test_an_optimizer_keeps_its_way_of_computing_and_gets_the_saved_settings(tmp_path, ways):
    saved, loaded = adamw(made(), betas=(0.5, 0.6), **ways[0]), adamw(made(), **ways[1])
    makers = partial(adamw, betas=(0.5, 0.6), **ways[0]), partial(adamw, **ways[1])
    check_resumes(tmp_path, "plain", "rows", *makers)
    sf.save_checkpoint(tmp_path, nn.Identity(), saved)
    sf.load_checkpoint(tmp_path, nn.Identity(), loaded)
    assert all(group.items() >= ways[1].items() for group in loaded.param_groups)
    assert not any(group[way] for group in loaded.param_groups for way in ways[0])


def test_a_model_on_the_meta_device(tmp_path):
    def new():
        with sf.meta_parameters():
            return Net().double()

    check_resumes(tmp_path, "parts", "rows", new=new)
    check_resumes(tmp_path, "parts", "plain", new=new)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["foreach", "fused"])
def test_a_parameter_that_was_added_to_a_data_parallel_model_on_the_meta_device(tmp_path, way):
    def extended(net):
        model = sf.parallelize(net, PAIR, {"*.weight": P("x", stored="x")}, data_parallel="x")
        model.down.bias = nn.Parameter(torch.ones(2, dtype=torch.float64))
        return model, adamw(model, **{way: True})

    def run(job):
        first, second = extended(made()), extended(unmade)
        train(*first, [job.rank()])
        sf.save_checkpoint(tmp_path, *first)
        sf.load_checkpoint(tmp_path, *second)
        for pair in (first, second):
            train(*pair, [2 + job.rank()])
        exactly(sf.full_state_dict(second[0]), sf.full_state_dict(first[0]))

    with sf.meta_parameters():
        unmade = Net().double()
    simulate(2, run)


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_state_of_a_type_of_its_own_is_not_rounded(tmp_path, dtype):
    first, second = (SHARDINGS["rows"][1](made(x)) for x in (torch.bfloat16, dtype))
    saved, loaded = (optim.SGD(x.parameters()) for x in (first, second))
    master = sf.shard(drawn((6, 4), dtype=torch.float32)[0], PAIR, P("x"))
    own = {"master": master, "history": [master * 2], "phase": "warm", "codes": master.local}
    saved.state[first.up.weight] = own | {"momentum_buffer": master.bfloat16()}
    sf.save_checkpoint(tmp_path, first, saved)
    sf.load_checkpoint(tmp_path, second, loaded)
    state = loaded.state[second.up.weight]
    assert state.pop("phase") == own.pop("phase") and state["master"].spec == P("x")
    exactly(whole(state), whole(own | {"momentum_buffer": master.bfloat16().to(dtype)}))


class Shadow:
    """An average of weights, as libraries keep them."""

    def __init__(self, model):
        self.state = {"weights": tuple(x.detach().clone() for x in model.parameters())}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@on_ranks(2)
def test_objects_with_a_state_dict(tmp_path):
    def objects(model, scale):
        critic, master = copy.deepcopy(model), nn.Parameter(model.up.weight.detach() * scale)
        return {
            **{"model": model, "critic": critic, "shadow": Shadow(model)},
            "critics": optim.Adam(critic.parameters()),
            "optimizer": optim.SGD([master]),
            "scaler": torch.amp.GradScaler("cpu", init_scale=scale),
        }

    first = objects(SHARDINGS["rows"][1](made()), 4.0)
    second = objects(SHARDINGS["parts"][1](blank()), 2.0)
    train(first["critic"], first["critics"], [0])
    sf.save_checkpoint(tmp_path, **first)
    assert sf.load_checkpoint(tmp_path, **second) == {}
    for name in ("model", "critic", "shadow", "scaler"):
        exactly(whole(second[name].state_dict()), whole(first[name].state_dict()))
    exactly(*(whole(x["critics"].state_dict()["state"]) for x in (first, second)))
    exactly(*(whole(x["optimizer"].param_groups[0]["params"]) for x in (first, second)))
    shadows = zip(second["shadow"].state["weights"], second["model"].parameters(), strict=True)
    assert all(shadow.spec == weight.spec for shadow, weight in shadows)
    assert sf.load_checkpoint(tmp_path, second["model"]) == {}


VALUES = {
    "none": None,
    "empty": {},
    "nested": {1: {"a": (), "b": [{}, []]}, "1": 2.5, ("x", 2): Counter("aab"), "1.a": {3}},
    "arguments": argparse.Namespace(rate=0.1, function=len),
    "text": "é",
}


@on_ranks(2)
def test_python_values_come_back_as_they_were(tmp_path):
    generator, rows = torch.Generator().manual_seed(3), drawn((3, 2))[0]
    tensors = {"state": generator.get_state(), "views": (rows.T, rows[1]), "flag": rows[0, 0] > 0}
    extra = {"tensors": tensors, "generator": generator, "rows": sf.shard(rows, PAIR, P("x"))}
    sf.save_checkpoint(tmp_path, nn.Identity(), **VALUES, **extra)
    found = sf.load_checkpoint(tmp_path, nn.Identity(), text="default", epoch=0)
    exactly(found.pop("tensors"), tensors)
    exactly(found.pop("generator").get_state(), generator.get_state())
    assert type(found["rows"]) is torch.Tensor and torch.equal(found.pop("rows"), rows)
    assert found == VALUES | {"epoch": 0} and type(found["nested"]["x", 2]) is Counter


def test_what_differs_between_ranks_is_kept_for_each(tmp_path):
    def own(rank):
        return {"loss": rank / 2, "seen": {f"batch {rank}": torch.ones(rank)}, "step": 3}

    def save(job):
        (model := made()).seen += job.rank()
        sf.save_checkpoint(tmp_path, model, **own(job.rank()))

    def load(job):
        return sf.load_checkpoint(tmp_path, model := blank()), model.seen

    def load_sharded(job):
        sf.load_checkpoint(tmp_path, model := sf.parallelize(blank(), TRIO, {"seen": P("x")}))
        return model.seen.full()

    simulate(3, save)
    exactly(simulate(3, load), [(own(rank), torch.arange(3) + rank) for rank in range(3)])
    exactly(simulate(3, load_sharded), [torch.arange(3)] * 3)
    with pytest.warns(UserWarning, match="every rank the loss, model, seen of rank 0"):
        exactly(simulate(2, load), [(own(0), torch.arange(3))] * 2)


def test_what_ranks_share_is_written_once(tmp_path):
    def save(job):
        model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
        model[1].weight = filled(model)[0].weight
        sf.save_checkpoint(tmp_path, sf.parallelize(model, TRIO, {}), plain=torch.ones(256, 256))

    simulate(3, save)
    assert 2 < sum(x.stat().st_size for x in tmp_path.iterdir()) / (256 * 256 * 4) < 2.2


def test_torch_reads_it_and_it_reads_torchs(tmp_path):
    def save(job):
        optimizer = adamw(model := SHARDINGS["parts"][1](made()))
        train(model, optimizer, [0])
        sf.save_checkpoint(tmp_path / "ours", model, optimizer, step=1, **VALUES)

    simulate(2, save)
    optimizer = adamw(plain := made())
    train(plain, optimizer, [0])
    dcp_to_torch_save(tmp_path / "ours", tmp_path / "file")
    converted = torch.load(tmp_path / "file", weights_only=False)
    assert_close(converted["model"], plain.state_dict())
    assert_close(converted["optimizer"]["state"]["up.weight"], optimizer.state[plain.up.weight])

    weights, moments = get_state_dict(plain, optimizer)
    theirs = {"model": weights, "optimizer": moments, "step": 1}
    loaded = copy.deepcopy(theirs) | {"model": blank().state_dict(), "step": 0}
    dcp.load(loaded, checkpoint_id=tmp_path / "ours", no_dist=True)
    assert_close(loaded["model"], weights)
    assert loaded["step"] == 1

    def load(job):
        own = adamw(model := SHARDINGS["rows"][1](blank()))
        assert sf.load_checkpoint(tmp_path / "theirs", model, own) == {"step": 1}
        exactly(sf.full_state_dict(model), weights)
        exactly(whole(own.state_dict()["state"]), optimizer.state_dict()["state"])

    dcp.save(theirs, checkpoint_id=tmp_path / "theirs", no_dist=True)
    simulate(2, load)
    sf.save_checkpoint(tmp_path / "theirs", plain)
    assert not [*(tmp_path / "theirs").glob("__*")]


@on_ranks(2)
def test_a_backward_from_before_the_load_is_refused(tmp_path):
    sf.save_checkpoint(tmp_path, model := SHARDINGS["rows"][1](made()))
    loss = model(drawn((5, 4))[0]).square().mean()
    sf.load_checkpoint(tmp_path, model)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


def test_rounding_is_named(tmp_path):
    sf.save_checkpoint(tmp_path, made())
    with pytest.warns(UserWarning, match=r"rounds model.scale \(torch.float64 to torch.float16"):
        sf.load_checkpoint(tmp_path, model := blank(torch.float16))
    exactly(model.state_dict(), made().half().state_dict())


def test_a_dry_run_reads_values_and_writes_nothing(tmp_path):
    train(plain := made(), optimizer := adamw(plain), [0])
    sf.save_checkpoint(tmp_path, plain, optimizer, step=1)
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    with dry_run(1, 2, print):
        optimizer = adamw(model := SHARDINGS["rows"][1](Net().double()))
        assert sf.load_checkpoint(tmp_path, model, optimizer) == {"step": 1}
        assert optimizer.state[model.up.weight]["step"].item() == 1
        for folder in (tmp_path, tmp_path / "new"):
            sf.save_checkpoint(folder, model, optimizer, step=2)
            assert sf.has_checkpoint(folder)
            assert sf.load_checkpoint(folder, model, optimizer) == {"step": 2}
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


@pytest.mark.exhaustive
def test_adapters(tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted(net, sharding):
        model = get_peft_model(SHARDINGS[sharding][1](net), LoraConfig(target_modules=["down"]))
        return model, optim.Adam([x for x in model.parameters() if x.requires_grad], 0.1)

    def run(job):
        first, second = adapted(made(), "rows"), adapted(blank(), "parts")
        filled(first[0])
        train(*first, [0])
        sf.save_checkpoint(tmp_path, *first)
        sf.load_checkpoint(tmp_path, *second)
        for pair in (first, second):
            train(*pair, [1])
        assert_close(sf.full_state_dict(second[0]), sf.full_state_dict(first[0]))

    simulate(2, run)
