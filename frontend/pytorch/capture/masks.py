"""Finds what an attention mask is made of, so that no kernel need be given all of its rows.

Libraries spell out a [queries, keys] mask where they cannot look at a tensor's values. It is
usually "causal, and not padding": a flag, and at most one row.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from sympy.core.function import AppliedUndef

from shardfuse.frontend.pytorch.capture.formulas import (
    HIDDEN,
    VERY_LOW,
    Formula,
    Formulas,
    Index,
    any_position,
    each_branch,
    size,
    unknown,
)
from shardfuse.frontend.pytorch.graph.assumptions import (
    Assumption,
    Test,
    is_all_ones,
    is_counting,
    passes,
)
from shardfuse.frontend.pytorch.graph.nodes import Node, Value
from shardfuse.frontend.pytorch.torch_private import disable_current_modes


class Parts(NamedTuple):
    is_causal: bool
    hides_keys: bool  # some from every query; the mask's last row shows which


class Masks:
    """One capture's. `arguments` has the place and the real tensor of each input that has one."""

    def __init__(
        self,
        nodes: Sequence[Node],
        arguments: Mapping[Value, tuple[int, torch.Tensor]],
        is_true: Callable[[Formula], bool],
    ) -> None:
        """`is_true` tests a relation between sizes, and holds later calls to its answer."""
        self._nodes, self._arguments, self._is_true = nodes, arguments, is_true
        self._known: dict[tuple[Any, ...], Parts | None] = {}
        self.assumptions: dict[Assumption, None] = {}

    def parts(self, mask: Value, queries: Any, keys: Any) -> Parts | None:
        """None if there is more to it."""
        if (asked := (mask, size(queries), size(keys))) not in self._known:
            self._known[asked] = self._with_assumptions(*asked)
        return self._known[asked]

    def _with_assumptions(self, mask: Value, queries: Formula, keys: Formula) -> Parts | None:
        parts = self._proved(formulas := Formulas(self._nodes, {}), mask, queries, keys)
        read = [x for x in formulas.inputs_read if x in self._arguments and 0 < len(x.shape) < 3]
        # A decoded token should not wait for a GPU to be read, and its mask is one row anyway.
        if (parts and not parts.hides_keys) or not read or queries == 1:
            return parts
        test = is_all_ones if parts else is_counting
        hoped = Formulas(self._nodes, {value: partial(_if_passed, test, value) for value in read})
        if not (better := self._proved(hoped, mask, queries, keys)) or better.hides_keys:
            return parts
        with disable_current_modes():
            given = map(self._arguments.__getitem__, read)
            made = [Assumption(place, test, passes(test, tensor)) for place, tensor in given]
        self.assumptions.update(dict.fromkeys(made))
        return better if all(assumption.answer for assumption in made) else parts

    def _proved(
        self, formulas: Formulas, mask: Value, queries: Formula, keys: Formula
    ) -> Parts | None:
        *_, query, key = index = tuple(any_position() for _ in range(max(len(mask.shape), 2)))
        is_seen = element = formulas.element(mask, index)
        if mask.dtype is not torch.bool:
            hides = each_branch(lambda own: sympy.true if own in HIDDEN else sympy.false, element)
            is_seen = each_branch(lambda own: sympy.true if own == 0 else sympy.false, element)
            if is_seen != ~hides:
                return None
        is_causal, hides_keys, margins = False, False, []
        for term in sympy.And.make_args(sympy.to_nnf(is_seen, simplify=False)):
            if (margin := _margin(term, {*index[:-2]}, query, key)) == query - key:
                is_causal = True
            elif margin is not None:
                margins.append(margin)
            elif term is not sympy.true:
                # With finite values, a query that sees no key attends to all, later ones too.
                if term.has(query) or element.has(VERY_LOW):
                    return None
                hides_keys = True
        corners = itertools.product(margins, (0, queries - 1), (0, keys - 1))
        if all(self._is_true(m.subs({query: q, key: k}) >= 0) for m, q, k in corners):
            return Parts(is_causal, hides_keys)
        return None


def _if_passed(test: Test, value: Value, index: Index) -> Formula:
    return sympy.S.One if test is is_all_ones else unknown(value, (*index[:-1], 0)) + index[-1]


def _margin(term: Formula, others: set[Formula], query: Formula, key: Formula) -> Formula | None:
    """For an inequality that is linear in the two positions: what it wants to be at least 0."""
    if not hasattr(term, "gts") or term.has(AppliedUndef, sympy.Piecewise, *others):
        return None
    margin = sympy.expand(term.gts - term.lts - int(term.rel_op in ("<", ">")))
    is_linear = all(margin.diff(position).is_Integer for position in (query, key))
    return margin if is_linear and margin.is_polynomial(query, key) else None
