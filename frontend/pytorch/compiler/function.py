"""Finds, for a call's arguments, the capture and the program that serve them, or makes them."""

from __future__ import annotations

import importlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from shardfuse.cache import Cache
from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.capture.signature import Key, difference
from shardfuse.frontend.pytorch.compiler.call import Prepared, PreparedCall
from shardfuse.frontend.pytorch.compiler.captured import Captured, Uncaptured
from shardfuse.frontend.pytorch.compiler.program import Want
from shardfuse.frontend.pytorch.compiler.request import History, Request, Symbolic, described
from shardfuse.frontend.pytorch.compiler.variant import Variant
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Value
from shardfuse.frontend.pytorch.graph.results import View
from shardfuse.frontend.pytorch.graph.trees import Flattener, Structure
from shardfuse.frontend.pytorch.placed import Distribution, is_dtensor, placed
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.state.guard import Change
from shardfuse.frontend.pytorch.state.settings import torch_settings
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.options import read_options
from shardfuse.runtime.torch_private import tree_map_only
from shardfuse.stack import calling_line

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.capture import Capture
    from shardfuse.frontend.pytorch.graph.symbols import Extents, Numbers

MAX_CAPTURES, MAX_WARM_CALLS = 64, 256
RECAPTURES_BEFORE_A_WARNING = 7  # for one cause
# A function whose own writes outdate this many captures in a row runs op by op.
MAX_GENERATIONS = 3


class Function:
    """One rank's captures and programs.

    With `is_one_op`, it is an op on ShardedTensors, which is never worth a warning, and whose
    views are computed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        out_specs: Any,
        plan_options: PlanOptions,
        is_one_op: bool = False,
    ) -> None:
        self._function = function if out_specs is None else _with_new_results(function)
        self._out_specs, self._plan_options, self._is_one_op = out_specs, plan_options, is_one_op
        self.capture_count = 0
        self.latest: Prepared | None = None
        self.repeat: Callable[[Sequence[Any]], Any] | None = None
        self.has_run_op_by_op = False
        self._captures: Cache[Captured, None] = Cache(MAX_CAPTURES)
        self._uncaptured: Cache[Hashable, Uncaptured] = Cache(MAX_CAPTURES)
        self._warm: Cache[Hashable, Prepared] = Cache(MAX_WARM_CALLS)
        self._causes: Counter[str] = Counter()  # of new captures
        self._has_warned = False
        self._history, self._symbolic = History(), Symbolic.ALL_THAT_CHANGES

    def prepare(
        self, arguments: Flattener, structure: Structure, whole: bool
    ) -> PreparedCall | Uncaptured:
        """With `whole`, results go to every rank."""
        tensors, descriptions = described(arguments.leaves)
        context, roots = (structure, whole, torch_settings()), [self._function, *arguments.opaque]
        prepared = self._warm.get(signature := (context, *descriptions))
        if prepared is None or not prepared.serves(roots, tensors):
            if isinstance(found := self._prepare(arguments, roots, context), Uncaptured):
                return found
            self._warm.put(signature, prepared := found)
        captured = prepared.captured
        return PreparedCall(prepared, arguments, tensors + captured.lifted, captured.objects)

    def keep(self, uncaptured: Uncaptured) -> None:
        """Calls like this one are not captured again, now that it has run op by op."""
        self._uncaptured.put(uncaptured.key, uncaptured)

    def _prepare(
        self, arguments: Flattener, roots: list[Any], context: Any
    ) -> Prepared | Uncaptured:
        """A failure that symbols may have caused is tried again with fewer of them."""
        failures: list[Uncaptured] = []
        for symbolic in sorted((x for x in Symbolic if x <= self._symbolic), reverse=True):
            request = self._history.request(arguments, roots, context, symbolic)
            if failures and failures[-1].key == request.key and not self._history.varying_state:
                continue
            found = (known := self._find(request)) or self._capture(request, bool(failures))
            if isinstance(found, Uncaptured):
                failures.append(found)
                if known or isinstance(found.error, CaptureError):
                    break
                continue
            try:
                prepared = self._prepared(found, request)
            except CaptureError as error:
                del self._captures[found]
                failures.append(Uncaptured(request.key, error, found.guard))
                continue
            self._symbolic = symbolic
            return prepared
        return replace(failures[0], error=failures[-1].error) if failures[1:] else failures[0]

    def _find(self, request: Request) -> Captured | Uncaptured | None:
        alike = [captured for captured in self._captures if captured.key == request.key]
        doubtful = []
        for captured in alike:
            if not captured.is_current(request.roots):
                doubtful.append(captured)
            elif not _broken_assumptions(captured, request):
                return captured
        if found := next((x for x in doubtful if not _objections(x, request)), None):
            return found
        uncaptured = self._uncaptured.get(request.key)
        return uncaptured if uncaptured and not uncaptured.changes(request.roots) else None

    def _capture(self, request: Request, is_retry: bool) -> Captured | Uncaptured:
        key, generation = request.key, 0
        alike = [captured for captured in self._captures if captured.key == key]
        failed = self._uncaptured.pop(key, None)
        changes = failed.changes(request.roots) if failed else []
        if alike and not failed:
            changes = _objections(last := alike[-1], request)
            if own := [change for change in changes if change.path.startswith(last.written)]:
                generation = last.generation + 1
            if generation == MAX_GENERATIONS:
                error = CaptureError(f"the function changes {own[0].path} at every call")
                return Uncaptured(key, error, last.guard, frozenset(x.path for x in changes))
        self._history.varying_state.update(change.path for change in changes if change.is_number)
        self.capture_count += not is_retry
        if not is_retry and (changes or self._captures):
            self._report(changes[0].text if changes else self._difference(key))
        # A DTensor has views of its own, and a result with a spec has been moved there.
        copies_views = self._is_one_op or self._out_specs or any(map(is_dtensor, request.tensors))
        made, guard = _lazily("capture.capture").capture(
            self._function, request.arguments, key.structure, request.varying,
            request.varying_state, not copies_views,
        )  # fmt: skip
        if isinstance(made, Exception):
            restless = failed.restless.union(x.path for x in changes) if failed else frozenset()
            return Uncaptured(key, made, guard, restless)
        self._captures.put(captured := Captured(key, made, guard, generation), None)
        return captured

    def _difference(self, key: Key) -> str:
        last: Any = self.latest.captured if self.latest else next(reversed(self._captures))
        return difference(last.key, key)

    def _report(self, reason: str) -> None:
        if self._is_one_op:
            return
        text = f"the function called at {calling_line()} is captured again, because {reason}"
        Communicator.of_one().dumper(read_options())("recapture", lambda: text)
        self._causes[cause := re.sub(r"\d+", "", reason.partition(" was ")[0])] += 1
        if self._causes[cause] == RECAPTURES_BEFORE_A_WARNING and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{text}. That has happened {RECAPTURES_BEFORE_A_WARNING} times; keep a number "
                "that changes in a float or a tensor, and see NVFUSER_DUMP=recapture",
                stacklevel=2,
            )

    def _prepared(self, captured: Captured, request: Request) -> Prepared:
        capture, numbers = captured.capture, [*request.numbers, *captured.numbers]
        if (even := capture.symbols.even_shares(numbers)) not in captured.variants:
            distributions = [placed(x).distribution for x in (*request.tensors, *captured.lifted)]
            extents = _lazily("graph.symbols").Extents(capture.symbols, dict(even))
            made = self._variant(capture, distributions, request.key.is_whole, extents, numbers)
            captured.variants.put(even, made)
        return Prepared(captured, captured.variants[even], numbers)

    def _variant(
        self,
        capture: Capture,
        distributions: Sequence[Distribution | None],
        whole: bool,
        extents: Extents,
        numbers: Numbers,
    ) -> Variant:
        has_replicas = any(where and where.mesh.data_parallel for where in distributions)
        if has_replicas and None in distributions and not self._is_one_op:
            raise CaptureError(
                "the function mixes a data-parallel module's tensors with plain ones"
            )
        results = self._wants(capture, distributions, whole)
        return Variant(capture, distributions, results, extents, numbers, self._plan_options)

    def _wants(
        self, capture: Capture, distributions: Sequence[Distribution | None], whole: bool
    ) -> dict[Value, Want | P | Distribution]:
        outcome = capture.outcome
        specs = dict(enumerate(specs_by_leaf(self._out_specs, outcome.returned)))
        wants: dict[Value, Want | P | Distribution] = {}
        for place, leaf in enumerate(outcome.leaves):
            value = leaf.base if isinstance(leaf, View) else leaf
            if isinstance(value, Value) and place in outcome.inner:
                wants.setdefault(value, Want.PROPAGATED)
            elif isinstance(value, Value):
                wants[value] = specs.get(place) or (Want.WHOLE if whole else Want.PROPAGATED)
        for place, value in capture.overwritten.items():
            where = distributions[place]
            wants[value] = Distribution.of(where.layout) if where else Want.WHOLE
        return wants


def _objections(captured: Captured, request: Request) -> list[Change]:
    """Why a capture with the request's key does not serve it."""
    return captured.changes(request.roots) or _broken_assumptions(captured, request)


def _broken_assumptions(captured: Captured, request: Request) -> list[Change]:
    if (place := captured.broken_assumption(request.tensors)) is not None:
        return [Change("", f"tensor {place} of the arguments makes another kind of attention mask")]
    broken = captured.capture.symbols.broken([*request.numbers, *captured.numbers])
    return [Change("", broken)] if broken else []


def _with_new_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """A result that is an argument itself must be a new tensor, to take a spec."""

    def with_new_results(*arguments: Any, **named: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.ops.aten.alias, function(*arguments, **named))

    return with_new_results


def _lazily(module: str) -> Any:
    """Capturing needs sympy and torch's tracing tools, which take a second or two to import."""
    return importlib.import_module(f"shardfuse.frontend.pytorch.{module}")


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
