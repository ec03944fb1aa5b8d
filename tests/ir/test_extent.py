import operator
import random

import pytest

from shardfuse.ir import extent
from shardfuse.ir.extent import evaluate, exact_quotient, never_negative, split_multiples, symbol

a, b = map(symbol, "ab")


def test_equal_polynomials_are_equal():
    assert (a + b) * (a - b) == a * a - b * b
    assert a * 2 + b - a - a - b == 0
    assert a + 1 != a


def test_exact_quotient():
    assert exact_quotient(a * b * 768, a * 64) == b * 12
    assert exact_quotient(a * a - 1, a + 1) == a - 1
    assert exact_quotient(a * 6, 4) is None
    assert exact_quotient(a, b) is None


def random_formula(rng, depth, sizes):
    """A formula, and its value worked out on plain ints."""
    if depth == 0:
        name = rng.choice([*sizes, 0, 1, 2, 6])
        return (name, name) if isinstance(name, int) else (symbol(name), sizes[name])
    (left, x), (right, y) = (random_formula(rng, rng.randrange(depth), sizes) for _ in range(2))
    ours, plain = rng.choice(
        [
            *((op, op) for op in (operator.add, operator.sub, operator.mul)),
            (extent.minimum, min),
            (extent.maximum, max),
            *[(extent.floor_div, operator.floordiv), (extent.ceil_div, lambda x, y: -(-x // y))]
            * (y > 0),
        ]
    )
    return ours(left, right), plain(x, y)


@pytest.mark.parametrize("seed", range(5))
def test_simplifying_keeps_the_value(seed):
    rng = random.Random(seed)
    for _ in range(400):
        sizes = {name: rng.randrange(7) for name in "abc"}
        (formula, value), (divisor, _) = (random_formula(rng, n, sizes) for n in (4, 2))
        assert evaluate(formula, sizes) == value
        assert value >= 0 or not never_negative(formula)
        quotient, rest = split_multiples(formula, divisor)
        assert quotient * divisor + rest == formula
