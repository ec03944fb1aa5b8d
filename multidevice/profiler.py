"""Measures each kernel, library call and collective of a call."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Any, Self

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.ir.extent import Sizes
from shardfuse.multidevice.host_ir import Post
from shardfuse.multidevice.plan import bytes_touched
from shardfuse.runtime.schedule import LIBRARY
from shardfuse.runtime.steps import Call, Launch
from shardfuse.segmenter.groups import COMMUNICATION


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
        self.latest: FusionProfile | None = None
        self._tokens: list[Token[PythonProfiler | None]] = []

    def __enter__(self) -> Self:
        self.latest = None
        self._tokens.append(ACTIVE_PROFILER.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        ACTIVE_PROFILER.reset(self._tokens.pop())

    @property
    def profile(self) -> FusionProfile:
        if self.latest is None:
            raise ShardfuseError(
                "nothing was profiled; execute a fusion inside `with PythonProfiler() as prof:`"
            )
        return self.latest


ACTIVE_PROFILER: ContextVar[PythonProfiler | None] = ContextVar("profiler", default=None)


class _Interval:
    """Starts at once. On a GPU it is timed by events, so that the host never waits in a call."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._start = self._end = self._now()

    def stop(self) -> Self:
        self._end = self._now()
        return self

    def milliseconds(self) -> float:
        if not self._is_gpu:
            return float(self._end - self._start) * 1e3
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))

    def _now(self) -> Any:
        if not self._is_gpu:
            return time.perf_counter()
        cuda: Any = torch.cuda
        return cuda.current_stream().record_event(cuda.Event(enable_timing=True))


class Stopwatch:
    """Wraps the steps of one call of a host program."""

    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self._device = device
        self._sizes = sizes
        self._steps: list[tuple[str, str, _Interval, int, int]] = []

    def timed(self, step: Launch | Call | Post, function: Callable[..., Any]) -> Callable[..., Any]:
        match step:
            case Launch():
                return self._kernel(step, function)
            case Call():
                return self._library_call(step, function)
            case Post():
                return self._collective(step, function)

    def kernel_profiles(self) -> list[KernelProfile]:
        return [
            KernelProfile(scheduler, name, number, interval.milliseconds(), read, written)
            for number, (scheduler, name, interval, read, written) in enumerate(self._steps)
        ]

    def _kernel(self, step: Launch, launch: Callable[..., None]) -> Callable[..., None]:
        nest = step.kernel.nest
        name = " ".join(dict.fromkeys(expr.op.name for expr in step.kernel.exprs))
        read = bytes_touched(nest, nest.loads, self._sizes)
        written = bytes_touched(nest, nest.stores, self._sizes)

        def timed(*arguments: object) -> None:
            interval = _Interval(self._device)
            launch(*arguments)
            self._steps.append((nest.scheduler, name, interval.stop(), read, written))

        return timed

    def _library_call(self, step: Call, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*inputs: torch.Tensor) -> Any:
            interval = _Interval(self._device)
            outputs = call(*inputs)
            entry = (LIBRARY, step.name, interval.stop(), _bytes(inputs), _bytes(outputs))
            self._steps.append(entry)
            return outputs

        return timed

    def _collective(self, step: Post, post: Callable[..., Any]) -> Callable[..., Any]:
        """From the post to the end of the wait, so a wait for a slower rank is part of it."""
        name = str(step.communication.kind)

        def timed(source: torch.Tensor | None) -> Callable[[], torch.Tensor | None]:
            interval, sent = _Interval(self._device), _bytes([source])
            wait = post(source)

            def finish() -> torch.Tensor | None:
                target: torch.Tensor | None = wait()
                self._steps.append((COMMUNICATION, name, interval.stop(), sent, _bytes([target])))
                return target

            return finish

        return timed


def _bytes(tensors: Iterable[torch.Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
