"""Replays a function's device work, collectives included, as one CUDA graph."""

from __future__ import annotations

import atexit
import warnings
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardfuse.runtime.cuda.uploads import may_not_wait
from shardfuse.runtime.kernels.kernel import Capture, Replay, Run, Work

_CAPTURED = weakref.WeakSet["GraphedProgram"]()
# The storages that a graph writes at each replay.
_OWNED = WeakIdKeyDictionary()


def capture_with_torch(work: Work) -> tuple[Replay, list[torch.Tensor]]:
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread queries events meanwhile, which the global mode forbids.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = work()
    return graph.replay, outputs


def destroy_graphs() -> None:
    """NCCL's shutdown waits for every graph that captured it to be gone."""
    for program in list(_CAPTURED):
        program.destroy()


def callers_own(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if a replay would write over it."""
    return tensor.clone() if tensor.untyped_storage() in _OWNED else tensor


class _Seen(NamedTuple):
    """Where an input lay. While its memory lives, no other tensor can get that address."""

    address: int
    memory: weakref.ref[torch.UntypedStorage]

    @staticmethod
    def of(tensor: torch.Tensor) -> _Seen:
        return _Seen(tensor.data_ptr(), weakref.ref(tensor.untyped_storage()))


class GraphedProgram:
    """A graph freezes addresses and scalars, so the first two calls find out which inputs change.

    A tensor that stays, such as a weight or another graph's result, is read where it lies, and is
    not kept alive. One that changes is copied to a buffer of the graph's own. If one that stayed
    does change, the program is captured again, so all ranks must replace the same inputs in the
    same calls. The results are the graph's, until `callers_own` copies them.
    """

    def __init__(
        self, run: Run, device: torch.device, capture: Capture, updated: Collection[int] = ()
    ) -> None:
        """`updated` has the positions of the inputs that the program writes."""
        self._updated = updated
        self._run = run
        self._device = device
        self._capture = capture
        self._seen: list[Any] | None = None
        self._copies: dict[int, torch.Tensor] = {}
        self._graph: tuple[Replay, list[torch.Tensor]] | None = None
        self._has_given_up = False

    def note(self, inputs: Sequence[object]) -> None:
        """Stands for the first call, if that is run some other way."""
        self._seen = [_Seen.of(x) if isinstance(x, torch.Tensor) else repr(x) for x in inputs]

    def destroy(self) -> None:
        self._has_given_up, self._graph, self._copies = True, None, {}

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        if self._has_given_up or self._seen is None:
            self.note(inputs)
            return self._run(*inputs)
        for position, (given, seen) in enumerate(zip(inputs, self._seen, strict=True)):
            if isinstance(seen, str):
                if repr(given) != seen:  # tells 0.0 from -0.0, and NaN is itself
                    return self._give_up(position, inputs)
            elif position not in self._copies and not self._stays(given, seen):
                self._follow(position, given)
        for position, copy in self._copies.items():
            target, source = _span(copy), _span(inputs[position])
            if len(target) != len(source):  # by a stride that no step reads
                self.destroy()
                return self._run(*inputs)
            target.copy_(source, non_blocking=may_not_wait(source, self._device))
        if self._graph is None:
            outputs = self._captured([self._copies.get(n, x) for n, x in enumerate(inputs)])
        else:
            replay, outputs = self._graph
            replay()
        for position in self._updated:
            if position in self._copies:
                _span(inputs[position]).copy_(_span(self._copies[position]))
            torch.autograd.graph.increment_version(inputs[position])
        return outputs

    def _stays(self, given: torch.Tensor, seen: _Seen) -> bool:
        is_there = given.data_ptr() == seen.address and seen.memory() is not None
        return is_there and given.device == self._device

    def _follow(self, position: int, moved: torch.Tensor) -> None:
        assert self._seen is not None
        self._graph, self._seen[position] = None, _Seen.of(moved)
        if moved.untyped_storage() not in _OWNED:
            with torch.inference_mode(False):  # later calls write it, in any mode
                self._copies[position] = moved.new_empty_strided(
                    moved.shape, moved.stride(), device=self._device
                )

    def _captured(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        # A plain run first loads every kernel and connects every team, as no capture may.
        results = self._run(*arguments)
        self._graph = _, outputs = self._capture(partial(self._run, *arguments))
        for output, result in zip(outputs, results, strict=True):
            _span(output).copy_(_span(result))
            _OWNED[output.untyped_storage()] = None
        _CAPTURED.add(self)
        # Last in, first out: this comes before the job's own end, whenever it began.
        atexit.unregister(destroy_graphs)
        atexit.register(destroy_graphs)
        return outputs

    def _give_up(self, position: int, inputs: Sequence[object]) -> list[torch.Tensor]:
        warnings.warn(
            f"scalar input {position} changes between calls, which a CUDA graph cannot follow, so "
            "this fusion runs without one; pass it as a 0-d tensor",
            stacklevel=2,
        )
        self.destroy()
        return self._run(*inputs)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the first element to the last, which can be copied whatever the strides."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.as_strided([length], [1])
