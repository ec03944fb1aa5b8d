"""Finds, for a call's arguments, the capture and the program that serve them, or makes them."""

from __future__ import annotations

import importlib
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from shardfuse.cache import Cache
from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.compiler.program import Invocation, Want
from shardfuse.frontend.pytorch.compiler.variant import Variant
from shardfuse.frontend.pytorch.graph.assumptions import passes
from shardfuse.frontend.pytorch.graph.nodes import Given, Value
from shardfuse.frontend.pytorch.graph.trees import Flattener, Structure, rebuild, refill
from shardfuse.frontend.pytorch.placed import Placed, placed
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.torch_private import without_saved_tensors_hooks
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.runtime.cuda.uploads import uploaded
from shardfuse.runtime.guards import Memo
from shardfuse.runtime.torch_private import is_autocasting, tree_map_only

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.capture import Capture

MAX_CAPTURES, MAX_VARIANTS, MAX_WARM_CALLS = 64, 64, 256
CAPTURES_BEFORE_A_WARNING = 16


@dataclass
class _Described:
    """Leaves, as far as they choose a program. A tensor that comes again is its first place."""

    ids: list[int]
    places: dict[int, int]  # by id, among the distinct tensors
    tensors: list[torch.Tensor]
    described: list[Hashable]

    @staticmethod
    def of(leaves: Sequence[Any], before: _Described | None = None) -> _Described:
        places, tensors = (dict(before.places), list(before.tensors)) if before else ({}, [])
        described: list[Hashable] = []
        for leaf in leaves:
            if not isinstance(leaf, torch.Tensor):
                described.append(leaf.hex())
            elif (first := places.setdefault(id(leaf), len(tensors))) < len(tensors):
                described.append(first)
            else:
                tensors.append(leaf)
                described.append(_describe(leaf))
        return _Described(list(map(id, leaves)), places, tensors, described)

    @cached_property
    def key(self) -> Hashable:
        return frozenset(enumerate(self.described))  # it keeps its hash


@dataclass(eq=False)
class _Captured:
    key: Hashable
    capture: Capture
    lifted_inputs: list[Hashable]  # what the tensors that it closes over were like
    variants: Cache[Hashable, Variant] = field(default_factory=lambda: Cache(MAX_VARIANTS))

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        capture = self.capture
        return (
            self.lifted_inputs == list(map(_describe, capture.lifted_inputs))
            and all(module.training == was for module, was in capture.modes.items())
            and all(passes(test, tensors[n]) == was for n, test, was in capture.assumptions)
        )


@dataclass(frozen=True, eq=False)
class Prepared:
    captured: _Captured
    variant: Variant
    invocation: Invocation
    numbers: list[float]
    # For each leaf of the result: a tensor's place among the results, or else how to get it.
    fill: list[int | Callable[[Sequence[Any]], Any]]


@dataclass
class PreparedCall:
    """One call, ready to run."""

    prepared: Prepared
    arguments: Flattener
    tensors: list[torch.Tensor]  # one for each input of the capture

    def result(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Puts the function's result together, and updates the objects that it would have."""
        capture, given = self.prepared.variant.capture, self.arguments.leaves
        leaves = (tensors[x] if isinstance(x, int) else x(given) for x in self.prepared.fill)
        objects = list(self.arguments.objects)
        result = rebuild(capture.structure, leaves, objects)
        for number, attributes in capture.changed.items():
            refill(objects[number], attributes, leaves, objects)
        return result

    def locals(self) -> list[torch.Tensor]:
        held = [placed(tensor).local for tensor in self.tensors]
        given = len(held) - len(self.prepared.variant.capture.lifted_inputs)
        if given < len(held) and (gpu := next((x.device for x in held if x.is_cuda), None)):
            held[given:] = (uploaded(x, gpu) for x in held[given:])
        return held

    def run(self) -> list[Placed]:
        variant, held = self.prepared.variant, self.locals()
        outputs = variant.forward.run(held, self.prepared.invocation)
        for place in variant.updated:
            if (own := placed(self.tensors[place]).local).device != held[place].device:
                own.detach().copy_(held[place])
            # Autograd may have saved the wrapper, whose version is not its shard's.
            torch.autograd.graph.increment_version(self.tensors[place])
        return outputs


class Function:
    """One rank's captures and programs."""

    def __init__(
        self,
        function: Callable[..., Any],
        out_specs: Any,
        plan_options: PlanOptions,
        may_warn: bool = True,
    ) -> None:
        self._plan_options = plan_options
        self._function = function
        self._out_specs = out_specs
        self._may_warn = may_warn
        self.capture_count = 0
        self.latest: Prepared | None = None
        self.repeat: Callable[[Sequence[Any]], Any] | None = None
        self._captures: Cache[_Captured, None] = Cache(MAX_CAPTURES)
        self._warm: Cache[Hashable, Prepared] = Cache(MAX_WARM_CALLS)
        # By leaf: the first value of each float, or None once it has changed.
        self._floats: dict[tuple[int, int], str | None] = {}
        self._takes_symbolic_floats = True
        self._described_state = Memo(_Described.of)

    def prepare(
        self, arguments: Flattener, structure: Structure, fixed: int, whole: bool
    ) -> PreparedCall:
        """The first `fixed` leaves keep their sizes. With `whole`, results go to every rank."""
        held = arguments.leaves[:fixed]
        # Identity settles each one's distribution, and which ones are tied.
        state = self._described_state(held)
        if list(map(id, held)) != state.ids:
            self._described_state = Memo(_Described.of)
            state = self._described_state(held)
        given = _Described.of(arguments.leaves[fixed:], state)
        tensors, described = given.tensors, given.described
        context = (structure, whole, _torch_settings(), state.key)
        prepared = self._warm.get(signature := (context, *described))
        if prepared is None or not prepared.captured.is_current(tensors):
            prepared = self._prepare(arguments.leaves, context, given, state)
            self._warm.put(signature, prepared)
        return PreparedCall(prepared, arguments, tensors + prepared.variant.capture.lifted_inputs)

    def _prepare(
        self, leaves: Sequence[Any], context: Any, given: _Described, state: _Described
    ) -> Prepared:
        fixed, numbers, kinds, distributions = len(state.ids), [], [], []
        varying: list[Any] = [()] * fixed
        described: Sequence[Any] = given.described
        for place, (leaf, description) in enumerate(zip(leaves[fixed:], described, strict=True)):
            varies: Any = False
            if isinstance(description, str):
                if self._floats.setdefault((len(leaves), place), description) != description:
                    self._floats[len(leaves), place] = None
                has_changed = self._floats[len(leaves), place] is None
                varies = has_changed and math.isfinite(leaf) and self._takes_symbolic_floats
                numbers += [leaf] * varies
                description = None if varies else description
            elif isinstance(description, tuple):
                shape, distribution, *rest = description
                if isinstance(leaf, torch.nn.Parameter):
                    varies = ()
                else:
                    pinned = distribution.fixed_axes if distribution else [False] * len(shape)
                    varies = [n > 1 and not p for n, p in zip(shape, pinned, strict=True)]
                    numbers += [n for n, v in zip(shape, varies, strict=True) if v]
                    sizes = (None if v else n for n, v in zip(shape, varies, strict=True))
                    description = (*sizes, distribution, *rest)
                distributions.append(distribution)
            varying.append(varies)
            kinds.append(description)
        key = (context, *kinds)
        serving = (c for c in self._captures if c.key == key and c.is_current(given.tensors))
        captured = next((c for c in serving if c.capture.symbols.admit(numbers)), None)
        try:
            captured = captured or self._capture(key, context[0], leaves, varying)
        except (RuntimeError, TypeError):
            if not any(varies is True for varies in varying):
                raise
            self._takes_symbolic_floats = False  # not all of Python and torch do
            return self._prepare(leaves, context, given, state)
        capture = captured.capture
        if (even := capture.symbols.even_shares(numbers)) not in captured.variants:
            distributions[:0] = (placed(tensor).distribution for tensor in state.tensors)
            distributions += [placed(tensor).distribution for tensor in capture.lifted_inputs]
            extents = _lazily("graph.symbols").Extents(capture.symbols, dict(even))
            results = self._wants(capture, whole=context[1])
            made = Variant(capture, distributions, results, extents, numbers, self._plan_options)
            captured.variants.put(even, made)
        variant = captured.variants[even]
        fill = [_filler(leaf, variant, numbers) for leaf in capture.leaves]
        return Prepared(captured, variant, variant.forward.invocation(numbers), numbers, fill)

    def _capture(
        self, key: Hashable, structure: Structure, leaves: Sequence[Any], varying: Sequence[Any]
    ) -> _Captured:
        # A `checkpoint` around the call would count what the capture saves, and miss it on a rerun.
        with without_saved_tensors_hooks():
            capture = _lazily("capture.capture").capture(
                self._with_specs, structure, leaves, varying
            )
        self.capture_count += 1
        if self.capture_count == CAPTURES_BEFORE_A_WARNING and self._may_warn:
            warnings.warn(
                f"the function called at {capture.source} has been captured {self.capture_count} "
                "times; pass an integer that changes as a tensor, and branch on no size",
                stacklevel=2,
            )
        captured = _Captured(key, capture, list(map(_describe, capture.lifted_inputs)))
        self._captures.put(captured, None)
        return captured

    def _with_specs(self, *arguments: Any, **named: Any) -> Any:
        result = self._function(*arguments, **named)
        if self._out_specs is None:
            return result
        # A result that is an argument itself must be a new tensor, to take a spec.
        return tree_map_only(torch.Tensor, torch.ops.aten.alias, result)

    def _wants(self, capture: Capture, whole: bool) -> dict[Value, Want | P]:
        specs = specs_by_leaf(self._out_specs, capture.structure)
        wants: dict[Value, Want | P] = {}
        for place, leaf in enumerate(capture.leaves):
            if isinstance(leaf, Value):
                is_whole = whole and place not in capture.inner
                spec = specs[place] if place not in capture.inner else None
                wants[leaf] = spec or (Want.WHOLE if is_whole else Want.PROPAGATED)
        return wants


def _lazily(module: str) -> Any:
    """Capturing needs sympy and torch's tracing tools, which take a second or two to import."""
    return importlib.import_module(f"shardfuse.frontend.pytorch.{module}")


def _describe(tensor: torch.Tensor) -> Any:
    local, shape, distribution = placed(tensor)
    return shape, distribution, local.dtype, tensor.requires_grad, local.is_cuda


def _torch_settings() -> Hashable:
    autocast = is_autocasting() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    )
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast


def _filler(leaf: Any, variant: Variant, numbers: Sequence[float]) -> Any:
    if isinstance(leaf, Value):
        return variant.results.index(leaf)
    if isinstance(leaf, Given):
        return lambda given: given[leaf.leaf]
    if not isinstance(leaf, float):
        (leaf,) = variant.capture.symbols.compiled([leaf.node.expr])(*numbers)
    return lambda given: leaf


def specs_by_leaf(specs: Any, structure: Structure) -> list[P | None]:
    """One spec stands for all the leaves under it."""
    if structure.role == "leaf" and (specs is None or isinstance(specs, P)):
        return [specs]
    parts = [specs] * len(structure.children)
    if specs is not None and not isinstance(specs, P):
        keys = getattr(structure.context, "value", structure.context)
        if isinstance(specs, dict) and isinstance(keys, list) and set(specs) <= set(keys):
            parts = list(map(specs.get, keys))
        elif isinstance(specs, list | tuple) and len(specs) == len(parts):
            parts = list(specs)
        else:
            raise ShardingError(
                f"{specs!r} does not have the structure of what it should shard; give one P, or a "
                "P or None for each tensor"
            )
    pairs = zip(parts, structure.children, strict=True)
    return [spec for part, child in pairs for spec in specs_by_leaf(part, child)]
