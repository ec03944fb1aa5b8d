"""An int that changes between calls becomes an input."""

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.pytorch.one_device import as_on_one_device
from tests.frontend.pytorch.ranks import drawn

(X,) = drawn((4, 9))


@as_on_one_device(captures=2)
def test_as_a_value_and_as_a_position(on):
    compiled, x = on.compile(lambda x, n: (x[:, n:] * n, n + 1)), on.shard(X, "x")
    return [compiled(x, n) for n in range(2, 8)]


@as_on_one_device(captures=3)
def test_a_counter_that_the_function_advances(on):
    class Warmup(torch.nn.Module):
        steps = None

        def forward(self, x):
            self.steps += 1
            return x * (self.steps / 10)

    model = Warmup()
    model.steps = 0  # 0 and 1 each need a capture
    compiled, x = on.compile(model), on.shard(X, "x")
    return [compiled(x) for _ in range(12)], model.steps


@as_on_one_device(ranks=1)
def test_it_passes_for_an_int(on):
    def kinds(x, n):
        return x * (type(n) is int) + isinstance(n, int) + (type(x.shape[0]) is int), f"{n}"

    compiled = on.compile(kinds)
    found = [compiled(X, n) for n in (2, 3, 4)]
    assert [text for _, text in found] == ["2", "3", "4"]
    return [x for x, _ in found]


@as_on_one_device(ranks=1)
def test_a_comparison_passes_for_a_bool(on):
    def doubled(x, n):
        is_large = n > 3
        return x * 2 if is_large is True else x

    compiled = on.compile(doubled)
    return [compiled(X, n) for n in (2, 3, 4)]


USES = {
    "key": lambda x, n: x * {n: 2}[n],
    "count": lambda x, n: sum(x for _ in range(min(n, 3))),
    "huge": lambda x, n: x + n * 6364136223846793005 % 1009,
    "square": lambda x, n: x.long() + n * n,
    "below zero": lambda x, n: x + (3 - n) // 2 + (3 - n) % 4,
    "wrapped": lambda x, n: (x.abs().to(torch.uint8) + n, x.to(torch.int8) < n),
    "power": lambda x, n: (x ** (n % 7), x.long() ** (n % 7)),
    "shifts": lambda x, n: x.long() << n % 5,
    "filled": lambda x, n: torch.full((2,), n) + x.masked_fill(x > 0, n).sum(),
    "alpha": lambda x, n: torch.add(x, x, alpha=n).clamp(-n, n),
    "range": lambda x, n: torch.arange(n, n + 3) * n,
    "wide range": lambda x, n: torch.arange(n * n, n * n + 3),
    "axis": lambda x, n: x.sum(n % 2),
    "roll": lambda x, n: x.roll(n, 1),
    "triangle": lambda x, n: x.tril(n - 4),
    "top": lambda x, n: x.topk(n % 7, 1).values,
    "padded": lambda x, n: F.pad(x, (n % 7, 0), value=n),
    "from the end": lambda x, n: x[:, -n:],
    "step": lambda x, n: x[:, ::n],
    "tensor": lambda x, n: torch.tensor([n, 1]) * torch.tensor(n),
}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.* is captured again", "ignore:.* runs through torch")
@pytest.mark.parametrize("use", USES)
def test_every_use_is_right(use):
    @as_on_one_device()
    def both(on):
        compiled, x = on.compile(USES[use]), on.shard(X * 3, "x")
        return [compiled(x, n) for n in (2, 3, 5, 1, 300, 2**31 - 2)]

    both()
