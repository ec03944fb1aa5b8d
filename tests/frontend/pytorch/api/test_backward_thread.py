"""On a GPU, autograd runs the backward on a thread of its own. Here a second thread stands in."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardfuse as sf
from shardfuse import P
from shardfuse.frontend.pytorch.tensor import moves
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.diagnostics.profiler import observing
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.ranks import captures, drawn, on_ranks


def on_a_second_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def layer(x, w):
    return (x @ w).tanh()


def gradients_of(function, *tensors):
    leaves = [x.clone().requires_grad_() for x in tensors]
    return torch.autograd.grad(function(*leaves).sum(), leaves)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_function_is_not_captured_again(use_reentrant):
    compiled, given = sf.compile(layer), drawn((3, 4), (4, 5))
    leaves = [x.clone().requires_grad_() for x in given]
    counts = []
    for _ in range(2):
        loss = checkpoint(compiled, *leaves, use_reentrant=use_reentrant).sum()
        on_a_second_thread(loss.backward)
        counts.append(on_a_second_thread(captures, compiled))
    # The reentrant kind runs first without gradients.
    assert counts == [1 + use_reentrant] * 2
    assert_close([x.grad / 2 for x in leaves], gradients_of(layer, *given))


@pytest.mark.parametrize("is_checkpointed", [False, True])
@on_ranks(2)
def test_a_simulated_rank_stays_itself(is_checkpointed):
    mesh, compiled, (x, w) = sf.DeviceMesh([0, 1]), sf.compile(layer), drawn((3, 4), (4, 6))
    local = w.chunk(2, 1)[Communicator.instance().rank()].clone().requires_grad_()
    leaf = x.clone().requires_grad_()
    given = leaf, sf.from_local(local, mesh, P(None, mesh.names[0]), w.shape)
    y = checkpoint(compiled, *given, use_reentrant=False) if is_checkpointed else compiled(*given)
    on_a_second_thread(y.full().sum().backward)
    for_x, for_w = gradients_of(layer, x, w)
    assert_close(leaf.grad, for_x)
    assert_close(local.grad, for_w.chunk(2, 1)[Communicator.instance().rank()])
    assert captures(compiled) == 1


def test_a_move_is_planned_once_for_all_threads():
    assert on_a_second_thread(moves._programs.own) is moves._programs.own()
    assert len({moves._programs.own(), *simulate(2, lambda _: moves._programs.own())}) == 3


def test_an_observer_of_the_step_sees_the_backward():
    calls, leaves = [], [x.requires_grad_() for x in drawn((3, 4), (4, 5))]
    with observing(calls.append, every_thread=False):
        on_a_second_thread(sf.compile(layer)(*leaves).sum().backward)
    assert len(calls) == 2


def test_an_observer_of_the_backward_alone_sees_it(monkeypatch):
    engine = torch.autograd.Variable._execution_engine

    class DeviceThread:
        """It gets what torch has stashed for it, and none of Python's state."""

        def run_backward(self, *arguments, **named):
            if not torch._C._is_key_in_tls("context"):  # this torch hands nothing over
                return engine.run_backward(*arguments, **named)

            def run(handed):
                torch._C._stash_obj_in_tls("context", handed)
                try:
                    return engine.run_backward(*arguments, **named)
                finally:
                    torch._C._stash_obj_in_tls("context", None)
                    getattr(torch._C, "_remove_obj_from_tls", str)("context")

            return on_a_second_thread(run, torch._C._get_obj_in_tls("context"))

    calls, leaves = [], [x.requires_grad_() for x in drawn((3, 4), (4, 5))]
    loss = sf.compile(layer)(*leaves).sum()
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", DeviceThread())
    with observing(calls.append, every_thread=False):
        loss.backward()
    assert len(calls) == 1


def test_a_function_that_outlives_a_simulation_keeps_none_of_it():
    compiled, (x, w), mesh = sf.compile(layer), drawn((3, 4), (4, 6)), sf.DeviceMesh([0, 1])

    def rank(communicator):
        compiled(x, sf.shard(w, mesh, P(None, mesh.names[0])))
        return weakref.ref(compiled._functions.own())

    states = simulate(2, rank)
    gc.collect()
    assert [state() for state in states] == [None, None]


def test_a_copy_captures_its_own_module():
    original = torch.nn.Linear(4, 2).double()
    original.fast, (x,) = sf.compile(original.forward), drawn((3, 4))
    original.fast(x)
    copied = copy.deepcopy(original)
    torch.nn.init.zeros_(copied.weight)
    assert_close(copied.fast(x), copied(x))
