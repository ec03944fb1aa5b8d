"""Runs a prepared call, as one node of autograd's graph if it has a backward."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from shardfuse.frontend.pytorch.api.kinds import Kind, kind_of
from shardfuse.frontend.pytorch.compiler.call import PreparedCall
from shardfuse.frontend.pytorch.compiler.variant import Variant
from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.placed import Placed, placed
from shardfuse.frontend.pytorch.state.probes import all_pass
from shardfuse.frontend.pytorch.tensor.per_rank import in_callers_context, note_caller
from shardfuse.frontend.pytorch.torch_private import (
    count_hooks,
    hooks_of,
)
from shardfuse.runtime.torch_private import tree_leaves

_REMEDY = 'make that call inside `with torch.compiler.set_stance("force_eager"):`'


def run(call: PreparedCall, kind: Kind) -> Any:
    variant = call.prepared.variant
    for place in variant.capture.made_differentiable:
        call.tensors[place].requires_grad_()
    if variant.capture.backward is None or torch.is_inference_mode_enabled():
        return call.result(_results(call, kind, call.run()))
    with torch.enable_grad():  # the function may have turned it on
        results = _Differentiated.apply(call, kind, *call.tensors)
        if variant.feeding:
            _watch_between(variant, results)
        return call.result(results)


def _results(call: PreparedCall, kind: Kind, outputs: Sequence[Placed]) -> list[torch.Tensor]:
    variant = call.prepared.variant
    kinds = [kind] * len(variant.results)
    for place, value in variant.capture.overwritten.items():
        kinds[variant.results.index(value)] = kind_of(call.tensors[place])
    return [make(output) for make, output in zip(kinds, outputs, strict=False)]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: PreparedCall, kind: Kind, *inputs: torch.Tensor) -> Any:
        variant, outputs = call.prepared.variant, call.run()
        assert variant.capture.backward is not None
        held, count = call.locals(), len(variant.results)
        context.save_for_backward(
            *(held[n] for n in variant.kept), *(x.local for x in outputs[count:])
        )
        context.set_materialize_grads(False)
        note_caller(context)
        first = variant.capture.first_check_of_backward
        context.probes = call.prepared.captured.guard.probes_from(first)
        context.gradients = call.backward(context)
        context.prepared, context.kinds = call.prepared, list(map(kind_of, inputs))
        results = _results(
            call, kind, [x._replace(local=x.local.detach()) for x in outputs[:count]]
        )
        pairs, tangents = (
            zip(variant.results, results, strict=True),
            variant.capture.backward.tangents,
        )
        context.mark_non_differentiable(*(x for value, x in pairs if value not in tangents))
        return tuple(results)

    @staticmethod
    @in_callers_context
    def backward(context: Any, *arriving: torch.Tensor | None) -> Any:
        prepared, tangents = context.prepared, [None if x is None else placed(x) for x in arriving]
        if torch.is_grad_enabled():
            raise CaptureError(
                f"create_graph=True cannot pass through the function called at "
                f"{prepared.variant.capture.source}; compile a function that calls "
                f"torch.autograd.grad itself, or {_REMEDY}"
            )
        if not all_pass(context.probes):
            raise CaptureError(
                f"a hook or a custom backward in the function called at "
                f"{prepared.variant.capture.source} reads Python state that has changed since the "
                f"forward; change it before the forward, or {_REMEDY}"
            )
        found = context.gradients(context, _taken(context, len(prepared.variant.kept)), tangents)
        kinds = enumerate(context.kinds)
        return None, None, *(kind(found[n]) if n in found else None for n, kind in kinds)


def _taken(context: Any, inputs: int) -> list[torch.Tensor]:
    """What was saved, after so many inputs, as aliases. Unless the graph is retained, nothing else
    then holds an activation, so the backward can free each after its last use."""
    stashed = context.saved_tensors
    context.maybe_clear_saved_tensors()
    return [*stashed[:inputs], *(x.data for x in stashed[inputs:])]


def _watch_between(variant: Variant, results: Sequence[torch.Tensor]) -> None:
    """A gradient that passes from one result to another stays inside the backward program.

    So whoever asks for the latter's would get only a part of it. A tensor's hook finds that out:
    unlike the backward, it also runs if nothing beyond the results is asked for.
    """
    watched: dict[int, Any] = {}
    for place, earlier in variant.feeding.items():
        check = partial(_refuse_if_observed, watched, earlier, variant.capture.source)
        results[place].register_hook(check)
    for place in variant.fed_from:
        if hooks_of(results[place]) is None:
            results[place].register_hook(id).remove()  # its dict of hooks outlives a tensor
        hooks = hooks_of(results[place])
        watched[place] = weakref.ref(results[place]), weakref.ref(hooks), count_hooks(hooks)


def _refuse_if_observed(
    watched: dict[int, Any], earlier: Sequence[int], source: str, gradient: torch.Tensor | None
) -> None:
    if gradient is None:
        return
    asked = _ids_asked_for()
    for result, hooks, count in map(watched.__getitem__, earlier):
        tensor = result()
        is_kept = tensor is not None and (tensor.retains_grad or id(tensor) in asked)
        if is_kept or count_hooks(hooks()) > count:
            raise CaptureError(
                f"one result of the function called at {source} was computed from another, whose "
                f"gradient is asked for, retained or hooked; {_REMEDY}"
            )


def _ids_asked_for() -> set[int]:
    """Of the inputs of torch.autograd.grad. On a GPU, its caller is another thread."""
    frames = (
        frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)
    )
    calls = (frame for frame in frames if frame.f_code is torch.autograd.grad.__code__)
    return {id(x) for frame in calls for x in tree_leaves(frame.f_locals["inputs"])}
