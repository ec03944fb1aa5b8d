"""`load_safetensors` gives the file's values, or names the fault and changes nothing."""

import json

import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn
from torch.testing import assert_close

import shardfuse as sf
from shardfuse.errors import ShardfuseError
from shardfuse.multidevice.simulator import simulate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIR = sf.DeviceMesh([0, 1], names=["x"])
INDEX = "model.safetensors.index.json"
FLOAT8 = torch.float8_e4m3fn


def model(dtype=torch.float32):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    net[3].weight = net[2].weight
    net.register_buffer("steps", torch.zeros(2, dtype=torch.uint8))
    net.register_buffer("table", torch.ones(2), persistent=False)
    return net.to(dtype)


def state(**changes):
    """A name's first underscore is a dot, and None removes it."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: (torch.rand(x.shape, generator=generator) * 9).to(x.dtype)
        for name, x in model().state_dict().items()
    }
    tensors["3.weight"] = tensors["2.weight"].clone()
    tensors |= {name.replace("_", ".", 1): x for name, x in changes.items()}
    return {name: x for name, x in tensors.items() if x is not None}


def load(path, net, refusal=None):
    """Returns what the ranks then hold. `path` may be a function of the rank."""

    def run(job):
        parallel = sf.parallelize(net, PAIR, {"*.weight": sf.P("x")})
        own = path(job.rank()) if callable(path) else path
        if refusal is None:
            sf.load_safetensors(parallel, own)
        else:
            with pytest.raises(ShardfuseError, match=refusal):
                sf.load_safetensors(parallel, own)
        return sf.full_state_dict(parallel)

    loaded, _ = simulate(2, run)
    if refusal is not None:
        assert_close(loaded, net.state_dict(), rtol=0, atol=0)
    return loaded


def save_in_two(folder):
    tensors = state()
    files = {name: f"part{int(name < '2')}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    return json.dumps({"metadata": {}, "weight_map": files}, indent=2)


@pytest.mark.parametrize(
    ("name", "given", "encoding"),
    [
        (INDEX, "", "utf-8"),
        (INDEX, INDEX, "utf-8-sig"),
        ("unet.safetensors.index.fp16.json", "", "utf-16"),
    ],
)
def test_the_index_says_which_files_count(tmp_path, name, given, encoding):
    (tmp_path / name).write_text(save_in_two(tmp_path), encoding=encoding, newline="\r\n")
    for stale in ("model.safetensors", "z.safetensors"):
        save_file({name: x + 1 for name, x in state().items()}, tmp_path / stale)
    assert_close(load(tmp_path / given, model()), state(), rtol=0, atol=0)


def test_a_folder_that_leaves_a_doubt(tmp_path):
    load(tmp_path, model(), "has no .safetensors file")
    index = save_in_two(tmp_path)
    (tmp_path / "._part0.safetensors").write_bytes(b"from macOS")
    assert_close(load(tmp_path, model()), state())
    save_file(state(), tmp_path / "old.safetensors")
    load(tmp_path, model(), "old.safetensors is also in .*part0")
    for name in "ab":
        (tmp_path / f"{name}.safetensors.index.json").write_text(index)
    load(tmp_path, model(), "several indices")
    for text, refusal in [
        (index.replace("part0", "gone"), "not there, .*gone.safetensors"),
        (index.replace("part0", "part1"), "puts .* in .*part1.safetensors, which lacks it"),
        (index.replace("0.bias", "2.bias"), "lists 2.bias twice"),
        (index.replace("weight_map", "map"), "has no 'weight_map'"),
        (index[:-9], "as a safetensors index"),
    ]:
        (tmp_path / INDEX).write_text(text)
        load(tmp_path, model(), refusal)


def last_is(value):
    """Only rank 1 holds that element."""
    return torch.tensor([1.0] * 15 + [value]).view(4, 4)


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"1_running_var": None, "0_bias": None}, "lacks 2 tensors: 0.bias, 1.running_var"),
        ({"0_bias": None, "2_bias": None, "bias": torch.ones(4)}, "could be 0.bias or 2.bias"),
        ({"3_weight": last_is(2)}, "2.weight .* and 3.weight .* differ"),
        ({"3_bias": torch.ones(5)}, r"3.bias .* is \[5\]"),
        ({"0_weight": last_is(1).char()}, "0.weight .* is torch.int8"),
        ({"0_weight": last_is(1).to(FLOAT8), "0_weight_scale_inv": torch.ones(1)}, "scale_inv"),
        ({"0_weight": last_is(1).to(FLOAT8), "0_scale_weight": torch.ones(1)}, "scale_weight"),
        ({"0_weight": last_is(1).to(torch.float8_e8m0fnu)}, "is F8_E8M0"),
        ({"0_weight": last_is(1e5)}, "0.weight .* torch.float16 cannot hold"),
        ({"steps": torch.tensor([1, 256])}, "steps .* cannot hold"),
        ({"steps": torch.tensor([1, -1], dtype=torch.int8)}, "steps .* cannot hold"),
        ({"steps": torch.tensor([1, 0.5])}, "steps .* cannot hold"),
    ],
)
def test_all_ranks_refuse_and_change_nothing(tmp_path, changes, refusal):
    save_file(state(**changes), tmp_path / "a.safetensors")
    load(tmp_path, model(torch.float16), refusal)


def test_a_name_with_and_without_its_first_part(tmp_path):
    save_file(state() | {"running_var": torch.zeros(4)}, tmp_path / "a.safetensors")
    load(tmp_path, model(), "1.running_var .* and running_var .* differ")


def test_a_file_that_one_rank_lacks(tmp_path):
    (tmp_path / "0").write_bytes(save(state()))
    load(lambda rank: tmp_path / str(rank), model(), "cannot read .*/1 as safetensors")


def test_what_is_exact_or_not_needed_is_taken_quietly(tmp_path):
    exact = {"0_weight": last_is(0.5).to(FLOAT8), "steps": torch.tensor([1, 255])}
    given = state(**exact, **{"2_weight": None, "1_num_batches_tracked": None})
    save_file(given, tmp_path / "a.safetensors")
    (expected := model(torch.float64)).load_state_dict(given, strict=False)
    assert_close(load(tmp_path, model(torch.float64)), expected.state_dict(), rtol=0, atol=0)


def test_rounding_and_unused_tensors_are_named(tmp_path):
    save_file(state(**{"4_bias": torch.ones(4)}), tmp_path / "a.safetensors")
    (expected := model(torch.bfloat16)).load_state_dict(state())
    with pytest.warns(UserWarning) as caught:
        loaded = load(tmp_path, model(torch.bfloat16))
    assert_close(loaded, expected.state_dict(), rtol=0, atol=0)
    said = "".join(str(warning.message) for warning in caught)
    assert "0.weight (torch.float32 to torch.bfloat16)" in said and "no place for 4.bias" in said
