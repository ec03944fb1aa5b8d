"""Measures each kernel, library call and collective of a call, for whoever is observing."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.ir.extent import Sizes
from shardfuse.multidevice.diagnostics.reports import bytes_touched
from shardfuse.multidevice.host.host_ir import Post
from shardfuse.runtime.kernels.kernel import Run
from shardfuse.runtime.scheduling.schedule import LIBRARY
from shardfuse.runtime.scheduling.steps import Launch, LibraryCall
from shardfuse.runtime.torch_private import is_torch_profiling
from shardfuse.segmenter.groups import COMMUNICATION


class Moment:
    """Now. On a GPU it is an event on the current stream, so that the host need not wait."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.seconds = time.perf_counter()
        self.event: Any = None
        if device is not None and device.type == "cuda":
            cuda: Any = torch.cuda
            self.event = cuda.current_stream(device).record_event(cuda.Event(enable_timing=True))

    def ms_until(self, later: Moment) -> float:
        if self.event is None:
            return (later.seconds - self.seconds) * 1e3
        later.event.synchronize()
        return float(self.event.elapsed_time(later.event))


@dataclass(frozen=True)
class TimedStep:
    scheduler: str
    name: str
    source: str
    start: Moment
    end: Moment
    input_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class TimedCall:
    origin: str
    device: torch.device
    compile_seconds: float  # just before the start
    start: Moment
    end: Moment
    steps: list[TimedStep]

    @cached_property
    def profile(self) -> FusionProfile:
        kernels = [
            KernelProfile(
                s.scheduler, s.name, number, s.start.ms_until(s.end), s.input_bytes, s.output_bytes
            )
            for number, s in enumerate(self.steps)
        ]
        return FusionProfile(kernels, self.start.ms_until(self.end), self.compile_seconds * 1e3)


Observer = Callable[[TimedCall], None]

# Threads that have no list of their own share this one, as autograd's GPU threads do.
OBSERVERS: ContextVar[list[Observer]] = ContextVar("observers", default=[])  # noqa: B039


@contextmanager
def observing(observer: Observer, every_thread: bool) -> Iterator[None]:
    with ExitStack() as undo:
        if not every_thread:
            undo.callback(OBSERVERS.reset, OBSERVERS.set(list(OBSERVERS.get())))
        OBSERVERS.get().append(observer)
        undo.callback(OBSERVERS.get().remove, observer)
        yield


@dataclass(frozen=True)
class KernelProfile:
    scheduler: str
    name: str
    segment_id: int
    time_ms: float
    input_bytes: int
    output_bytes: int


@dataclass(frozen=True)
class FusionProfile:
    kernel_profiles: list[KernelProfile]
    # How long the call kept the caller, compiling aside. CPU kernels are part of it.
    host_time_ms: float
    # Planning included. It is 0 for a call that was ready.
    compile_time_ms: float

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)


class PythonProfiler:
    """`profile` describes the latest call that this thread made inside the `with` block."""

    def __init__(self) -> None:
        self._latest: TimedCall | None = None
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        self._latest = None
        self._entered.append(observing(self._note, every_thread=False))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    @property
    def profile(self) -> FusionProfile:
        if self._latest is None:
            raise ShardfuseError(
                "nothing was profiled; execute a fusion inside `with PythonProfiler() as prof:`"
            )
        return self._latest.profile

    def _note(self, call: TimedCall) -> None:
        self._latest = call


class Stopwatch:
    """Wraps the steps of a host program. Each is also a named range, if torch is profiling."""

    def __init__(self, device: torch.device, origin: str) -> None:
        self._device = device
        self._origin = origin
        self._current = threading.local()

    def call(
        self, run: Run, inputs: Iterable[object], compile_seconds: float
    ) -> list[torch.Tensor]:
        self._current.steps = steps = list[TimedStep]()
        start = Moment()
        with _named_range(f"fusion at {self._origin}"):
            outputs = run(*inputs)
        timed = TimedCall(self._origin, self._device, compile_seconds, start, Moment(), steps)
        for observer in OBSERVERS.get():
            observer(timed)
        return outputs

    def timed(
        self, step: Launch | LibraryCall | Post, function: Callable[..., Any], sizes: Sizes
    ) -> Callable[..., Any]:
        match step:
            case Launch():
                return self._kernel(step, function, sizes)
            case LibraryCall():
                return self._library_call(step, function)
            case Post():
                return self._collective(step, function)

    def _kernel(
        self, step: Launch, launch: Callable[..., None], sizes: Sizes
    ) -> Callable[..., None]:
        nest, exprs = step.kernel.nest, step.kernel.exprs
        name = " ".join(dict.fromkeys(expr.op.name for expr in exprs))
        read = bytes_touched(nest, nest.loads, sizes)
        written = bytes_touched(nest, nest.stores, sizes)

        def timed(*arguments: object) -> None:
            start = Moment(self._device)
            with _named_range(f"{nest.scheduler}({name})"):
                launch(*arguments)
            self._note(nest.scheduler, name, exprs[-1].source, start, read, written)

        return timed

    def _library_call(self, step: LibraryCall, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*inputs: torch.Tensor) -> Any:
            start = Moment(self._device)
            with _named_range(step.name):
                outputs = call(*inputs)
            self._note(LIBRARY, step.name, step.expr.source, start, _bytes(inputs), _bytes(outputs))
            return outputs

        return timed

    def _collective(self, step: Post, post: Callable[..., Any]) -> Callable[..., Any]:
        """From the post to the end of the wait, so a wait for a slower rank is part of it."""
        name, cause = str(step.communication.kind), step.communication.cause

        def timed(
            source: torch.Tensor | None, *others: torch.Tensor
        ) -> Callable[[], torch.Tensor | None]:
            start, sent, in_flight = Moment(self._device), _bytes([source]), ExitStack()
            in_flight.enter_context(_named_range(name))
            wait = post(source, *others)

            def finish() -> torch.Tensor | None:
                with in_flight:
                    target: torch.Tensor | None = wait()
                self._note(COMMUNICATION, name, cause, start, sent, _bytes([target]))
                return target

            return finish

        return timed

    def _note(
        self, scheduler: str, name: str, source: str, start: Moment, read: int, written: int
    ) -> None:
        end = Moment(self._device)
        self._current.steps.append(TimedStep(scheduler, name, source, start, end, read, written))


def _named_range(name: str) -> AbstractContextManager[object]:
    if not is_torch_profiling():
        return nullcontext()
    return torch.profiler.record_function(f"shardfuse::{name}")


def _bytes(tensors: Iterable[torch.Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
