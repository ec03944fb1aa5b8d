"""A function's side effects happen at each call, once, with real tensors."""

import collections
import logging
import types

import pytest
import torch
from torch import nn

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.one_device import PAIR, as_on_one_device, filled

X = torch.arange(8.0).view(4, 2)
LATEST = None
LOGGER = logging.getLogger(__name__)


def linear(on):
    model = filled(nn.Sequential(nn.Linear(2, 2), nn.Identity()))
    return on.parallelize(model, {"0.*": P("x")})


@as_on_one_device()
def test_lists_and_dicts_among_the_arguments(on):
    def remember(x, history, state, recent):
        history.append(x * 2)
        state["total"] = state.pop("total") + x
        state["inner"]["calls"] += 1
        recent.appendleft(x)
        return history

    function, history, recent = on.compile(remember), [], collections.deque(maxlen=1)
    state = {"total": on.shard(X, "x"), "inner": (inner := {"calls": 0})}
    same = [function(on.shard(X + n, "x"), history, state, recent) is history for n in range(2)]
    return (
        same,
        history,
        state,
        state["inner"] is inner,
        list(state) == ["inner", "total"],
        [*recent],
    )


@as_on_one_device(captures=1)
def test_one_list_that_is_passed_twice(on):
    def both(a, b):
        a[0] = a[0] * 2
        return b[0] * 2

    return on.compile(both)(shared := [X], shared), shared


@as_on_one_device(op_by_op="both takes as an argument and finds by itself")
def test_an_argument_that_is_also_closed_over(on):
    shared = [X]

    def both(given):
        given[0] = given[0] * 2
        return shared[0] * 2

    return on.compile(both)(shared), shared


@as_on_one_device(captures=3)
def test_a_tensor_that_an_attribute_carries_from_call_to_call(on):
    class Recurrent(nn.Module):
        def forward(self, x):
            self.rows = x * 2 if self.rows is None else torch.cat([self.rows, x])
            return self.rows

    model, results = on.parallelize(Recurrent(), {}), []
    model.rows = None
    for step in range(6):
        results.append(model(X + step))
    return results, model.rows


@as_on_one_device(captures=2)
def test_a_loss_that_is_left_in_an_attribute_has_a_gradient(on):
    model = linear(on)
    model[1].register_forward_hook(lambda module, _, y: setattr(module, "extra", y.sum()))
    for x in (X, X + 1, X + 2):
        model(x)
        model[1].extra.backward()
    return model[0].weight.grad, model[1].extra


@as_on_one_device(captures=2)
def test_a_hook_that_fills_a_dict(on):
    model, seen, results = linear(on), {}, []
    model[0].register_forward_hook(lambda module, _, y: seen.update(first=y.detach()))
    for x in (X, X + 1, X + 2):
        model(x)
        results.append(seen["first"])
    return results


@as_on_one_device(op_by_op="changes seen at every call")
def test_a_hook_that_appends(on):
    model, seen = linear(on), []
    model[0].register_forward_hook(lambda module, _, y: seen.append(y.detach()))
    return [model(X + n) for n in range(6)], seen


@as_on_one_device(op_by_op="reads a tensor's memory")
def test_a_hook_that_reads_values_until_it_is_removed(on):
    model, seen, calls = linear(on), [], []
    model[0].register_forward_pre_hook(lambda *_: calls.append(1) if len(calls) < 3 else None)
    with model[0].register_forward_hook(lambda module, _, y: seen.append(y.data.numpy().ndim)):
        results = [model(X + n) for n in range(4)]
    if hasattr(model, "explain"):
        assert [call.op for call in model.explain(X).library_calls] == ["linear"]
    return results, seen, calls


@as_on_one_device(op_by_op="backward changes seen")
def test_a_backward_hook_that_records(on):
    model, seen = linear(on), []
    model[1].register_full_backward_hook(lambda module, _, gradients: seen.append(gradients[0]))
    for n in range(2):
        model(X + n).square().sum().backward()
    return seen, model[0].weight.grad


@as_on_one_device(ranks=1, captures=3)
def test_counters_in_globals_cells_and_attributes(on):
    global LATEST
    LATEST, count, holder = 0, 0, types.SimpleNamespace(count=0)

    def counted(x):
        global LATEST
        nonlocal count
        LATEST, count, holder.count = LATEST + 1, count + 2, holder.count + 3
        return x * 2

    function = on.compile(counted)
    return [(function(X), LATEST, count, holder.count) for _ in range(6)]


@as_on_one_device(ranks=1, op_by_op="changes holder.count at every call")
def test_a_counter_that_cannot_be_an_input(on):
    holder = types.SimpleNamespace(count=0)

    def counted(x):
        holder.count += 1
        return x * len(range(holder.count))

    function = on.compile(counted)
    return [function(X) for _ in range(6)]


@as_on_one_device(captures=2)
def test_a_float_that_the_function_decays(on):
    holder = types.SimpleNamespace(rate=1.0)

    def decayed(x):
        holder.rate *= 0.5
        return x * holder.rate

    function = on.compile(decayed)
    return [(function(X), holder.rate) for _ in range(6)]


@as_on_one_device(captures=2)
def test_a_flag_that_is_set_to_what_it_was(on):
    holder = types.SimpleNamespace(ran=True)
    function = on.compile(lambda x: setattr(holder, "ran", True) or x * 2)
    function(X)
    holder.ran = False
    return function(X), holder.ran


@as_on_one_device(ranks=1, op_by_op="manual_seed")
def test_a_seed_inside(on):
    function = on.compile(lambda x: torch.manual_seed(7) and x + torch.randn(2))
    return function(X), function(X)


@as_on_one_device(op_by_op="uses .grad")
def test_a_whole_step_with_an_optimizer(on):
    model = linear(on)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)

    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    function = on.compile(step)
    return [function(X) for _ in range(3)], model[0].weight


@as_on_one_device(op_by_op="reads a tensor's memory")
def test_a_function_cannot_catch_what_stops_its_capture(on):
    def careful(x):
        try:
            return x * x.numpy().sum()
        except Exception:
            return x

    return on.compile(careful)(on.shard(X, "x"))


def test_a_tensor_is_printed_and_logged_with_its_values(capsys, caplog):
    with pytest.warns(UserWarning, match="op by op.*prints or logs a tensor"):
        for say in (lambda x: print(x[1]), lambda x: LOGGER.error("%s", x[1])):
            (function := sf.compile(say))(X), function(X)
    logged = [record.message for record in caplog.records if record.name == __name__]
    assert capsys.readouterr().out.splitlines() == logged == ["tensor([2., 3.])"] * 2


def test_one_rank_alone_may_print_and_log_other_things(capsys, caplog):
    def run(job):
        def talk(x, is_first):
            if is_first:
                print("rows", x.shape[0], sep=": ")
                LOGGER.info("shape %s", x.shape)
            return x.sum()

        function, x = sf.compile(talk), sf.shard(X, PAIR, P("x"))
        function.explain(x, job.rank() == 0)
        for level in (logging.ERROR, logging.INFO, logging.INFO):
            if job.rank() == 0:
                caplog.set_level(level, __name__)
            assert function(x, job.rank() == 0).item() == X.sum()

    simulate(2, run)
    logged = [(x.message, x.funcName) for x in caplog.records if x.name == __name__]
    assert capsys.readouterr().out == "rows: 4\n" * 3
    assert logged == [("shape torch.Size([4, 2])", "talk")] * 2


def test_explain_has_no_effects_and_shows_a_function_that_runs_op_by_op():
    seen = []
    sf.compile(lambda x: seen.append(x * 2)).explain(X)
    plan = sf.compile(lambda x: seen.append(x) or print(x)).explain(X)
    assert not seen and "op by op" in str(plan) and "prints or logs a tensor" in str(plan)


def test_an_error_comes_after_the_effects_before_it_and_is_torchs_own():
    seen = []
    function = sf.compile(lambda x, y: seen.append(1) or x + y)
    with pytest.raises(RuntimeError, match="must match the size of tensor b"):
        function(X, torch.ones(3, 2))
    assert seen == [1] and function.explain(X, X + 1).kernels


@pytest.mark.parametrize("failing", [[0], [1], [0, 1]], ids=str)
def test_a_call_that_fails_in_its_capture_raises_on_every_rank(failing):
    def run(job):
        function, x = sf.compile(lambda x, y: x + y), sf.shard(X, PAIR, P("x"))
        with pytest.raises(RuntimeError, match=r"broadcast|must match"):
            function(x, torch.ones(3 if job.rank() in failing else 2))
        assert torch.equal(function(x, torch.ones(2)).full(), X + 1)

    simulate(2, run)
