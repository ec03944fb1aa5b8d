"""Repeats the latest call of a compiled function, for little more than its kernels cost.

That is for the plainest calls: tensors in, tensors out, and no backward. Taking any other apart
and looking it up costs some microseconds more for each argument. This only unwraps the arguments
and wraps the results: `Executor.rerun` guards the shards, and runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from shardfuse.frontend.pytorch.compiler.call import PreparedCall
from shardfuse.frontend.pytorch.placed import Placed
from shardfuse.frontend.pytorch.state.probes import PROBE_ERRORS
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor
from shardfuse.frontend.pytorch.torch_private import dual_level_of
from shardfuse.runtime.guards import guard_for
from shardfuse.runtime.torch_private import is_autocasting

# Takes the arguments. Returns None if they are not like the last ones.
Repeat = Callable[[Sequence[Any]], Any]
_has_grad, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype


def repeater(
    call: PreparedCall, arguments: Sequence[Any], kind: Callable[[Placed], torch.Tensor]
) -> Repeat | None:
    if not _is_plain(call, arguments):
        return None
    variant, invocation = call.prepared.variant, call.prepared.invocation
    role, container, _, _ = variant.capture.outcome.returned
    is_single = role == "leaf"
    sharded = [
        (n, x._placed.distribution) for n, x in enumerate(arguments) if isinstance(x, ShardedTensor)
    ]
    is_alike, count = guard_for(arguments), len(arguments)
    rerun, bound = variant.forward.executor.rerun, variant.forward.executor.latest
    has_grad, default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    probes = call.prepared.captured.guard.probes
    described = [(shape, where) for shape, where, _ in invocation.outputs]
    first, new = described[0], tuple.__new__  # a third of Placed()

    def repeat(arguments: Sequence[Any]) -> Any:
        if len(arguments) != count or not is_alike(*arguments):
            return None
        if _has_grad() is not has_grad or _default_dtype() is not default_dtype:
            return None
        try:  # `all_pass` would take three times as long
            for probe in probes:
                if not probe():
                    return None
        except PROBE_ERRORS:
            return None
        if dual_level_of(forward_ad) >= 0:
            return None
        shards = [*arguments]
        for place, distribution in sharded:
            shards[place], _, given = shards[place]._placed
            if given is not distribution:
                return None
        if (outputs := rerun(bound, shards)) is None:
            return None
        if is_single:
            return kind(new(Placed, (outputs[0], *first)))
        pairs = zip(outputs, described, strict=True)
        return container(kind(new(Placed, (local, *rest))) for local, rest in pairs)

    return repeat


def _is_plain(call: PreparedCall, arguments: Sequence[Any]) -> bool:
    variant, invocation = call.prepared.variant, call.prepared.invocation
    capture, (role, _, _, children) = variant.capture, variant.capture.outcome.returned
    has_effects = (
        capture.updates or capture.outcome.writes or capture.messages or capture.made_differentiable
    )
    has_state = (
        capture.lifted
        or capture.held_numbers
        or capture.assumptions
        or capture.absent_attributes
        or has_effects
    )
    return (
        not (capture.backward or has_state or invocation.floats or is_autocasting())
        and variant.forward.takes_shards_as_is
        and bool(arguments and invocation.outputs)
        and list(map(id, arguments)) == list(map(id, call.tensors))
        and all(type(x) in (torch.Tensor, torch.nn.Parameter, ShardedTensor) for x in arguments)
        and (role == "leaf" or (role == "sequence" and all(x.role == "leaf" for x in children)))
        and call.prepared.fill == list(range(len(variant.results)))
        and all(is_held for *_, is_held in invocation.outputs)
    )
