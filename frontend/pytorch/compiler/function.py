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
from shardfuse.frontend.pytorch.compiler.call import Prepared, PreparedCall, locals_of
from shardfuse.frontend.pytorch.compiler.captured import Captured, Uncaptured
from shardfuse.frontend.pytorch.compiler.ports import Want
from shardfuse.frontend.pytorch.compiler.request import History, Request, Symbolic, described
from shardfuse.frontend.pytorch.compiler.subgraphs import (
    RUNNER,
    Draws,
    Held,
    Runner,
    Subgraphs,
    Walk,
)
from shardfuse.frontend.pytorch.compiler.variant import Variant
from shardfuse.frontend.pytorch.graph.breaks import Breaking
from shardfuse.frontend.pytorch.graph.nodes import CaptureError, Value
from shardfuse.frontend.pytorch.graph.results import View
from shardfuse.frontend.pytorch.graph.trees import Flattener, Structure
from shardfuse.frontend.pytorch.placed import Distribution, is_dtensor, placed
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.state.guard import Change
from shardfuse.frontend.pytorch.state.settings import torch_settings
from shardfuse.garbage import collector_paused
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
# After so many captures for what its breaks read, a call that needs another runs op by op.
MAX_PATHS = 12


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
        may_break: bool = False,
    ) -> None:
        self._function = function if out_specs is None else _with_new_results(function)
        self._out_specs, self._plan_options, self._is_one_op = out_specs, plan_options, is_one_op
        self._may_break = may_break and plan_options.microbatches == 1
        self._paths: Cache[Hashable, int] = Cache(MAX_CAPTURES)
        self.capture_count = 0
        self.latest: Prepared | None = None
        self.repeat: Callable[[Sequence[Any]], Any] | None = None
        self.has_run_op_by_op = False
        self._captures: Cache[Captured, None] = Cache(MAX_CAPTURES)
        self._uncaptured: Cache[Hashable, Uncaptured] = Cache(MAX_CAPTURES)
        self._warm: Cache[Hashable, Prepared] = Cache(MAX_WARM_CALLS)
        self._causes: Counter[str] = Counter()  # of new captures
        self._has_warned = self._is_canonical = False
        self._history, self._symbolic = History(), Symbolic.FLOATS if is_one_op else Symbolic.INTS

    def prepare(
        self, arguments: Flattener, structure: Structure, whole: bool, runner: Runner = RUNNER
    ) -> PreparedCall | Uncaptured:
        """With `whole`, results go to every rank. What comes before a break goes to `runner`."""
        tensors, descriptions = described(arguments.leaves)
        context, roots = (structure, whole, torch_settings()), [self._function, *arguments.opaque]
        prepared = self._warm.get(signature := (context, *descriptions))
        if prepared is None or not prepared.serves(roots, tensors):
            with collector_paused():
                call = self._prepare(arguments, roots, context, runner)
            if isinstance(call, PreparedCall) and not call.prepared.captured.subgraphs:
                self._warm.put(signature, call.prepared)
            return call
        captured = prepared.captured
        return PreparedCall(prepared, arguments, tensors + captured.lifted, captured.objects)

    def keep(self, uncaptured: Uncaptured) -> None:
        """Calls like this one are not captured again, now that it has run op by op."""
        self._uncaptured.put(uncaptured.key, uncaptured)

    def use_canonical_order(self) -> None:
        """For when the ranks have recorded the same ops in different orders."""
        self._is_canonical, self.latest, self.repeat = True, None, None
        self._captures.clear()
        self._warm.clear()

    def without_breaks(self, prepared: Prepared) -> Variant:
        """All of its capture as one program for one device, to be looked at and never run."""
        capture, numbers = prepared.captured.capture, prepared.numbers
        if not capture.breaks:
            return prepared.variant
        plain, extents = [None] * len(capture.inputs), self._extents(prepared.captured, numbers)
        return self._variant(capture, plain, True, extents, numbers)

    def _prepare(
        self, arguments: Flattener, roots: list[Any], context: Any, runner: Runner
    ) -> PreparedCall | Uncaptured:
        """A failure that symbols may have caused is tried again with fewer of them."""
        failures: list[Uncaptured] = []
        tried, draws = None, Draws()
        for symbolic in sorted((x for x in Symbolic if x <= self._symbolic), reverse=True):
            request = self._history.request(arguments, roots, context, symbolic)
            asked = request.key, self._history.varying_state(symbolic)
            if asked == tried and not (failures[-1].has_breaks and symbolic is Symbolic.SIZES):
                continue
            found = self._follow(request, bool(failures), runner, draws)
            if isinstance(found, PreparedCall):
                self._symbolic = symbolic
                return found
            failures.append(found)
            tried = request.key, self._history.varying_state(symbolic)
            if found.is_final:
                break
        if draws.state is not None and runner.has_values:
            # Op by op it draws anew, which would favour the paths that do have captures.
            for captured in [captured for captured in self._captures if captured.subgraphs]:
                del self._captures[captured]
        return replace(failures[0], error=failures[-1].error) if failures[1:] else failures[0]

    def _follow(
        self, request: Request, is_retry: bool, runner: Runner, draws: Draws
    ) -> PreparedCall | Uncaptured:
        """Where a break reads what its capture did not expect, the call starts over on another."""
        for _ in range(2 * MAX_PATHS):
            found = self._find(request) or self._capture(request, is_retry, runner)
            if isinstance(found, Uncaptured):
                return found
            try:
                walk = self._walk(found, request, runner, draws)
                if walk.carried is not None and found.capture.failure is None:
                    if found.subgraphs and runner.has_values:  # the next call tries it first
                        self._captures.refresh(found, lambda: None)
                    return self._call(found, request, walk)
            except CaptureError as error:
                self._captures.pop(found, None)
                return Uncaptured(request.key, error, found.guard, has_breaks=bool(found.subgraphs))
            readings = walk.readings
            if not runner.has_values and not isinstance(found.capture.failure, CaptureError):
                readings[-1] = tuple(not x if type(x) is bool else x for x in readings[-1])
            request = request._replace(readings=readings)
        return Uncaptured(None, CaptureError("the function reads other values each time it starts"))

    def _find(self, request: Request) -> Captured | Uncaptured | None:
        alike = [captured for captured in reversed(self._captures) if captured.key == request.key]
        doubtful = []
        for captured in alike:
            if not captured.is_current(request.roots):
                doubtful.append(captured)
            elif not _broken_assumptions(captured, request):
                return captured
        if found := next((x for x in doubtful if not _objections(x, request)), None):
            return found
        uncaptured = self._uncaptured.get(request.key)
        if uncaptured is None or uncaptured.changes(request.roots):
            return None
        return replace(uncaptured, is_final=True)

    def _capture(self, request: Request, is_retry: bool, runner: Runner) -> Captured | Uncaptured:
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
                restless = frozenset(x.path for x in changes)
                return Uncaptured(key, error, last.guard, restless, is_final=True)
        if request.readings and runner.has_values:
            self._paths.put(key, self._paths.get(key, 0) + 1)
            if self._paths[key] > MAX_PATHS:
                why = f"the values that the function reads have needed {MAX_PATHS} captures"
                return Uncaptured(key, CaptureError(why), is_final=True)
        self._history.note(changes)
        self.capture_count += not is_retry
        if not is_retry and (changes or self._captures):
            self._report(changes[0].text if changes else self._difference(key), request)
        # A DTensor has views of its own, and a result with a spec has been moved there.
        copies_views = self._is_one_op or self._out_specs or any(map(is_dtensor, request.tensors))
        # Only this rank's state may have changed, and it must take the path that the others take.
        fitting = (x.capture for x in reversed(alike) if not _broken_assumptions(x, request))
        likely = next((capture.breaks for capture in fitting), ())
        breaking = Breaking(request.readings, likely, request.symbolic > Symbolic.SIZES)
        made, guard = _lazily("capture.capture").capture(
            self._function, request.arguments, key.structure, request.varying,
            self._history.varying_state(request.symbolic), not copies_views,
            breaking if self._may_break else None, self._is_canonical,
        )  # fmt: skip
        if isinstance(made, Exception):
            restless = failed.restless.union(x.path for x in changes) if failed else frozenset()
            is_final = isinstance(made, CaptureError)
            return Uncaptured(key, made, guard, restless, bool(request.readings), is_final)
        if self._is_one_op:  # it has only one order, and is never captured in another
            made.order = None
        captured = Captured(key, made, guard, generation)
        # One rank may explain alone, and that must not change which path it tries first.
        if made.failure is None and (runner.has_values or not made.breaks):
            self._captures.put(captured, None)
        return captured

    def _difference(self, key: Key) -> str:
        last: Any = self.latest.captured if self.latest else next(reversed(self._captures))
        return difference(last.key, key)

    def _report(self, reason: str, request: Request) -> None:
        if self._is_one_op:
            return
        text = f"the function called at {calling_line()} is captured again, because {reason}"
        Communicator.of_one().dumper(read_options())("recapture", lambda: text)
        if request.readings:  # MAX_PATHS ends those
            return
        self._causes[cause := re.sub(r"\d+", "", reason.partition(" was ")[0])] += 1
        if self._causes[cause] == RECAPTURES_BEFORE_A_WARNING and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{text}. That has happened {RECAPTURES_BEFORE_A_WARNING} times; keep what "
                "changes in a number or a tensor, and see NVFUSER_DUMP=recapture",
                stacklevel=2,
            )

    def _walk(self, captured: Captured, request: Request, runner: Runner, draws: Draws) -> Walk:
        capture, numbers = captured.capture, [*request.numbers, *captured.numbers]
        if not capture.breaks:
            return Walk([], numbers, [])
        captured.subgraphs = captured.subgraphs or Subgraphs(capture, self._plan_options)
        if captured.subgraphs.is_random:
            draws.repeat()
        tensors = [*request.tensors, *captured.lifted]
        _refuse_mixing(distributions := [placed(x).distribution for x in tensors])
        inputs = list(map(Held, locals_of(tensors, capture.argument_count), distributions))
        return captured.subgraphs.walk(inputs, numbers, self._extents(captured, numbers), runner)

    def _call(self, captured: Captured, request: Request, walk: Walk) -> PreparedCall:
        capture, tensors, carried = captured.capture, [*request.tensors, *captured.lifted], []
        if captured.subgraphs is not None:
            capture, carried = captured.subgraphs.rest, walk.carried or []
        extents, later = self._extents(captured, walk.numbers), [x.distribution for x in carried]
        if (key := (extents, *later)) not in captured.variants:
            distributions = [*(placed(x).distribution for x in tensors), *later]
            whole = request.key.is_whole
            made = self._variant(capture, distributions, whole, extents, walk.numbers)
            captured.variants.put(key, made)
        prepared = Prepared(captured, captured.variants[key], walk.numbers)
        tensors += (x.local for x in carried)
        return PreparedCall(prepared, request.arguments, tensors, captured.objects)

    def _extents(self, captured: Captured, numbers: Numbers) -> Extents:
        symbols, count = captured.capture.symbols, self._plan_options.microbatches
        even = symbols.even_shares(
            numbers, count, Communicator.instance().size() if count > 1 else 1
        )
        made: Extents = captured.extents.refresh(
            even, lambda: _lazily("graph.symbols").Extents(symbols, dict(even))
        )
        return made

    def _variant(
        self,
        capture: Capture,
        distributions: Sequence[Distribution | None],
        whole: bool,
        extents: Extents,
        numbers: Numbers,
    ) -> Variant:
        if not self._is_one_op:
            _refuse_mixing(distributions)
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


def _refuse_mixing(distributions: Sequence[Distribution | None]) -> None:
    has_replicas = any(where and where.mesh.data_parallel for where in distributions)
    if has_replicas and None in distributions:
        raise CaptureError("the function mixes a data-parallel module's tensors with plain ones")


def _objections(captured: Captured, request: Request) -> list[Change]:
    """Why a capture with the request's key does not serve it."""
    return captured.changes(request.roots) or _broken_assumptions(captured, request)


def _broken_assumptions(captured: Captured, request: Request) -> list[Change]:
    if (place := captured.broken_assumption(request.tensors)) is not None:
        return [Change("", f"tensor {place} of the arguments makes another kind of attention mask")]
    capture = captured.capture
    if not (broken := capture.misfit([*request.numbers, *captured.numbers], request.readings)):
        return []
    place = -1 if broken.place is None else broken.place - len(request.numbers)
    if 0 <= place < len(captured.numbers) and capture.held_numbers[place].axis is None:
        path = captured.guard.nodes[capture.held_numbers[place].number].path
        return [Change(path, f"{path} was {broken.fixed}, and is now {captured.numbers[place]}")]
    return [Change("", broken.text)]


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
        keys = structure.keys
        if isinstance(specs, dict) and keys is not None and set(specs) <= set(keys):
            parts = list(map(specs.get, keys))
        elif isinstance(specs, list | tuple) and len(specs) == len(parts):
            parts = list(specs)
            if structure.role == "dict":  # they follow the dict's own order
                parts = list(map(dict(zip(structure.context, specs, strict=True)).get, keys or ()))
        else:
            raise ShardingError(
                f"{specs!r} does not have the structure of what it should shard; give one P, or a "
                "P or None for each tensor"
            )
    pairs = zip(parts, structure.children, strict=True)
    return [spec for part, child in pairs for spec in specs_by_leaf(part, child)]
