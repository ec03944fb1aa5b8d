"""Recurrent cells and layers in a capture, as products and elementwise ops on every device.

torch would choose cuDNN's, MKL-DNN's or its own fused kernels, which have no sharding rules. Its
Python decompositions will not serve: they leave out the dropout between layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardfuse.frontend.pytorch.torch_private import DispatchKey, dispatch_cache_of

aten = torch.ops.aten
State = Sequence[Tensor]  # the hidden state, then an LSTM's cell state
# From the gates' sums for the input and for the hidden state: the next state, and the gates.
Step = Callable[[Tensor, Tensor, State], tuple[State, State]]


def _elman(
    activation: Callable[[Tensor], Tensor], of_input: Tensor, of_hidden: Tensor, state: State
) -> tuple[State, State]:
    return [activation(of_input + of_hidden)], []


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> tuple[State, State]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        _gates(of_input, 3),
        _gates(of_hidden, 3),
    )
    reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
    new = (x_new + reset * h_new).tanh()
    return [new + update * (state[0] - new)], [reset, update, new, state[0], h_new]


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> tuple[State, State]:
    admit, forget, new, emit = _gates(of_input + of_hidden, 4)
    admit, forget, new, emit = admit.sigmoid(), forget.sigmoid(), new.tanh(), emit.sigmoid()
    cell = forget * state[-1] + admit * new
    return [emit * cell.tanh(), cell], [admit, forget, new, emit]


def _gates(sums: Tensor, count: int) -> Sequence[Tensor]:
    return torch.unflatten(sums, -1, (count, sums.shape[-1] // count)).unbind(-2)


def _cell(
    step: Step,
    x: Tensor,
    hx: Tensor | State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = [hx] if isinstance(hx, Tensor) else hx
    for part in state:  # or else it would broadcast
        if part.shape != (x.shape[0], w_hh.shape[1]):
            raise RuntimeError("a cell's state has the wrong shape; give [batch, hidden size]")
    state, _ = step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def _fused_cell(
    step: Step,
    of_input: Tensor,
    of_hidden: Tensor,
    previous: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """CUDA's: it is given the products, and also returns the gates."""
    of_input = of_input if b_ih is None else of_input + b_ih
    state, gates = step(of_input, of_hidden if b_hh is None else of_hidden + b_hh, [previous])
    return *state, torch.cat(list(gates), -1)


def _layers(
    step: Step,
    x: Tensor,
    hx: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    initial, directions = [hx] if isinstance(hx, Tensor) else hx, 1 + is_bidirectional
    each, time = len(parameters) // (layers * directions), int(is_batch_first)
    if x.shape[time] == 0:
        raise RuntimeError("a recurrent layer's sequence is empty; give at least one step")
    finals: list[State] = []
    for layer in range(layers):
        if layer and dropout and is_training:
            x = F.dropout(x, dropout)
        outputs = []
        for is_reversed in (False, True)[:directions]:
            number = len(finals)
            w_ih, w_hh, *others = parameters[number * each : (number + 1) * each]
            b_ih, b_hh, *projection = others if has_biases else (None, None, *others)
            state: State = [part[number] for part in initial]
            hidden, order = [], slice(None, None, -1 if is_reversed else 1)
            for of_input in F.linear(x, w_ih, b_ih).unbind(time)[order]:
                state, _ = step(of_input, F.linear(state[0], w_hh, b_hh), state)
                if projection:
                    state = [F.linear(state[0], *projection), state[1]]
                hidden.append(state[0])
            outputs.append(_stacked(hidden[order], time))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x, *(_stacked(parts, 0) for parts in zip(*finals, strict=True))


def _stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.stack` joins along the next axis and then reshapes, which moves a sharded batch."""
    return torch.cat([part.unsqueeze(axis) for part in parts], axis)


_STEPS: dict[str, Step] = {
    "rnn_tanh": partial(_elman, torch.tanh),
    "rnn_relu": partial(_elman, torch.relu),
    "gru": _gru,
    "lstm": _lstm,
}
_SPELLINGS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name).input: partial(_layers, step) for name, step in _STEPS.items()},
    **{
        getattr(aten, f"{name}_cell").default: partial(_cell, step) for name, step in _STEPS.items()
    },
    aten._thnn_fused_gru_cell.default: partial(_fused_cell, _gru),
    aten._thnn_fused_lstm_cell.default: partial(_fused_cell, _lstm),
    # `flatten_parameters` only moves the weights into one buffer, for cuDNN.
    aten._cudnn_rnn_flatten_weight.default: lambda weights, *_: weights[0].new_empty(0),
}
_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


@contextmanager
def unrolled_recurrence() -> Iterator[None]:
    """Takes effect under the Python dispatcher: above autograd, so no backward op is met either."""

    def use(op: Any, kernels: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        dispatch_cache_of(op).clear()

    with ExitStack() as restore:
        for op, spelling in _SPELLINGS.items():
            restore.callback(use, op, dict(op.py_kernels))
            use(op, dict.fromkeys(_KEYS, spelling))
        yield
