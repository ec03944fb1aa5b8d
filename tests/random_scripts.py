"""Draws whole user scripts, and judges what they do on two ranks by what they do in eager torch.

It uses only names that the first release had, so that it can be run against that too.
"""

import copy
import random
import re
import warnings
from contextlib import nullcontext
from typing import NamedTuple

import torch

import shardfuse as sf
from shardfuse.multidevice.simulator import simulate

PRELUDE = """
import types
import torch
import torch.nn.functional as F
from torch import nn

def drawn(seed):
    return torch.randn(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))

def linear(seed):
    layer = nn.Linear(n, n, bias=False, device="meta")
    layer.weight = nn.Parameter(drawn(seed) / 2)
    return layer

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = linear(1), nn.Tanh(), linear(2)
        self.scale, self.skips, self.offset, self.hidden = 1.0, False, drawn(3), None
        self.register_buffer("total", drawn(4))

    def forward(self, x):
        hidden = self.act(self.up(x))
        if self.training:
            self.total += hidden.detach()
            self.hidden = hidden.detach()
        return self.down(hidden) * self.scale + (x if self.skips else self.offset)

SCALE, calls, log, box, handles = 2.0, 0, [], [], []
settings, state = {"rate": 0.5}, types.SimpleNamespace(flag=True, table=drawn(5))
layer = linear(6)
"""
# What a function may do. Its arguments are a, b and k, and it works on h.
STATEMENTS = [
    *("h = h * SCALE", "h = h * settings['rate']", "h = h * k", "h = h + state.table"),
    *("h = h.sin() if state.flag else h.cos()", "h = F.dropout(h, 1.0, layer.training) + b"),
    *("h = layer(h)", "h = model(h)", "h = h + w", "h = h + t0", "h = h @ b", "h = h + b.T"),
    *("a.add_(1)", "a.mul_(b.detach())", "a[1:].zero_()", "a += b.sin()", "h = h + b"),
    *("state.table = h.detach() * 0.5", "log.append(h.detach())", "kept.append(h * 2)"),
    *("settings['rate'] *= 0.5", "calls += 1", "log.append(h.sum().item())", "h = h.detach() + a"),
]
RETURNS = [
    *("h, h.sum()", "h, h.square().sum()", "h.abs().sqrt(), (b * 2).sum()", "a.T, h.sum()"),
    *("a, h.sum()", "h.T, h[0, 0]", "(a * 0).sqrt(), h.sum()", "a[None].sum(0), h.sum()"),
    *("b.detach(), h.sum()", "h * 2, h.mean()"),
]
CALLS = [
    *["{t}, loss = f({t}, {t}, 1.5, box)"] * 2,
    *["r, loss = f({t}, {t}, {k}, box)"] * 3,
    *("r, loss = f(u := {t}, u.detach(), 1.5, box)", "r, loss = f({t} * w, {t}, 1.5, box)"),
    "with torch.no_grad(): r, loss = f({t}, {t}, {k}, box)",
    *["r = model({t}); loss = r.square().sum()"] * 2,
]
CHANGES = [
    *("SCALE = {k}", "settings['rate'] = {k}", "state.flag = not state.flag", "layer.eval()"),
    *("state.table = drawn({seed})", "layer.weight = nn.Parameter(drawn({seed}))"),
    *("model.train(not model.training)", "model.scale = {k}", "model.skips = not model.skips"),
    *("model.offset = drawn({seed})", "model.act = nn.Sigmoid()", "log.clear(); box.clear()"),
    "model.up.weight.requires_grad_(False)",
    "handles.append({module}.register_forward_hook(lambda m, x, y: y * 2))",
    "handles.append({module}.register_forward_pre_hook(lambda m, x: x[0] + 1))",
    "handles.append({module}.register_forward_hook(lambda m, x, y: log.append(y.detach())))",
    "handles.append({module}.register_full_backward_hook(lambda m, x, y: log.append(y[0])))",
    "handles.append({leaf}.register_hook(lambda gradient: gradient * 0.5))",
    "handles and handles.pop().remove()",
]
UPDATES = [
    *("{t} = {t}.T", "{t} = {t}.detach()", "{t} = {t}[:]", "{t} = {t} * w", "row = {t}[1]"),
    *("{t}.add_(1)", "{t}[:, 0] = 2", "r.mul_(2)", "row.add_(1)", "{t}[1:].mul_(2)"),
    "with torch.no_grad(): {leaf}.mul_(0.5)",
]
BACKWARDS = [
    *["loss.backward(retain_graph=True)"] * 4,
    "(loss + r.sum()).backward(retain_graph=True)",
    "see(torch.autograd.grad(loss, {leaf}, retain_graph=True, allow_unused=True))",
]
# Steps after which a refusal is an answer too.
EXOTIC = [
    "see(torch.autograd.grad(loss + r.sum(), r, retain_graph=True))",
    "r.retain_grad(); loss.backward(retain_graph=True); see(r.grad)",
    "(loss + torch.autograd.grad(loss, w, create_graph=True)[0].square().sum()).backward()",
    "r, loss = f({t}, drawn(7) + rank, 1.5, box)",
    "r, loss = f({t}, {t}, 1.5 + rank, box)",
    "SCALE = 2.0 + rank",
    "state.flag = rank == 0",
    "r = model(drawn(7 + rank)); loss = r.sum()",
]
PLANS = [
    "{'up.weight': P('x'), 'down.weight': P(None, 'x')}",
    "{'*.weight': P('x', stored='x')}",
    "{}, in_specs=P('x')",
]
SEEN_AT_THE_END = """
see([t0, t1, t2, r, row, loss, w.grad, layer.weight.grad, log, box, calls, settings, state.table])
see([model.total, model.hidden, model.up.weight.grad, model.down.weight.grad])
"""


class Script(NamedTuple):
    setting: list[str]
    statements: list[str]
    returned: str
    steps: list[str]

    def blocks(self):
        body = ["global calls", "h = a * 2", *self.statements, f"return {self.returned}"]
        function = "\n    ".join(["@compile\ndef f(a, b, k, kept):", *body])
        return ["\n".join([*self.setting, function]), *self.steps, SEEN_AT_THE_END]

    def __str__(self):
        return "\n".join(self.blocks()[:-1])


def draw_script(seed):
    draw = random.Random(seed)
    choices = {
        "t": ["t0", "t1", "t2"],
        "k": ["0.25", "1.5", "3.0"],
        "seed": ["8", "9"],
        "module": ["layer", "model.up", "model.act"],
        "leaf": ["w", "layer.weight", "model.down.weight"],
    }

    def step(templates):
        return re.sub(r"\{(\w+)\}", lambda m: draw.choice(choices[m[1]]), draw.choice(templates))

    forms = ["shard({}, 'x')", "shard({}, 'x')", "shard({}, None, 'x')", "{}"]
    setting = [
        f"n = {draw.choice([3, 4])}; exec(PRELUDE)",
        *(f"t{k} = {draw.choice(forms).format(f'drawn({10 + k})')}" for k in range(3)),
        f"w = {draw.choice(forms).format('drawn(13).requires_grad_()')}",
        "r, row, loss = t0 * 1, t1[0], w.sum()",
        f"model = parallelize(Net(), {draw.choice(PLANS)})",
    ]
    steps = [call := step(CALLS)]
    for _ in range(draw.randint(1, 3)):
        kinds = draw.choices(
            [CHANGES, UPDATES, BACKWARDS, EXOTIC], [10, 6, 5, 1], k=draw.randint(1, 3)
        )
        steps += [*map(step, kinds), call := call if draw.random() < 0.7 else step(CALLS)]
    steps += [step(draw.choice([UPDATES, BACKWARDS, BACKWARDS]))]
    statements = ["h = h * w"] * (draw.random() < 0.7) + draw.sample(STATEMENTS, draw.randint(1, 3))
    script = Script(setting, statements, draw.choice(RETURNS), steps)
    # A script ends at eager's first error. That must be raised too, but most should run on.
    while seed % 8 and (stop := run(script, 0).stop) is not None:
        del steps[stop - 1]
    return script


class Run(NamedTuple):
    seen: list  # pairs of a block's number and a value
    stop: int | None  # the block that raised
    error: Exception | None


def run(script, rank, mesh=None):
    """With no mesh, in eager torch. There, a backward uses the values that its forward had."""
    seen, number = [], 0
    names = {"__name__": "script", "PRELUDE": PRELUDE, "P": sf.P, "rank": rank}
    names["see"] = lambda value: seen.append((number, whole(value)))
    if mesh is None:
        names["compile"], names["shard"] = (lambda f: f), lambda x, *_: x
        names["parallelize"] = lambda module, *_, **__: module
    else:
        names["compile"], names["shard"] = sf.compile, lambda x, *p: sf.shard(x, mesh, sf.P(*p))
        names["parallelize"] = lambda module, plan, **how: sf.parallelize(module, mesh, plan, **how)
    saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
    with nullcontext() if mesh else saving:
        for number, block in enumerate(script.blocks()):
            try:
                exec(block, names)
                if "loss =" in block and number:
                    names["see"]([names["r"], names["loss"]])
            except RuntimeError as error:
                return Run(seen, number, error)
    return Run(seen, None, None)


def whole(value):
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return copy.copy(value)
    return (value.detach().full() if hasattr(value, "full") else value.detach()).clone()


def judge(script):
    """Returns "right", "refused", "wrong" or "crashed", and the particulars."""
    eager = [run(script, rank) for rank in range(2)]
    mesh, found = sf.DeviceMesh([0, 1], ["x"]), {}
    with warnings.catch_warnings(action="ignore"):
        try:
            simulate(2, lambda job: found.update({job.rank(): run(script, job.rank(), mesh)}))
        except Exception as error:
            if len(found) < 2 or not all(x.error for x in found.values()):
                return "crashed", repr(error)
    stops = [x.stop for x in (*eager, *found.values()) if x.stop is not None]
    end = min(stops, default=len(script.blocks()))
    # Where ranks differ, all may follow one of them, or each itself.
    faults = (
        next(filter(None, (_difference(found[n], eager[x], end) for n, x in enumerate(models))), "")
        for models in ((0, 1), (0, 0), (1, 1))
    )
    if (fault := next(faults)) and all(faults):
        return "wrong", fault
    errors = [found[rank].error for rank in range(2) if found[rank].stop == end]
    if any(x.stop == end for x in eager):
        is_alike = eager[0].stop == eager[1].stop
        return ("wrong", f"no {eager[0].error!r}") if is_alike and not errors else ("right", "")
    if not errors:
        return "right", ""
    done = script.blocks()[1 : end + 1]
    is_exotic = any(re.search("rank|create_graph|retain_grad\\(|, r, retain", x) for x in done)
    is_refusal = is_exotic and all(isinstance(error, sf.ShardfuseError) for error in errors)
    is_refusal |= all("modified by an inplace" in str(error) for error in errors)
    is_on_all = all(x.stop is not None for x in found.values())
    return "refused" if is_refusal and is_on_all else "crashed", f"{done[-1:]}: {errors[0]!r}"


def _difference(found, expected, end):
    try:
        pair = ([value for number, value in x.seen if number < end] for x in (found, expected))
        torch.testing.assert_close(*pair, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        return " ".join(str(error).split())
    return None


def shrunk(script):
    """Without the steps and statements that its verdict does not need."""
    verdict = judge(script)[0]
    for field in ("steps", "statements"):
        for place in reversed(range(len(getattr(script, field)))):
            lines = getattr(script, field)
            shorter = script._replace(**{field: lines[:place] + lines[place + 1 :]})
            script = shorter if judge(shorter)[0] == verdict else script
    return script
