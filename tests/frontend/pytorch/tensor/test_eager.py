"""Unmodified code runs op by op on ShardedTensors, with one device's results."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import shardfuse as sf
from shardfuse import P, ShardedTensor, ShardfuseError
from shardfuse.frontend.pytorch.tensor import eager
from tests.frontend.pytorch.ranks import drawn, on_ranks
from tests.frontend.pytorch.tensor.test_views import LAST, PAIR, assert_as_on_one_device, whole

exhaustive = pytest.mark.exhaustive
pytestmark = pytest.mark.filterwarnings("ignore:.*has no generated kernel")
TOKENS = torch.tensor([[1, 5, 2, 7, 3], [4, 0, 6, 6, 2]])


def llama():
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config), sf.plans.llama(config, vocabulary=True)


def gpt2():
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, **dropout)
    return transformers.GPT2LMHeadModel(config), sf.plans.gpt2(config)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    return layer, {"*in_proj*": P(sf.Split("tp", 3)), "linear1.*": P("tp"), "*2.weight": P("tp")}


def normalized():
    return nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(5)), {"0.*": P("tp"), "1.*_mean": P("tp")}


def lstm():
    return nn.LSTM(8, 4), {"weight*": P("tp")}


def output(model):
    """It goes round the compiled forward."""
    if isinstance(model, transformers.PreTrainedModel):
        result = type(model).forward(model, TOKENS, labels=TOKENS)
        return result.logits + result.loss
    result = type(model).forward(model, *drawn((2, 5, 8), dtype=torch.float32))
    return result[0] if isinstance(model, nn.LSTM) else result


def trained(model):
    (result := output(model)).sin().sum().backward()
    gradients = [x.grad for x in model.parameters()]
    for x in model.parameters():
        assert type(x.grad) is type(x.data)
        assert getattr(x.grad, "_distribution", None) is getattr(x, "_distribution", None)
    torch.optim.SGD(model.parameters(), 0.1).step()
    return result, gradients, list(model.state_dict().values())


def evaluated(model):
    with torch.no_grad():
        first = output(model.eval())
    with torch.inference_mode():
        return first, output(model), output(model.train()), list(model.buffers())


@pytest.mark.parametrize(
    ("make", "is_stored"),
    [
        pytest.param(
            make, is_stored, marks=[] if (make, is_stored) == (normalized, 0) else exhaustive
        )
        for make in (normalized, lstm, encoder, llama, gpt2)
        for is_stored in (False, True)
    ],
)
def test_a_model(make, is_stored):
    torch.manual_seed(0)
    model, plan = make()
    if is_stored:
        plan = {name: P("tp", stored="tp") for name, _ in model.named_parameters()}
    alone = copy.deepcopy(model)
    expected = whole([trained(alone), evaluated(alone)])

    @on_ranks(2)
    def check():
        parallel = sf.parallelize(model, PAIR, plan)
        assert_close(whole([trained(parallel), evaluated(parallel)]), expected)

    check()


@exhaustive
@pytest.mark.parametrize("make", [normalized, llama])
def test_a_model_under_autocast(make):
    torch.manual_seed(0)
    model, plan = make()

    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            result = output(model)
        result.float().sum().backward()
        return result.dtype, whole(result).bfloat16(), [x.grad.dtype for x in model.parameters()]

    dtype, expected, dtypes = run(copy.deepcopy(model))

    @on_ranks(2)
    def check():
        found = run(sf.parallelize(model, PAIR, plan))
        assert (found[0], found[2]) == (dtype, dtypes)
        assert_close(found[1], expected)

    check()


@on_ranks(2)
def test_a_gradient_has_the_form_of_its_tensor():
    def program(x):
        plain, seen = drawn((6, 4), seed=1)[0].requires_grad_(), []
        plain.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        x.requires_grad_().register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
        hidden = plain * 2
        hidden.retain_grad()
        loss = (hidden * x * x).sum()
        (slope,) = torch.autograd.grad(loss, plain, create_graph=True)
        (loss + (slope * slope).sum()).backward()
        assert {type(plain.grad), type(slope), type(hidden.grad), type(seen[0])} == {torch.Tensor}
        assert getattr(x.grad, "spec", None) == getattr(x, "spec", None)
        return plain.grad, x.grad, hidden.grad, len(seen)

    assert_as_on_one_device(program, spec=P("tp", stored="tp"))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x, factor)
        return x * factor

    @staticmethod
    def backward(context, gradient):
        x, factor = context.saved_tensors
        return gradient * factor, (gradient * x).sum()


@on_ranks(2)
def test_gradients_of_a_custom_function():
    def program(x):
        x = x[1:]  # a leaf may be a view
        factor = torch.tensor(2.0, dtype=x.dtype, requires_grad=True)
        Scale.apply(x.requires_grad_(), factor).backward(torch.ones(5, 4, dtype=x.dtype))
        assert (type(x.grad), type(factor.grad)) == (type(x), torch.Tensor)
        return x.grad, factor.grad

    assert_as_on_one_device(program)


@on_ranks(2)
def test_a_plain_tensor_is_updated_by_a_sharded_one():
    def program(x):
        total, seen = torch.ones(2, 6, 4, dtype=x.dtype), []
        total[0] = x.requires_grad_()
        total[1].mul_(x)
        total += x
        total.register_hook(seen.append)
        total.square().sum().backward()
        torch.neg(x.detach(), out=(out := torch.empty(0, dtype=x.dtype)))
        assert type(total) is type(out) is torch.Tensor and type(x.grad) is type(x)
        return total, out, x.grad, seen

    assert_as_on_one_device(program)


@pytest.mark.parametrize("cut", [(LAST, P()), pytest.param((LAST, P("tp")), marks=exhaustive)])
@on_ranks(4)
def test_shapes_that_depend_on_data(cut):
    def program(x):
        mask = x.requires_grad_() > 0
        return x[mask], mask.nonzero(), x.detach().round().unique(), x.masked_select(mask)

    assert_as_on_one_device(program, *cut)


@on_ranks(2)
def test_dropout_keeps_half():
    kept = nn.functional.dropout(sf.shard(torch.ones(4000), PAIR, P("tp")), 0.5).full()
    assert kept.unique().tolist() == [0, 2] and abs(kept.mean() - 1) < 0.1


def test_an_op_that_gathers_warns_once(monkeypatch):
    monkeypatch.setattr(eager, "_WARNED_OF", set())

    @on_ranks(2)
    def run():
        x = sf.shard(torch.arange(4), PAIR, P("tp"))
        assert x.nonzero().tolist() == x.nonzero().tolist() == [[1], [2], [3]]

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        run()
    assert ["runs through torch on whole operands" in str(x.message) for x in seen] == [True]


@on_ranks(2)
def test_values_are_read_rightly_or_not_at_all():
    x = sf.shard(torch.arange(4), PAIR, P("tp"))
    assert (float(x[3]), int(x[2]), "abcd"[x[1]], bool(x[0])) == (3, 2, "b", False)
    assert torch.tensor([x[3], x[0]]).tolist() == [3, 0]
    assert x.cpu().numpy().tolist() == torch.asarray(x, copy=True).tolist() == [0, 1, 2, 3]
    assert x.is_set_to(x.detach()) and not x.is_set_to(x.clone())
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1
    for read in (ShardedTensor.data_ptr, ShardedTensor.share_memory_, torch.from_dlpack):
        with pytest.raises(ShardfuseError, match="no memory of its own"):
            read(x)
    with pytest.raises(ShardfuseError, match=r"collective of torch\.distributed"):
        torch.ops._c10d_functional.all_reduce(x, "sum", "0")
