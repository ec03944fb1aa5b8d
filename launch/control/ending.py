"""The ways in which one rank's process ends by accident, each made to end its job and say why."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from types import TracebackType

from shardfuse.launch.control.flight_recorder import FlightRecorder
from shardfuse.launch.control.watchdog import GRACE, Watchdog

_Handler = ctypes.CFUNCTYPE(None)


def report_early_exceptions() -> None:
    """Before ranks connect, MPICH's mpirun ends the job only for one that dies of a signal."""
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK")
    if rank is None or sys.excepthook is not sys.__excepthook__:
        return

    def report(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        print(f"rank {rank} failed:", file=sys.stderr)
        traceback.print_exception(error)
        if not hasattr(sys, "ps1"):
            atexit.register(_die)

    sys.excepthook = report


def _die() -> None:
    sys.stdout.flush()
    time.sleep(0.1)  # for the launcher to forward the traceback
    signal.raise_signal(signal.SIGKILL)


def report_exceptions(rank: int, watchdog: Watchdog) -> None:
    """Under mpirun, a rank that raises would otherwise leave the others waiting for ever."""
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if hasattr(sys, "ps1"):  # an interactive session goes on
            previous(kind, error, at)
            return
        cause = f"failed:\n{''.join(traceback.format_exception(error))}"
        if isinstance(error, KeyboardInterrupt):
            cause = "was interrupted\n"
        # Not to sys.stderr: torch.distributed buffers that inside an excepthook.
        watchdog.write(f"rank {rank} {cause}")
        watchdog.blame_self(cause)
        owner = str(getattr(previous, "__module__", "")).partition(".")[0]
        if owner not in ("sys", "torch", "shardfuse"):  # theirs would only print it again
            previous(kind, error, at)

    sys.excepthook = report


def report_native_errors(rank: int, recorder: FlightRecorder) -> None:
    """Sent more than it expects, Gloo throws on a thread of its own, which aborts the process.

    That would take this rank's last calls with it, which are what shows who is out of step.
    """
    with contextlib.suppress(OSError, AttributeError):
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate.argtypes, set_terminate.restype = [_Handler], _Handler

        def terminate() -> None:
            recorder.fail(f"a C++ library is aborting rank {rank}", patience=3 * GRACE)
            previous()

        handler = _Handler(terminate)
        previous = set_terminate(handler)
        # Python cannot be called while it shuts down. Until then, this keeps the handler alive.
        atexit.register(lambda _: set_terminate(previous), handler)
