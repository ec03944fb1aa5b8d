"""Whatever Python state a function reads has its present value in each call."""

import contextvars
import dataclasses
import enum
import functools
import math
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from shardfuse import P
from tests.frontend.pytorch.one_device import as_on_one_device, filled
from tests.frontend.pytorch.ranks import captures

X = torch.arange(8.0).view(4, 2)
SCALE = 1
SETTINGS = types.ModuleType("settings")


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int = 1


def _global():
    return lambda: SCALE, lambda n: globals().update(SCALE=n)


def _cell():
    scale = 1

    def change(n):
        nonlocal scale
        scale = n

    return lambda: scale, change


def _imported():
    def read():
        from tests.frontend.pytorch.state.test_reads import SCALE

        return SCALE

    return read, _global()[1]


def _imported_module():
    def read():
        import os

        return int(os.environ.get("A_SCALE", "1").replace("_", ""))

    return read, lambda n: os.environ.update(A_SCALE=str(n))


def _default():
    def read(box=[1]):  # noqa: B006
        return box[0]

    return read, lambda n: read.__defaults__[0].__setitem__(0, n)


def _class_attribute():
    class Base:
        scale = 1

        @property
        def doubled(self):
            return self.scale * 2

    instance = type("Derived", (Base,), {})()
    return lambda: instance.doubled, lambda n: setattr(Base, "scale", n)


def _swapped_method():
    class Holder:
        def __call__(self):
            return self.get()

    holder = Holder()
    return holder, lambda n: setattr(Holder, "get", lambda self: n)


def _decorated():
    read, change = _cell()
    return torch.no_grad()(functools.partial(lambda inner: inner(), read)), change


def _attribute(make, read, name="scale"):
    def case():
        holder = make()
        return lambda: read(holder), lambda n: setattr(holder, name, n)

    return case


def _item(make, read, key):
    def case():
        holder = make()
        return lambda: read(holder), lambda n: holder.__setitem__(key, n)

    return case


def _context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(), variable.set


def _set():
    members = set()
    return lambda: max(members), lambda n: (members.clear(), members.add(n))


def _weak():
    reference = weakref.ref(holder := nn.Identity())
    return lambda: reference().scale, lambda n: setattr(holder, "scale", n)


def _renamed_key():
    names = {}
    return lambda: len(*names), lambda n: (names.clear(), names.update({"a" * n: None}))


def _member():
    Mode, box = enum.Enum("Mode", "a b c"), [None]
    return lambda: box[0].value, lambda n: box.__setitem__(0, Mode(n))


Namespace = types.SimpleNamespace
READS = {
    "global": _global,
    "cell": _cell,
    "imported": _imported,
    "environment": _imported_module,
    "default": _default,
    "class": _class_attribute,
    "method": _swapped_method,
    "decorated": _decorated,
    "module": lambda: (lambda: SETTINGS.scale, lambda n: setattr(SETTINGS, "scale", n)),
    "namespace": _attribute(Namespace, lambda x: x.scale),
    "slots": _attribute(Slotted, lambda x: x.scale),
    "thread": _attribute(threading.local, lambda x: x.scale),
    "computed name": _attribute(nn.Identity, lambda x: getattr(x, f"scale{len('a')}"), "scale1"),
    "vars": _attribute(Namespace, lambda x: sum(vars(x).values())),
    "__dict__": _attribute(Namespace, lambda x: sum(x.__dict__.values())),
    "asdict": _attribute(Slotted, lambda x: dataclasses.asdict(x)["scale"]),
    "tensor's": _attribute(lambda: torch.ones(1), lambda x: x.scale),
    "function's": _attribute(lambda: lambda: None, lambda x: x.scale),
    "format": _attribute(Namespace, lambda x: int("{0.scale}".format(x))),  # noqa: UP030, UP032
    "dict": _item(dict, lambda x: x["scale"], "scale"),
    "dict.get": _item(dict, lambda x: x.get("scale"), "scale"),
    "list": _item(lambda: [0], sum, 0),
    "array": _item(lambda: numpy.zeros(1), lambda x: int(x[0]), 0),
    "key": _renamed_key,
    "set": _set,
    "enum": _member,
    "context variable": _context_variable,
    "weak reference": _weak,
}


@pytest.mark.parametrize("name", READS)
def test_a_change_is_seen_and_nothing_else_is_captured_again(name, monkeypatch):
    monkeypatch.setenv("A_SCALE", "1")
    read, change = READS[name]()
    compiled = sf.compile(lambda x: x * read(), fullgraph=True)
    for n in (2, 2, 2, 2, 3):
        change(n)
        assert torch.equal(compiled(X), X * read())
    for _ in range(3):  # the last is a repeat
        compiled(X)
    change(2)
    assert torch.equal(compiled(X), X * read())
    assert captures(compiled) == 2


def test_an_attribute_that_appears_is_seen():
    holder = nn.Identity()
    compiled = sf.compile(lambda x: x * getattr(holder, "scale", 2), fullgraph=True)
    assert torch.equal(compiled(X), X * 2)
    holder.scale = 3
    assert torch.equal(compiled(X), X * 3)
    del holder.scale
    assert torch.equal(compiled(X), X * 2)


def test_what_is_not_read_may_change_freely():
    holder, settings = nn.Identity(), {"scale": 2, "step": 0}
    holder.step, holder.source = 0, iter(range(9))
    compiled = sf.compile(lambda x: holder(x) * settings["scale"], fullgraph=True)
    for step in range(4):
        holder.step = settings["step"] = step
        setattr(holder, f"extra{step}", [step])
        assert torch.equal(compiled(X), X * 2)
    assert captures(compiled) == 1


@as_on_one_device(captures=2)
def test_a_float_that_changes_becomes_an_input(on):
    settings, x, results = {"rate": 0.5}, on.shard(X, "x"), []
    step = on.compile(lambda x: x * settings["rate"] * isinstance(settings["rate"], float))
    for _ in range(5):
        results.append(step(x))
        settings["rate"] /= 3
    return results, settings


@as_on_one_device(captures=2)
def test_numpy_floats_are_floats(on):
    function, x = on.compile(lambda x, scale: x * scale), on.shard(X, "x")
    return [function(x, scale) for scale in numpy.linspace(0.5, 1.5, 3)]


@as_on_one_device(captures=1)
def test_replaced_tensors_and_equal_submodules_need_no_new_capture(on):
    model = nn.Sequential(filled(nn.Linear(2, 2)))
    function, x = on.compile(lambda x: model(x)), on.shard(X, "x")
    results = [function(x)]
    model[0].weight = nn.Parameter(torch.eye(2))
    results.append(function(x))
    model[0] = filled(nn.Linear(2, 2))
    function(x).sum().backward()
    return results, function(x), model[0].weight.grad


@as_on_one_device()
def test_flags_hooks_and_submodules_of_a_parallelized_module(on):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0), nn.LeakyReLU(0.5))
    model = on.parallelize(filled(model), {"0.*": P("x")}).requires_grad_(False)
    results = [model(X), model.eval()(X)]
    model[2].negative_slope = 0.25
    results.append(model(X))
    with model[0].register_forward_hook(lambda module, inputs, output: output * 2):
        results.append(model(X))
    model[2] = nn.Identity()
    return results, model(X)


@as_on_one_device(captures=2)
def test_tensors_that_become_one_are_told_apart(on):
    pair = types.SimpleNamespace(a=torch.ones(2), b=torch.ones(2))
    function = on.compile(lambda x: x * (2 if pair.a is pair.b else 3))
    first = function(X)
    pair.a = pair.b
    return first, function(X)


@as_on_one_device(captures=2)
def test_modules_and_functions_as_arguments(on):
    apply = on.compile(lambda x, function: function(x))
    scaled = [apply(X, lambda x, n=n: x * n) for n in (2, 2, 3, 2)]
    return scaled


@as_on_one_device(ranks=1, captures=2)
def test_a_flag_of_torchs(on):
    function = on.compile(lambda x: x * (2 + torch.are_deterministic_algorithms_enabled()))
    first = function(X)
    torch.use_deterministic_algorithms(True)
    try:
        return first, function(X)
    finally:
        torch.use_deterministic_algorithms(False)


@as_on_one_device(ranks=1)
def test_autocasts_dtype(on):
    function, results = on.compile(F.linear), []
    for dtype in [torch.bfloat16] * 3 + [torch.float16]:
        with torch.autocast("cpu", dtype):
            results.append(function(X, X))
    return results


@as_on_one_device(ranks=1, captures=1)
def test_a_cached_function_runs_once_and_keeps_a_real_tensor(on):
    calls = []

    @functools.cache
    def table(size):
        calls.append(size)
        return torch.arange(size)

    function = on.compile(lambda x: x * table(2))
    return function(X), function(X), table(2), calls


@as_on_one_device(captures=1)
def test_a_branch_that_is_not_taken_does_not_count(on):
    holder = nn.Identity().eval()
    return on.compile(lambda x: x * (3 if holder.training and random.random() < 1 else 2))(X)


@as_on_one_device(op_by_op="attribute scale of a tensor argument")
def test_what_kind_of_tensor_an_argument_is(on):
    function = on.compile(lambda x: x * getattr(x, "scale", 2 + isinstance(x, nn.Parameter)))
    (marked := X.clone()).scale = 4
    return [function(x) for x in (X, X, X, nn.Parameter(X, requires_grad=False), marked)]


@as_on_one_device()
def test_sizes_and_floats_as_keys_and_as_text(on):
    table = {4: 2, 3: 3, "4": 2, "3": 3, "0.5": 2, "0.25": 3}
    by_size = on.compile(lambda x: x * table[x.shape[0]])
    by_text = on.compile(lambda x, rate: x * table.get(f"{x.shape[0]}") * table.get(str(rate)))
    return by_size(X), by_size(X[:3]), by_text(X, 0.5), by_text(X[:3], 0.25)


@as_on_one_device(ranks=1)
def test_a_hook_that_installs_or_removes_itself(on):
    class Lazy(nn.Module):
        handle = None

        def forward(self, x):
            if self.handle is None:
                self.handle = self.inner.register_forward_hook(lambda module, x, y: y * 2).id
            return self.inner(x)

    (model := Lazy()).inner = nn.Identity()
    once = model.inner.register_forward_hook(lambda module, x, y: once.remove() or y * 3)
    function = on.compile(model)
    return [function(X) for _ in range(3)]


def _seeded(generator, draw):
    generator(0)
    return draw


UNGUARDABLE = {
    "random": lambda: _seeded(random.seed, lambda: random.randrange(2, 4)),
    "numpy": lambda: _seeded(numpy.random.seed, lambda: numpy.random.randint(2, 4)),
    "generator object": lambda: (lambda source: lambda: source.random())(
        numpy.random.default_rng(0)
    ),
    "iterator": lambda: (lambda source: lambda: next(source))(iter(range(9))),
    "generator": lambda: (n for n in range(9)).__next__,
    "clock": lambda: lambda: math.floor(time.time() * 0),
}


@pytest.mark.parametrize("name", UNGUARDABLE)
def test_what_has_no_guard_is_read_at_each_call_and_once(name):
    read = UNGUARDABLE[name]()
    expected = [X * read() for _ in range(4)]
    read = UNGUARDABLE[name]()
    compiled = sf.compile(lambda x: x * read())
    with pytest.warns(UserWarning, match="runs op by op") as caught:
        torch.testing.assert_close([compiled(X) for _ in range(4)], expected)
    assert len(caught) == 1 and captures(compiled) == 1


def test_a_capture_leaves_a_debuggers_trace_function_and_the_globals_alone():
    def trace(frame, event, argument):
        return None

    before, names = sys.gettrace(), set(globals())
    sys.settrace(trace)
    try:
        sf.compile(lambda x: x * 2 if isinstance(x, torch.Tensor) and hasattr(x, "T") else x)(X)
        assert sys.gettrace() is trace and set(globals()) == names
    finally:
        sys.settrace(before)


def test_the_dump_and_one_warning_say_why_a_function_is_captured_again(monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_DUMP", "recapture")
    model = nn.Sequential(nn.Identity())
    compiled = sf.compile(lambda x, mode="a": x * 2 if x.shape[0] > 3 or model[0].step else x)
    model[0].step = 1
    compiled(X[:3])
    assert not capsys.readouterr().out
    for arguments, named, reason in (
        ([X], {}, "it assumed that s"),
        ([X], {"mode": "b"}, "kwargs['mode'] was missing, and is now 'b'"),
        (
            [X.double()],
            {"mode": "b"},
            "args[0] was float32[any, any], and is now float64[any, any]",
        ),
    ):
        compiled(*arguments, **named)
        assert reason in capsys.readouterr().out
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = sf.compile(lambda x: x * len(range(model[0].step)))
        for model[0].step in range(20):
            compiled(X)
    assert "model.0.step was 0, and is now 1" in capsys.readouterr().out
    assert len(caught) == 1 and "model.0.step was 6, and is now 7" in str(caught[0].message)
