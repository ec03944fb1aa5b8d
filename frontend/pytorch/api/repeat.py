"""Repeats the latest call of a compiled function, for little more than its kernels cost.

That is for the plainest calls: tensors in, tensors out, and no backward. Taking any other apart
and looking it up costs some microseconds more for each argument.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfuse.frontend.pytorch.compiler.function import PreparedCall
from shardfuse.frontend.pytorch.placed import Placed
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor
from shardfuse.runtime.guards import guard_for

# Takes the arguments. Returns None if they are not like the last ones.
Repeat = Callable[[Sequence[Any]], Any]
_has_grad, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype


def repeater(
    call: PreparedCall, arguments: Sequence[Any], kind: Callable[[Placed], torch.Tensor]
) -> Repeat | None:
    variant, invocation = call.prepared.variant, call.prepared.invocation
    capture, program = variant.capture, variant.forward
    role, container, _, children = capture.structure
    is_single = role == "leaf"
    if not is_single and (role != "sequence" or any(child.role != "leaf" for child in children)):
        return None
    if (
        capture.backward
        or capture.lifted_inputs
        or capture.modes
        or capture.updates
        or invocation.floats
    ):
        return None
    if capture.assumptions:
        return None
    if call.prepared.fill != list(range(len(variant.results))) or not program.takes_shards_as_is:
        return None
    is_flat = list(map(id, arguments)) == list(map(id, call.tensors))
    if not is_flat or not all(type(x) in _PLAIN_CLASSES for x in arguments):
        return None
    if (
        not arguments
        or not invocation.outputs
        or not all(is_held for *_, is_held in invocation.outputs)
    ):
        return None
    sharded = [
        (n, x._placed.distribution) for n, x in enumerate(arguments) if isinstance(x, ShardedTensor)
    ]
    is_alike, count = guard_for(arguments), len(arguments)
    are_shards_alike, again = guard_for(call.locals()), program.executor.repeater()
    has_grad, default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    described = [(shape, where) for shape, where, _ in invocation.outputs]
    first, new = described[0], tuple.__new__  # a third of Placed()

    def repeat(arguments: Sequence[Any]) -> Any:
        if len(arguments) != count or not is_alike(*arguments):
            return None
        if _has_grad() is not has_grad or _default_dtype() is not default_dtype:
            return None
        shards = list(arguments)
        for place, distribution in sharded:
            shards[place], _, given = shards[place]._placed
            if given is not distribution:
                return None
        if not are_shards_alike(*shards) or (outputs := again(shards)) is None:
            return None
        if is_single:
            return kind(new(Placed, (outputs[0], *first)))
        pairs = zip(outputs, described, strict=True)
        return container(kind(new(Placed, (local, *rest))) for local, rest in pairs)

    return repeat


_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter, ShardedTensor)
