"""`torch.utils.checkpoint` inside a compiled function."""

import contextlib
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

import shardfuse as sf
from shardfuse import P
from tests.frontend.pytorch.one_device import PAIR, as_on_one_device, filled
from tests.frontend.pytorch.ranks import drawn, on_ranks

aten = torch.ops.aten
X, UP, DOWN = drawn([6, 4], [8, 4], [4, 8])
REENTRANT, PLAIN = (partial(checkpoint, use_reentrant=flag) for flag in (True, False))
either_form = pytest.mark.parametrize("form", [REENTRANT, PLAIN], ids=["reentrant", "plain"])


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def called(function, *arguments):
    return function(*arguments)


def saving(*ops):
    return partial(PLAIN, context_fn=partial(create_selective_checkpoint_contexts, list(ops)))


def block(x, up, down):
    return F.linear(F.linear(x, up).tanh(), down)


def leaves(on):
    return [x.requires_grad_() for x in (on.shard(X), on.shard(UP, "x"), on.shard(DOWN, None, "x"))]


def gradients(result, tensors):
    result.square().sum().backward()
    return result, [x.grad for x in tensors]


def recomputed(compiled, *arguments):
    calls = compiled.explain(*arguments).backward.library_calls
    return [call.op for call in calls if call.source.endswith("(recomputed)")]


def unset(x, up, down):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return checkpoint(block, x, up, down)


def without_early_stop(x, up, down):
    with set_checkpoint_early_stop(False):
        return PLAIN(block, x, up, down)


def with_other_results(form, x, up, down):
    result, text, count, same = form(
        lambda x, n: (block(x, up, down) * n, "text", (x > 0).sum(), x), x, 3
    )
    return result * count * len(text) + same


def nested(outer, inner, x, up, down):
    return outer(lambda x: block(inner(lambda y: block(y, up, down), x.sin()), up, down), x)


FORMS = {
    "closure": lambda x, up, down: block(REENTRANT(lambda x: block(x, up, down), x), up, down),
    "keywords": lambda x, up, down: PLAIN(block, x, down=down, up=up, preserve_rng_state=False),
    "unset": unset,
    "late stop": without_early_stop,
    "contexts": partial(PLAIN, block, context_fn=lambda: [contextlib.nullcontext()] * 2),
    "selective": partial(saving(aten.mm.default), block),
    "updated result": lambda x, up, down: PLAIN(torch.sigmoid, block(x, up, down)).mul_(2),
    "twice": lambda x, up, down: REENTRANT(lambda a, b: block(a, up, down) * b, x, x),
    "other results": partial(with_other_results, PLAIN),
    "other results, reentrant": partial(with_other_results, REENTRANT),
    "plain in plain": partial(nested, PLAIN, PLAIN),
    "plain in reentrant": partial(nested, REENTRANT, PLAIN),
    "reentrant in plain": partial(nested, PLAIN, REENTRANT),
    "reentrant in reentrant": partial(nested, REENTRANT, REENTRANT),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", [x if n < 2 else exhaustive(x) for n, x in enumerate(FORMS)])
def test_a_form(name):
    @as_on_one_device(captures=1)
    def compare(on):
        return gradients(on.compile(FORMS[name])(*(tensors := leaves(on))), tensors)

    compare()


def layers():
    return filled(nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))))


class InSegments(nn.Sequential):
    def forward(self, x):
        return checkpoint_sequential(self, 3, x, use_reentrant=self.is_reentrant)


def in_segments(is_reentrant):
    (model := InSegments(*layers())).is_reentrant = is_reentrant
    return model


def wrapped(is_reentrant):
    how = wrappers.CheckpointImpl["REENTRANT" if is_reentrant else "NO_REENTRANT"]
    wrappers.apply_activation_checkpointing(
        model := layers(),
        partial(wrappers.checkpoint_wrapper, checkpoint_impl=how),
        lambda module: isinstance(module, nn.Sequential),
    )
    return model


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("make", [in_segments, wrapped])
def test_torchs_helpers(make, is_reentrant):
    @as_on_one_device(captures=1)
    def compare(on):
        model = on.parallelize(make(is_reentrant), {"*.weight": P("x")})
        return gradients(model(x := X.float().requires_grad_()), [x, *model.parameters()])

    compare()


def attend(x):
    heads = x.unflatten(-1, (2, -1)).transpose(0, 1)[None]
    attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
    return attended[0].transpose(0, 1).flatten(1)


DRAWS = {
    "dropout": lambda x: F.dropout(F.dropout(x, 0.3).exp(), 0.3),
    "attention": attend,
    "like": lambda x: x * torch.rand_like(x) + x.square() * torch.randn_like(x),
    "through torch": lambda x: x * torch.randint(9, x.shape),
    "nested": lambda x: F.dropout(PLAIN(F.dropout, F.dropout(x, 0.2).exp(), 0.2), 0.2),
}


@pytest.mark.filterwarnings("ignore:.*has no generated kernel")
@pytest.mark.parametrize(
    ("form", "name"),
    [
        (PLAIN, "dropout"),
        (REENTRANT, "attention"),
        *(exhaustive(form, name) for form in (PLAIN, REENTRANT) for name in DRAWS),
        exhaustive(saving(aten.bernoulli_.float), "dropout"),
    ],
)
def test_a_checkpoint_changes_no_random_number(form, name):
    def run(form):
        def twice(x):
            return form(DRAWS[name], F.dropout(form(DRAWS[name], x), 0.1))

        compiled, found = sf.compile(twice, fullgraph=True), []
        torch.manual_seed(0)
        for x in (X.clone().requires_grad_() for _ in range(2)):
            found.append(gradients(compiled(x), [x]))
        return found

    first, second = run(form)
    torch.testing.assert_close([first, second], run(called))
    assert not torch.equal(first[0], second[0])


@either_form
@on_ranks(2)
def test_a_sharded_mask_is_drawn_again_and_not_saved(form):
    compiled = sf.compile(lambda x: form(lambda y: F.dropout(y) * y, x), fullgraph=True)
    x, sizes = sf.shard(torch.ones(64), PAIR, P("x")).requires_grad_(), []

    def noted(saved):
        sizes.append(saved.numel())
        return saved

    with torch.autograd.graph.saved_tensors_hooks(noted, lambda x: x):
        y = compiled(x)
    y.sum().backward()
    assert torch.equal(x.grad.full(), y.full() * 2) and 0 < y.full().count_nonzero() < 64
    assert [size for size in sizes if size > 1] == [32]


@either_form
def test_the_last_product_is_not_made_again(form):
    tensors = [x.clone().requires_grad_() for x in (X, UP, DOWN)]
    assert recomputed(sf.compile(partial(form, block)), *tensors) == ["linear"]


@pytest.mark.parametrize(
    ("op", "again"),
    [
        (aten.mm.default, ["attention"]),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, ["linear"]),
    ],
)
def test_a_policy_is_honoured(op, again):
    def region(x, up):
        heads = F.linear(x, up)[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads).sin()

    tensors = [x.clone().requires_grad_() for x in (X, UP)]
    compiled = sf.compile(lambda x, up: saving(op)(region, x, up), fullgraph=True)
    assert recomputed(compiled, *tensors) == again
    found = [torch.autograd.grad(f(*tensors).sum(), tensors) for f in (compiled, region)]
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@as_on_one_device(ranks=1)
def test_a_reentrant_checkpoint_needs_an_input_that_requires_a_gradient(on):
    def two(x, up, down):
        first = REENTRANT(lambda y: F.linear(y, up), x.detach())
        return REENTRANT(lambda y: F.linear(y, down), first.requires_grad_())

    _, (_, of_up, of_down) = gradients(on.compile(two)(*(tensors := leaves(on))), tensors)
    assert of_up is None
    return of_down


@as_on_one_device(ranks=1)
def test_a_reentrant_checkpoint_of_a_result_that_gets_no_gradient(on):
    def two(x, up, down):
        return F.linear(x, up), REENTRANT(lambda y: (block(y, up, down) * 0).sqrt(), x)

    _, (*found, of_down) = gradients(on.compile(two)(*(tensors := leaves(on)))[0], tensors)
    assert of_down is None
    return found


@as_on_one_device(ranks=1)
def test_what_leaves_a_reentrant_checkpoint_sideways_has_no_gradient(on):
    def function(x, up, down):
        aside = []
        return REENTRANT(lambda y: aside.append(y.exp()) or block(y, up, down), x) + sum(aside)

    return gradients(on.compile(function)(*(tensors := leaves(on))), tensors)


@as_on_one_device(ranks=1, op_by_op="is not among its arguments")
def test_a_reentrant_checkpoint_that_finds_a_computed_tensor(on):
    def function(x, up, down):
        doubled = up * 2
        return REENTRANT(lambda y: block(y, doubled, down), x)

    return gradients(on.compile(function)(*(tensors := leaves(on))), tensors)


@as_on_one_device(ranks=1)
def test_a_gradient_that_the_function_takes_itself(on):
    def step(*tensors):
        return torch.autograd.grad(PLAIN(block, *tensors).square().sum(), tensors)

    return [x.detach() for x in on.compile(step)(*leaves(on))]


class Normalized(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.norm = form, nn.BatchNorm1d(4, dtype=X.dtype)

    def forward(self, x):
        return self.form(lambda y: self.norm(y).sin(), x)


@pytest.mark.parametrize("form", [PLAIN, exhaustive(REENTRANT)])
def test_running_statistics_are_updated_twice_as_in_eager(form):
    @as_on_one_device(ranks=1, op_by_op="backward updates a tensor")
    def compare(on):
        model = on.parallelize(Normalized(form), {})
        return gradients(model(x := X.clone().requires_grad_()), [x]), list(model.buffers())

    compare()


@either_form
def test_a_side_effect_happens_twice_as_in_eager(form):
    @as_on_one_device(ranks=1, op_by_op="backward changes")
    def compare(on):
        seen = {"calls": 0}

        def region(x):
            seen["calls"] += 1
            return x.sin()

        x = X.clone().requires_grad_()
        return gradients(on.compile(lambda x: form(region, x))(x), [x]), seen

    compare()


@either_form
def test_under_autocast(form):
    def run(form):
        compiled = sf.compile(lambda x, *w: form(lambda y: block(y, *w), x), fullgraph=True)
        tensors = [x.float().requires_grad_() for x in (X, UP, DOWN)]
        with torch.autocast("cpu", torch.bfloat16):
            result = compiled(*tensors)
        return gradients(result, tensors)

    torch.testing.assert_close(run(form), run(called))
