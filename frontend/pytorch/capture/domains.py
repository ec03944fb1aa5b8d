"""What torch's kernels demand of their operands' values, where a rule or a decomposition does not.

Each entry takes `require` and the op's arguments by name, and returns those that it has checked.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# Takes a tensor, a condition on its elements and a complaint. Reading its result tests them.
Require = Callable[[torch.Tensor, torch.Tensor, str], torch.Tensor]
Arguments = dict[str, Any]


def _probabilities(op: str, require: Require, given: Arguments, *names: str) -> Arguments:
    complaint = f"{op}: all elements of {{}} should be between 0 and 1"
    return {
        name: require(x, (x >= 0) & (x <= 1), complaint.format(name.replace("self", "input")))
        for name in names
        if isinstance(x := given.get(name), torch.Tensor)
    }


def _bernoulli(require: Require, given: Arguments) -> Arguments:
    if isinstance(chance := given.get("p"), int | float) and not 0 <= chance <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={chance}")
    return _probabilities("bernoulli", require, given, "self" if chance is None else "p")


def _binary_cross_entropy(require: Require, given: Arguments) -> Arguments:
    return _probabilities("binary_cross_entropy", require, given, "self", "target")


def _normal(require: Require, given: Arguments) -> Arguments:
    if not isinstance(spread := given.get("std"), torch.Tensor):
        return {}
    return {"std": require(spread, spread >= 0, "normal expects all elements of std >= 0.0")}


def _uniform(require: Require, given: Arguments) -> Arguments:
    if (low := given.get("from", 0)) > (high := given.get("to", 1)):
        raise RuntimeError(f"uniform_ expects a [from, to) range, but found from={low} > to={high}")
    return {}


def _subtraction(require: Require, given: Arguments) -> Arguments:
    if given["self"].dtype is torch.bool:
        raise RuntimeError("Subtraction with a bool tensor is not supported; use ~ or ^")
    return {}


def _never_from_the_end(name: str) -> Callable[[Require, Arguments], Arguments]:
    """The op is decomposed into one that would count a negative index from the end."""

    def checked(require: Require, given: Arguments) -> Arguments:
        index = given[name]
        return {name: index.where(index >= 0, torch.iinfo(index.dtype).max)}

    return checked


DOMAINS: dict[str, Callable[[Require, Arguments], Arguments]] = {
    "bernoulli": _bernoulli,
    "binary_cross_entropy": _binary_cross_entropy,
    "normal": _normal,
    **dict.fromkeys(("index_add", "index_copy"), _never_from_the_end("index")),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _never_from_the_end("indices")),
    "multi_margin_loss": _never_from_the_end("target"),
    "rsub": _subtraction,
    "uniform": _uniform,
}
