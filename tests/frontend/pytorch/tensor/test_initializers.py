"""torch.nn.init treats a sharded parameter as the whole tensor that it stands for."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import init
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import InputError
from shardfuse.multidevice import Communicator
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import whole
from tests.frontend.pytorch.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(no generated kernel|through torch)")
exhaustive = pytest.mark.exhaustive
GRID = sf.DeviceMesh([[0, 1], [2, 3]], ["dp", "tp"])
PLACES = {
    "rows": (GRID, P("tp")),
    "stored": (GRID, P("dp", "tp", stored="dp")),
    "replicated": (GRID, P()),
    "stage": (sf.DeviceMesh([3, 2], ["tp"]), P(None, "tp")),
}
FUNCTIONS = [name for name in init.__all__ if name.endswith("_")]
ARGUMENTS = {"constant_": [0.5], "sparse_": [0.25], "trunc_normal_": [0, 1, -1, 1.5]}
everywhere = pytest.mark.parametrize(
    "place", [pytest.param(x, marks=() if x == "rows" else exhaustive) for x in PLACES]
)


def takes_generator(name):
    return "generator" in inspect.signature(getattr(init, name)).parameters


def initialized(name, place, shape, **options):
    layer = nn.ParameterList([torch.full(shape + (3,) * (name == "dirac_"), 7.0)])
    if place is not None:
        mesh, spec = PLACES[place]
        axis = "dp" if place == "stored" else None
        layer = sf.parallelize(layer, mesh, {"0": spec}, data_parallel=axis)
    assert getattr(init, name)(layer[0], *ARGUMENTS.get(name, ()), **options) is layer[0]
    return layer[0]


@pytest.fixture(autouse=True)
def permutations_as_if_seeded_alike(monkeypatch):
    """`sparse_` draws them on plain tensors, and simulated ranks share torch's generator."""
    permutation = torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda n: permutation(n, generator=seeded(0)))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@everywhere
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_values_are_one_devices_from_the_first_ranks_generator(name, place):
    def made(place, seed):
        options = {"generator": seeded(seed)} if takes_generator(name) else {}
        return [initialized(name, place, shape, **options) for shape in ((5, 3), (1, 2))]

    expected = whole(made(None, 0))
    for result in simulate(4, lambda job: whole(made(place, job.rank()))):
        assert_close(result, expected)


@everywhere
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "kaiming_uniform_" else exhaustive)
        for name in filter(takes_generator, FUNCTIONS)
    ],
)
def test_shards_differ_and_replicas_agree_and_the_spread_is_one_devices(name, place):
    shape = (401, 12)
    expected = initialized(name, None, shape, generator=seeded(0)).detach()
    first, *others = simulate(4, lambda _: whole(initialized(name, place, shape)))
    assert all(torch.equal(first, other) for other in others)
    assert len(first.unique()) > 0.95 * first.count_nonzero()
    assert first.std().item() == pytest.approx(expected.std().item(), rel=0.08)
    assert abs(first.mean() - expected.mean()) < 0.12 * expected.std()
    if name == "orthogonal_":
        assert_close(first.T @ first, torch.eye(12))
    elif name == "sparse_":
        assert (first == 0).sum(0).tolist() == [101] * 12
    elif name == "trunc_normal_":
        assert first.min() >= -1 and first.max() <= 1.5


@on_ranks(4)
def test_a_generator_moves_on_as_on_one_device():
    def drawn(x, generator):
        x.data.normal_(generator=generator)
        x[1:4].uniform_(generator=generator)
        return [x, torch.bernoulli(x.sigmoid(), generator=generator), generator.get_state()]

    x = sf.shard(torch.zeros(5, 3), GRID, P("tp"))
    assert_close(whole(drawn(x, seeded(0))), drawn(torch.zeros(5, 3), seeded(0)))


@on_ranks(4)
def test_plain_values_that_differ_between_ranks_are_refused():
    x = sf.shard(torch.zeros(5, 3), GRID, P("tp"))
    with pytest.raises(InputError, match="seed them alike"):
        x.copy_(torch.randn(5, 3, generator=seeded(Communicator.instance().rank())))


@on_ranks(2)
def test_slices_and_an_embeddings_padding():
    mesh = sf.DeviceMesh([0, 1], ["tp"])
    layer = sf.parallelize(nn.Embedding(10, 4, padding_idx=7), mesh, {"weight": P("tp")})
    layer.reset_parameters()
    expected = whole(layer.weight)
    assert (expected == 0).all(1).nonzero().flatten().tolist() == [7]
    for weight in (layer.weight, expected):
        weight.data[0].zero_()
        weight.data[4:6] = 2.0
        init.eye_(weight[3:7, 1:])
    assert_close(whole(layer.weight), expected, rtol=0, atol=0)


@exhaustive
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(400, 401),
        lambda: nn.Conv2d(20, 401, 3),
        lambda: nn.LayerNorm(5),
        lambda: nn.BatchNorm1d(5),
        lambda: nn.LSTM(20, 101),
        lambda: nn.MultiheadAttention(100, 2),
    ],
)
def test_the_usual_modules_reset_themselves(make):
    def run(_):
        layer = sf.parallelize(make(), sf.DeviceMesh([0, 1], ["tp"]), {"*weight*": P("tp")})
        for parameter in layer.parameters():
            parameter.data.fill_(7)
        for each in reversed(list(layer.modules())):
            (getattr(each, "reset_parameters", None) or each._reset_parameters)()
        return sf.full_state_dict(layer)

    first, second = simulate(2, run)
    assert_close(first, second, rtol=0, atol=0)
    for name, expected in make().state_dict().items():
        assert_close(first[name].abs().max(), expected.abs().max(), rtol=0.05, atol=0)
