"""`torch.utils.checkpoint` in a capture. As in eager torch, the backward calls the function again.

Its ops are thereby recorded a second time, as part of the backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils.checkpoint import CheckpointFunction, CheckpointPolicy, SelectiveCheckpointContext

from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.torch_private import CHECKPOINT_HOOKS, dispatch_modes

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@contextmanager
def recorded_checkpoints() -> Iterator[None]:
    """`checkpoint` looks these up at each call, however it was itself imported."""
    hooks = getattr(checkpoint, CHECKPOINT_HOOKS)
    with ExitStack() as restore:
        restore.callback(setattr, checkpoint, CHECKPOINT_HOOKS, hooks)
        setattr(checkpoint, CHECKPOINT_HOOKS, partial(_non_reentrant, hooks))
        restore.callback(setattr, checkpoint, "CheckpointFunction", checkpoint.CheckpointFunction)
        setattr(checkpoint, "CheckpointFunction", _EitherFunction)  # noqa: B010
        yield


def is_saved_by_policy(op: Any, *arguments: Any) -> bool:
    """Asks selective checkpointing about an op that eager torch would have shown it."""
    policies = (mode.policy_fn for mode in dispatch_modes() if hasattr(mode, "policy_fn"))
    context = SelectiveCheckpointContext(is_recompute=False)
    return any(policy(context, op, *arguments) in _SAVING for policy in policies)


@contextmanager
def _non_reentrant(hooks: Callable[[Any], Any], frame: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if (recording := RECORDING.get()) is not None:  # other threads come here too
            region, run = stack.enter_context(recording.reruns.first_run()), frame.recompute_fn

            def run_again(*arguments: Any) -> None:
                with recording.reruns.again(region):
                    run(*arguments)

            frame.recompute_fn = run_again
        stack.enter_context(hooks(frame))
        yield


class _EitherFunction(CheckpointFunction):
    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if (recording := RECORDING.get()) is None:
            return CheckpointFunction.apply(*arguments)
        function, _, *given = (recording.fake(x) if torch.is_tensor(x) else x for x in arguments)
        return Reentrant.apply(function, *given)


class Reentrant(torch.autograd.Function):
    """torch's own adds to the `.grad` of the weights that the function finds by itself.

    This one leaves that to `differentiate`, which whoever records the backward gives its node.
    """

    @staticmethod
    def forward(context: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        checkpoint.check_backward_validity(arguments)
        tensors = list(filter(torch.is_tensor, arguments))
        context.save_for_backward(*tensors)
        context.function, context.arguments = function, arguments
        context.autocasts = [
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(x.device.type for x in tensors)}
        ]
        with RECORDING.get().reruns.first_run() as context.region:
            return function(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        if not hasattr(context, "differentiate"):
            raise RuntimeError("torch.autograd.grad cannot pass through a reentrant checkpoint")
        saved = iter(checkpoint.detach_variable(context.saved_tensors))
        arguments = [next(saved) if torch.is_tensor(x) else x for x in context.arguments]

        def run_again() -> list[tuple[torch.Tensor, torch.Tensor]]:
            with ExitStack() as stack:
                rerun = RECORDING.get().reruns.again(context.region)
                for each in (rerun, torch.enable_grad(), *context.autocasts):
                    stack.enter_context(each)
                results = context.function(*arguments)
            pairs = zip([results] if torch.is_tensor(results) else results, gradients, strict=True)
            return [(y, gradient) for y, gradient in pairs if getattr(y, "requires_grad", False)]

        return None, *context.differentiate(run_again, arguments)
