"""Recurrent ops are spelled out under capture, whichever kernels the device has for them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import shardfuse as sf
from shardfuse import P
from tests.frontend.pytorch.ranks import drawn, on_ranks

aten = torch.ops.aten
# An op that runs through torch warns.
pytestmark = pytest.mark.filterwarnings("error:.*runs through torch")
exhaustive = pytest.mark.exhaustive


def results_and_gradients(function, x, parameters):
    x = x.clone().requires_grad_()
    results = tree_leaves(function(x))
    return results, torch.autograd.grad(sum(y.sin().sum() for y in results), [x, *parameters])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True, "batch_first": True, "proj_size": 2}),
        pytest.param(nn.GRUCell, {}, marks=exhaustive),
        pytest.param(nn.LSTMCell, {}, marks=exhaustive),
        pytest.param(nn.RNNCell, {"bias": False}, marks=exhaustive),
        pytest.param(nn.RNNCell, {"nonlinearity": "relu"}, marks=exhaustive),
        pytest.param(nn.LSTM, {"bias": False, "proj_size": 2, "num_layers": 2}, marks=exhaustive),
        pytest.param(nn.GRU, {"num_layers": 2, "bidirectional": True}, marks=exhaustive),
        pytest.param(nn.RNN, {"bias": False, "batch_first": True}, marks=exhaustive),
        pytest.param(nn.RNN, {"nonlinearity": "relu", "num_layers": 2}, marks=exhaustive),
    ],
)
def test_results_and_gradients_are_torchs(kind, options):
    module = kind(4, 5, **options).double()
    (x,) = drawn((3, 4) if "Cell" in kind.__name__ else (3, 2, 4))
    parameters = list(module.parameters())
    assert_close(
        results_and_gradients(sf.compile(module), x, parameters),
        results_and_gradients(module, x, parameters),
    )


@pytest.mark.parametrize(("kind", "gates"), [(nn.GRUCell, 3), (nn.LSTMCell, 4)])
def test_cudas_fused_cells_are_captured(kind, gates):
    cell, (x, h, c) = kind(4, 5).double(), drawn((3, 4), (3, 5), (3, 5))

    def as_on_cuda(x):
        fused, state = (
            (aten._thnn_fused_gru_cell, h) if gates == 3 else (aten._thnn_fused_lstm_cell, c)
        )
        sums = x @ cell.weight_ih.T, h @ cell.weight_hh.T
        return fused(*sums, state, cell.bias_ih, cell.bias_hh)[:-1]

    parameters = list(cell.parameters())
    assert_close(
        results_and_gradients(sf.compile(as_on_cuda), x, parameters),
        results_and_gradients(lambda x: cell(x, h if gates == 3 else (h, c)), x, parameters),
    )


def test_flattening_for_cudnn_is_no_part_of_the_program():
    module, (x,) = nn.RNN(4, 5).double(), drawn((1, 3, 4))

    def forward(x):  # `flatten_parameters` makes this call on a GPU
        torch._cudnn_rnn_flatten_weight(module._flat_weights, 4, 4, 1, 5, 0, 1, False, False)
        return module(x)

    with torch.no_grad():
        assert_close(sf.compile(forward)(x), module(x))


def test_dropout_between_layers_is_kept():
    module, (x,) = nn.RNN(4, 5, num_layers=2, dropout=1.0).double(), drawn((1, 3, 4))
    with torch.no_grad():
        dropped = sf.compile(module)(x)
        assert_close(dropped, module(x))
        assert not torch.allclose(dropped[0], module.eval()(x)[0])


@on_ranks(2)
def test_a_sharded_batch_needs_no_communication():
    module, mesh = nn.LSTM(4, 5), sf.DeviceMesh([0, 1])
    (x,) = drawn((2, 3, 4), dtype=torch.float32)  # for which torch has a CPU kernel of its own
    given, compiled = sf.shard(x, mesh, P(None, mesh.names[0])), sf.compile(module)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(*drawn(parameter.shape))
        assert not compiled.explain(given).collectives
        assert_close(compiled(given)[0].full(), module(x)[0])


@exhaustive
def test_a_checkpoint_inside_the_function_reruns_the_same_ops():
    module, (x,) = nn.GRU(4, 5).double(), drawn((2, 3, 4))
    compiled = sf.compile(lambda x: checkpoint(module, x, use_reentrant=False))
    assert_close(results_and_gradients(compiled, x, []), results_and_gradients(module, x, []))


def test_a_state_of_another_batch_is_refused_and_torch_is_left_as_it_was():
    cell, (x, h) = nn.GRUCell(4, 5).double(), drawn((3, 4), (1, 5))
    sf.compile(cell).explain(x)
    with pytest.raises(RuntimeError, match="state has the wrong shape"):
        sf.compile(cell, fullgraph=True)(x, h)
    assert not aten.gru_cell.default.py_kernels
