"""A model that is built with no values gets them after `parallelize`, or refuses to run."""

import copy

import pytest
import torch
import transformers.initialization as initialization
from safetensors.torch import save_model
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import shardfuse as sf
from shardfuse import P
from shardfuse.errors import InputError
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.arrangements import ARRANGEMENTS, DP, FSDP, TP, Net, arrangements, batch
from tests.frontend.pytorch.one_device import whole

exhaustive = pytest.mark.exhaustive
TOKENS = torch.arange(16).view(2, 8)
CONTEXTS = {"parameters": sf.meta_parameters, "device": lambda: torch.device("meta")}


@pytest.fixture(autouse=True)
def unpatched_initializers(monkeypatch):
    """transformers patches torch.nn.init for a while, and simulated ranks would leave it so."""
    monkeypatch.setattr(initialization, "TORCH_MODULES_TO_PATCH", ())


def llama():
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    return LlamaForCausalLM(config).eval()


def gpt2():
    config = GPT2Config(vocab_size=64, n_positions=32, n_embd=32, n_layer=1, n_head=4)
    return GPT2LMHeadModel(config).eval()


def assert_as_if_built_with_values(model, make, runs=True):
    state, plain = sf.full_state_dict(model), make()
    for name, expected in plain.state_dict().items():
        if expected.ndim == 1:
            assert_close(state[name], expected)
        else:
            assert state[name].std().item() == pytest.approx(expected.std().item(), rel=0.25), name
            assert len(state[name].unique()) > 0.9 * expected.numel(), name
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_close(whole(list(model.buffers())), list(plain.buffers()))
    if runs:
        plain.load_state_dict(state)
        with torch.no_grad():
            assert_close(model(TOKENS).logits, plain(TOKENS).logits)


@pytest.mark.parametrize(
    ("make", "context", "is_fsdp"),
    [
        (llama, "parameters", False),
        pytest.param(llama, "parameters", True, marks=exhaustive),
        pytest.param(llama, "device", False, marks=exhaustive),
        pytest.param(llama, "device", True, marks=exhaustive),
        pytest.param(gpt2, "parameters", False, marks=exhaustive),
    ],
)
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=exhaustive)])
def test_init_weights_after_to_empty(make, context, is_fsdp, runs):
    def run(_):
        if is_fsdp:
            parallel = sf.parallelize(model, DP, FSDP, data_parallel="dp")
        else:
            plan = getattr(sf.plans, make.__name__)(model.config, vocabulary=True)
            parallel = sf.parallelize(model, TP, plan)
        parallel.init_weights()  # as in torch, this does nothing on the meta device
        with pytest.raises(InputError, match=r"on the meta device.*to_empty"):
            parallel(TOKENS)
        assert parallel.to_empty(device="cpu") is parallel
        parallel.init_weights()
        assert_as_if_built_with_values(parallel, make, runs)

    with CONTEXTS[context]():
        model = make()
    simulate(2, run)


def test_init_weights_without_parallelize():
    with sf.meta_parameters():
        model = llama()
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.data.fill_(7)
    model.init_weights()
    assert_as_if_built_with_values(model, llama)


def test_init_weights_leaves_what_a_checkpoint_gave(tmp_path):
    sf.save_checkpoint(tmp_path, saved := llama())
    with sf.meta_parameters():
        model = llama()
    sf.load_checkpoint(tmp_path, model)
    model.init_weights()
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_init_weights_leaves_what_was_loaded(tmp_path):
    save_model(plain := llama(), tmp_path / "model.safetensors")
    with sf.meta_parameters():
        model = llama()
    parallel = sf.parallelize(model, sf.DeviceMesh([0]), {})
    sf.load_safetensors(parallel, tmp_path)
    parallel.init_weights()
    assert_close(sf.full_state_dict(parallel), dict(plain.state_dict()))


@arrangements()
def test_reset_parameters_after_to_empty(arrangement):
    mesh, plan, axis, _ = ARRANGEMENTS[arrangement]

    def run(_):
        parallel = copy.deepcopy(sf.parallelize(model, mesh, plan, data_parallel=axis))
        optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
        for call in (parallel, parallel.check):
            with pytest.raises(InputError, match=r"gain is on the meta device.*5 of"):
                call(rows)
        for each in parallel.modules():
            each.to_empty(device="cpu", recurse=False)
            getattr(each, "reset_parameters", list)()
        assert parallel(rows).isnan().all()  # nothing has given the gain a value
        nn.init.ones_(parallel.gain)
        (plain := Net()).load_state_dict(sf.full_state_dict(parallel))
        for each, own in ((parallel, optimizer), (plain, torch.optim.SGD(plain.parameters(), 0.1))):
            each(rows).sum().backward()
            own.step()
        assert_close(sf.full_state_dict(parallel), dict(plain.state_dict()))

    rows = batch(0).float()
    with sf.meta_parameters():
        model = Net()
    simulate(mesh.size, run)


def test_to_empty_keeps_ties_attributes_and_real_buffers():
    with sf.meta_parameters():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        shared = nn.Parameter(torch.ones(4, 4))
        shared.no_decay = True
        model[0].weight = model[1].weight = shared
        model.register_buffer("table", torch.arange(3.0), persistent=False)

    def run(_):
        parallel = sf.parallelize(model, TP, {"0.weight": P("tp")}).to_empty(device="cpu")
        weight = parallel[0].weight
        assert weight is parallel[1].weight and weight.no_decay and weight.spec == P("tp")
        assert weight.local.shape == (2, 4) and weight.requires_grad and not weight.is_meta
        assert parallel.table.tolist() == [0, 1, 2]

    simulate(2, run)
