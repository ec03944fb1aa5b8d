import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, ShardfuseError
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import drawn, kinds, on_ranks

GRID = sf.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
PAIR = sf.DeviceMesh([0, 1], names=["tp"])
PLAN = {"embed.weight": P("tp"), "up.*": P("tp"), "down.weight": P(None, "tp")}
TOKENS = torch.arange(20).reshape(4, 5) * 3 % 11


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 6), nn.LayerNorm(6)
        self.up, self.down, self.head = nn.Linear(6, 9), nn.Linear(9, 6), nn.Linear(6, 11, False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        logits = self.head(x + self.down(F.silu(self.up(self.norm(x)))) * self.scale)
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten()), logits


def trained(net, make_optimizer):
    optimizer, history = make_optimizer(net.parameters()), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := net(TOKENS)[0]).backward()
        history += [loss.item(), nn.utils.clip_grad_norm_(net.parameters(), 0.5).item()]
        optimizer.step()
    return history


@pytest.mark.parametrize(
    ("plan", "make_optimizer"),
    [
        pytest.param(PLAN, lambda p: torch.optim.AdamW(p, 0.1), id="tensor"),
        pytest.param(
            {"up.weight": P("tp", "dp", stored="dp"), "norm.*": P("dp", stored="dp")},
            lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True),
            id="stored",
        ),
        pytest.param(
            {"down.*": (P(), sf.DeviceMesh([3]))},
            lambda p: torch.optim.Adafactor(p, 0.1),
            id="stages",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_stock_optimizers_follow_one_device(plan, make_optimizer):
    net = Net().double()
    expected = trained(alone := copy.deepcopy(net), make_optimizer)

    def run(_):
        parallel = sf.parallelize(net, GRID, plan, in_specs=P("dp"))
        assert parallel.head.weight is parallel.embed.weight
        assert_close(trained(parallel, make_optimizer), expected)
        assert_close(sf.full_state_dict(parallel), alone.state_dict())

    simulate(4, run)
    assert type(net.up.weight) is nn.Parameter and net.up.weight.grad is None


def adamw_step(parameters, moments, tokens, net):
    gradients, loss = torch.func.grad_and_value(
        lambda given: torch.func.functional_call(net, given, (tokens,))[0]
    )(parameters)
    norm = torch.stack([g.square().sum() for g in gradients.values()]).sum().sqrt()
    for name, gradient in gradients.items():
        first, second = moments[name]
        first.lerp_(clipped := gradient * (0.5 / norm).clamp(max=1), 0.1)
        second.lerp_(clipped.square(), 0.001)
        parameters[name].mul_(0.99).addcdiv_(first, second.sqrt() + 1e-8, value=-0.01)
    return loss


def test_a_whole_step_is_one_function():
    net = Net().double()

    def run(step, place):
        parameters = {name: place(name, p.detach()) for name, p in net.named_parameters()}
        moments = {name: [torch.zeros_like(p) for _ in "mv"] for name, p in parameters.items()}
        own = copy.deepcopy(net)
        return [step(parameters, moments, TOKENS, own).item() for _ in range(3)], parameters

    def sharded(name, whole):
        return sf.shard(whole, PAIR, {"up.weight": P("tp"), **PLAN}.get(name, P()))

    def on_rank(_):
        losses, parameters = run(sf.compile(adamw_step), sharded)
        assert_close((losses, {name: p.full() for name, p in parameters.items()}), expected)

    expected = run(adamw_step, lambda name, whole: whole.clone())
    simulate(2, on_rank)


@on_ranks(2)
def test_attention_and_a_custom_function_in_the_backward():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, gradient: gradient * 3)

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(Straight.apply(q), k, v, mask, enable_gqa=True), v * 2

    *heads, weights = drawn((2, 4, 5, 3), (2, 2, 6, 3), (2, 2, 6, 3), (2, 4, 5, 3))
    mask, heads = torch.ones(5, 6).triu().bool(), [x.requires_grad_() for x in heads]
    shards = [sf.shard(x, PAIR, P(None, "tp")) for x in heads]
    compiled = sf.compile(attend)
    (compiled(*shards, mask)[0].full() * weights).sum().backward()
    expected = torch.autograd.grad(attend(*heads, mask)[0], heads, weights)
    assert_close([x.grad.full() for x in shards], list(expected))
    assert not kinds(compiled.explain(*shards, mask))


def test_an_update_before_the_backward_is_noticed():
    x = torch.ones(3, requires_grad=True)
    y = sf.compile(lambda x, scale: (x * scale).sin())(x, scale := torch.ones(3))
    scale += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_batch_statistics_are_those_of_the_whole_batch():
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)).double()
    alone, (images,) = copy.deepcopy(net), drawn((3, 2, 6, 6))
    alone(images).square().sum().backward()

    def run(_):
        parallel = sf.parallelize(net, PAIR, {}, in_specs=P("tp"))
        parallel(images).square().sum().backward()
        assert_close(sf.full_state_dict(parallel), alone.state_dict())
        assert_close(parallel[0].weight.grad.full(), alone[0].weight.grad)
        assert_close(copy.deepcopy(parallel).eval().float()(images.float()), after.float())

    after = copy.deepcopy(alone).eval()(images)
    simulate(2, run)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"upp.weight": P("tp")}, r"matches no parameter; the nearest names are \['up.weight'"),
        ({"embed.*": P("tp"), "head.*": P(None, "tp")}, "are one tied tensor"),
        ({"up.*": P(None, "tp")}, "up.bias: .* more entries"),
    ],
)
@on_ranks(2)
def test_bad_plans(plan, message):
    with pytest.raises(ShardfuseError, match=message):
        sf.parallelize(Net(), PAIR, plan)


def test_each_rank_reads_its_slices_from_safetensors(tmp_path, monkeypatch):
    monkeypatch.setattr("shardfuse.frontend.pytorch.files.weight_files._CHUNK_BYTES", 50)
    state = {name: x for name, x in Net().state_dict().items() if name != "head.weight"}
    save_file({name: state[name] for name in list(state)[:3]}, tmp_path / "a.safetensors")
    save_file({name: state[name] for name in list(state)[3:]}, tmp_path / "b.safetensors")
    (tmp_path / "short").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-1])
    with sf.meta_parameters():
        empty = Net().double()
    with torch.device("meta"):
        without_buffers = Net()

    def run(_):
        parallel = sf.parallelize(empty, GRID, PLAN | {"up.weight": P(sf.Split("dp", 3), "tp")})
        for path, message in (("a.safetensors", "lacks 4 tensors"), ("short", "cut short")):
            with pytest.raises(ShardfuseError, match=message):
                sf.load_safetensors(parallel, tmp_path / path)
        with pytest.raises(ShardfuseError, match="meta_parameters"):
            sf.load_safetensors(sf.parallelize(without_buffers, GRID, PLAN), tmp_path)
        sf.load_safetensors(parallel, tmp_path)
        loaded = sf.full_state_dict(parallel)
        assert loaded.pop("head.weight") is loaded["embed.weight"]
        assert_close(loaded, {name: x.double() for name, x in state.items()})

    simulate(4, run)
