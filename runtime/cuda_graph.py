"""Replays a whole host program, collectives included, as one CUDA graph."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import cast

import torch

from shardfuse.runtime.kernel import Run

# Records a function's device work without running it. Returns what replays it, and its results.
Capture = Callable[
    [Callable[[], list[torch.Tensor]]], tuple[Callable[[], None], list[torch.Tensor]]
]


def capture_with_torch(
    work: Callable[[], list[torch.Tensor]],
) -> tuple[Callable[[], None], list[torch.Tensor]]:
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread queries events meanwhile, which the global mode forbids.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = work()
    return graph.replay, outputs


class GraphedProgram:
    """A graph freezes addresses and scalars, so the first two calls find out which inputs change.

    A tensor that stays, such as a weight, is read where it lies. One that changes is copied to a
    buffer of the graph's own. If one that stayed does change, the program is captured again, so
    all ranks must replace the same inputs in the same calls.
    """

    def __init__(
        self, run: Run, device: torch.device, capture: Capture, updated: Collection[int] = ()
    ) -> None:
        """`updated` has the positions of the inputs that the program writes."""
        self._updated = updated
        self._run = run
        self._device = device
        self._capture = capture
        # Holding these keeps a new tensor from getting the same address.
        self._frozen: list[object] | None = None
        self._copies: dict[int, torch.Tensor] = {}
        self._graph: tuple[Callable[[], None], list[torch.Tensor]] | None = None
        self._has_given_up = False

    def __call__(self, *inputs: object) -> list[torch.Tensor]:
        if self._has_given_up:
            return self._run(*inputs)
        if self._frozen is None:
            self._frozen = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
            return self._run(*inputs)
        for position, (given, frozen) in enumerate(zip(inputs, self._frozen, strict=True)):
            if not isinstance(given, torch.Tensor):
                if repr(given) != repr(frozen):  # tells 0.0 from -0.0, and NaN is itself
                    return self._give_up(position, inputs)
                continue
            assert isinstance(frozen, torch.Tensor)
            has_moved = given.data_ptr() != frozen.data_ptr() or given.device != self._device
            if has_moved and position not in self._copies:
                self._copies[position] = self._frozen[position] = _like(given, self._device)
                self._graph = None
            if position in self._copies:
                _span(self._copies[position]).copy_(_span(given))
        if self._graph is None:
            # A plain run first loads every kernel and connects every team, as no capture may.
            arguments = self._frozen
            outputs = self._run(*arguments)
            self._graph = self._capture(lambda: self._run(*arguments))
        else:
            replay, outputs = self._graph
            replay()
        for position in self._copies.keys() & self._updated:
            cast(torch.Tensor, inputs[position]).copy_(self._copies[position])
        return [output.clone() for output in outputs]

    def _give_up(self, position: int, inputs: Sequence[object]) -> list[torch.Tensor]:
        warnings.warn(
            f"scalar input {position} changes between calls, which a CUDA graph cannot follow, so "
            "this fusion runs without one; pass it as a 0-d tensor",
            stacklevel=2,
        )
        self._has_given_up, self._graph, self._frozen, self._copies = True, None, None, {}
        return self._run(*inputs)


def _like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the first element to the last, which can be copied whatever the strides."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.as_strided([length], [1])
