"""A thread on each rank that ends the job, and says why, when it can no longer finish.

Transports hang, abort or return garbage when ranks differ, and cannot say which one is at fault.
So every wait is bounded here, through the store, and their own timeouts are only a last resort.
"""

import contextlib
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NoReturn

import torch.distributed as dist

from shardfuse.launch.control.flight_recorder import END, Describe, FlightRecorder
from shardfuse.launch.control.reports import RankStatus, at_fault, named, survey
from shardfuse.launch.control.step_check import StepCheck
from shardfuse.launch.job import Job, store_outlives_ranks
from shardfuse.progress import current_work
from shardfuse.stack import user_lines

# All in seconds.
TICK = 0.25
# For every rank's watchdog to have had a few turns, on a crowded host too.
GRACE = 2.0
# How much longer than the timeout a wait may last, while some rank plans or compiles.
COMPILING_ALLOWANCE = 3600.0

_SAME_CALLS = "Every rank must make the same calls, in the same order, on the same global shapes"


def last_resort(timeout: float) -> float:
    """The timeout for a library whose waits the watchdog bounds."""
    return timeout + COMPILING_ALLOWANCE + 60


class Watchdog:
    def __init__(
        self, job: Job, store: dist.Store, recorder: FlightRecorder, timeout: float
    ) -> None:
        self._job = job
        # A connection of its own, as the main thread blocks in the other. torch's stubs lack this.
        self._store: dist.Store = store.clone()  # type: ignore[attr-defined]
        self._recorder = recorder
        self._timeout = timeout
        self._steps = StepCheck(job, self._store)
        self._stderr = os.dup(2)  # a test runner may capture the original
        self._tick_lock = threading.RLock()
        self._stopped = threading.Event()
        self._is_leaving = self._has_failed = False
        self._answered = self._busy_ticks = 0
        self._busy_at = self._ticked_at = time.monotonic()
        self._exit_by = math.inf
        self._has_left = threading.Event()
        self._failed_at: float | None = None
        self._deferred_at: float | None = None
        # The collective that the GPU is waiting for, and when this thread first saw that.
        self._gpu_wait: tuple[Describe, float] | None = None
        for counter in ("inquiries", "busy"):
            self._store.add(counter, 0)
        self._store.compare_set("verdict", "", "null")
        self._store.set(f"process/{job.rank}", json.dumps([_launcher_id(), os.getpid()]))
        self._thread = threading.Thread(target=self._watch, name="shardfuse-watchdog", daemon=True)
        self._thread.start()
        threading.Thread(target=self._stand_by, name="shardfuse-standby", daemon=True).start()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the launcher may have gone
            os.write(self._stderr, text.encode(errors="replace"))

    def blame_self(self, cause: str) -> None:
        """Tells the others to end. This rank follows when its exit handlers reach `leave`."""
        self._exit_by = time.monotonic() + 2 * GRACE
        with self._tick_lock, contextlib.suppress(RuntimeError):
            self._stopped.set()
            self._has_failed = True
            self._publish(f"rank {self._job.rank} {cause}", [self._job.rank])

    def leave(self, stays_for_all: bool) -> None:
        """Returns once this rank's calls are checked, and the others can do without it."""
        if self._has_failed:  # MPI and NCCL would wait for the others to shut down too
            self._end([self._job.rank])
        self._stopped.set()
        self._thread.join()
        self._is_leaving = True
        self._recorder.calls.append(END)
        start = checked_at = time.monotonic()
        has_ended = False
        with self._ending_if_store_is_lost():
            while True:
                self._tick()
                if not has_ended and self._steps.is_settled and self._gpu_wait is None:
                    has_ended = True
                    self._store.add("ended", 1)
                now = time.monotonic()
                if stays_for_all:
                    may_go = self._store.add("left", 0) == self._job.size - 1
                else:  # ranks that go on get to say so before the launcher sees an exit code
                    may_go = self._store.add("ended", 0) == self._job.size or now - start > GRACE
                if has_ended and may_go:
                    break
                if stays_for_all and now - checked_at > self._timeout:
                    checked_at = now
                    self._check_all_are_alive()
                time.sleep(min(0.005 + (now - start) / 10, TICK))
            self._answer(sys.maxsize)  # for every inquiry to come
        with contextlib.suppress(RuntimeError):  # the store may go as soon as it has this
            self._store.add("left", 1)
        self._has_left.set()

    def _watch(self) -> None:
        while not self._stopped.wait(TICK):
            with self._tick_lock, self._ending_if_store_is_lost():
                if not self._stopped.is_set():
                    self._tick()

    def _stand_by(self) -> None:
        """Ends the process if the other threads are stuck, as in a request to a frozen store."""
        seen, silence = self._ticked_at, 0.0
        while not self._has_left.wait(2 * TICK):
            if time.monotonic() > self._exit_by:
                os._exit(1)
            # Counted in turns, so that time for which this process was suspended is left out.
            silence = silence + 2 * TICK if self._ticked_at == seen else 0.0
            seen = self._ticked_at
            if silence > self._timeout + GRACE:
                self._report_lost_store(f"it gave no answer for {self._timeout:g} s")
                self._exit_by, silence = time.monotonic(), 0.0

    def _tick(self) -> None:
        difference = self._steps.update(self._recorder.calls)
        if current_work() is not None:
            self._store.add("busy", 1)
        inquiries, busy, verdict = map(
            json.loads, self._store.multi_get(["inquiries", "busy", "verdict"])
        )
        now = time.monotonic()
        was_suspended = now - self._ticked_at > self._timeout + GRACE  # as by Ctrl-Z
        if busy != self._busy_ticks or was_suspended:
            self._busy_ticks, self._busy_at = busy, now
        self._ticked_at = now
        self._track_gpu(now)
        if verdict is not None:
            self._end_on_verdict(*verdict)
        self._answer(inquiries)
        if difference is not None:
            cause = f"the ranks are out of step:\n{difference}"
            self._report_fault(cause, f"{_SAME_CALLS}.", self._steps.ended_early)
        if self._recorder.failure is not None:
            self._failed_at = self._failed_at or now
            if now - self._failed_at > GRACE:
                remedy = "Check that every rank is alive, and the network between them."
                self._report_fault(self._recorder.failure, remedy)
        cause = f"rank {self._job.rank} waited {self._timeout:g} s"
        for since in filter(None, (self._recorder.waiting_since, self._steps.ahead_since)):
            if self._is_overdue(since, now):
                remedy = f"{_SAME_CALLS}. If one is only slow, raise SHARDFUSE_TIMEOUT."
                self._report_fault(cause, remedy)
        if self._gpu_wait is not None and self._is_overdue(self._gpu_wait[1], now):
            remedy = (
                "Check the GPUs and the links between them (NCCL_DEBUG=WARN shows NCCL's view). "
                "If a rank is only slow, raise SHARDFUSE_TIMEOUT."
            )
            self._report_fault(f"{cause} on its GPU", remedy)

    def _track_gpu(self, now: float) -> None:
        """A collective's time starts when those before it have ended."""
        queued = self._recorder.queued
        while queued and queued[0][0]():
            queued.popleft()
            self._gpu_wait = None
        if queued and self._gpu_wait is None:
            self._gpu_wait = queued[0][1], now

    def _is_overdue(self, since: float, now: float) -> bool:
        excused_until = min(self._busy_at, since + COMPILING_ALLOWANCE)
        return now - max(since, excused_until) > self._timeout

    def _check_all_are_alive(self) -> None:
        if None in self._inquire().values():
            remedy = "End every rank by returning or with sys.exit, not os._exit."
            self._report_fault("not every rank has finished", remedy)

    def _report_fault(self, cause: str, remedy: str, culprits: list[int] | None = None) -> None:
        """The first rank to find a fault reports it. The others go on, to answer its inquiry."""
        if self._store.add("reporters", 1) > 1 and not self._reporter_is_overdue():
            return
        answers = self._inquire()
        culprits = at_fault(answers) if culprits is None else culprits
        heading = f"the job is held up by {named(culprits)}: {cause}" if culprits else cause
        report = "\n".join([heading, "Where the ranks are now:", *survey(answers), remedy])
        self.write(f"\nshardfuse: {report}\n\n")
        self._publish(report, culprits)
        self._end(culprits)

    def _reporter_is_overdue(self) -> bool:
        """The rank that was to report may have died meanwhile."""
        self._deferred_at = self._deferred_at or time.monotonic()
        return time.monotonic() - self._deferred_at > 2 * GRACE

    def _inquire(self) -> dict[int, RankStatus | None]:
        number = self._store.add("inquiries", 1)
        answers: dict[int, RankStatus | None] = dict.fromkeys(range(self._job.size))
        deadline = time.monotonic() + GRACE
        while None in answers.values() and time.monotonic() < deadline:
            self._answer(self._store.add("inquiries", 0))
            for rank in [rank for rank, answer in answers.items() if answer is None]:
                if self._store.check([f"answer/{rank}"]):
                    answered, answer = json.loads(self._store.get(f"answer/{rank}"))
                    answers[rank] = RankStatus(**answer) if answered >= number else None
            time.sleep(TICK / 10)
        return answers

    def _answer(self, inquiry: int) -> None:
        if inquiry != self._answered:
            self._answered, answer = inquiry, asdict(self._status())
            self._store.set(f"answer/{self._job.rank}", json.dumps([inquiry, answer]))

    def _status(self) -> RankStatus:
        recorder = self._recorder
        is_waiting = recorder.waiting_since is not None
        doing = current_work() or "running"
        if self._gpu_wait is not None and self._gpu_wait[1] < self._ticked_at - TICK:
            is_waiting, doing = True, f"its GPU is waiting {self._gpu_wait[0]()}"
        elif self._is_leaving:
            doing = END.text
        elif recorder.latest_wait is not None and is_waiting:
            doing = f"waiting {recorder.latest_wait()}"
        elif recorder.latest_wait is not None:
            doing += f"; it last waited {recorder.latest_wait()}"
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        calls = self._steps.made + len(recorder.calls)
        return RankStatus(calls, is_waiting, doing, user_lines(frame, most=4))

    def _publish(self, report: str, culprits: Sequence[int]) -> None:
        self._store.compare_set("verdict", "null", json.dumps([report, culprits, self._job.rank]))

    def _end_on_verdict(self, report: str, culprits: Sequence[int], reporter: int) -> NoReturn:
        job = self._job
        is_elsewhere = not 0 <= reporter - job.rank < job.local_size
        if job.launcher == "torchrun" and job.local_rank == 0 and is_elsewhere:
            self.write(f"\nshardfuse: {report}\n\n")  # each host has a log of its own
        self._end(culprits)

    def _end(self, culprits: Sequence[int]) -> NoReturn:
        """A launcher names the first rank to exit as the cause, so those at fault go first."""
        self._exit_by = min(self._exit_by, time.monotonic() + GRACE)
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with contextlib.suppress(OSError, RuntimeError):
            for rank in culprits[: self._job.local_size]:
                launcher, process = json.loads(self._store.get(f"process/{rank}"))
                if launcher == _launcher_id():  # torchrun would wait 30 s for a stopped rank to end
                    os.kill(process, signal.SIGCONT)
        time.sleep(TICK if self._job.rank in culprits or not culprits else 4 * TICK)
        os._exit(1)

    @contextlib.contextmanager
    def _ending_if_store_is_lost(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._report_lost_store(str(error).partition("\n")[0])
            self._end([])

    def _report_lost_store(self, cause: str) -> None:
        holder = "torchrun" if store_outlives_ranks() else "rank 0"
        own = "\n".join(survey({self._job.rank: self._status()}))
        self.write(
            f"\nshardfuse: {holder}, which holds the job's store, has died, is stopped or is out "
            f"of reach: {cause}\n{own}\n"
        )


def _launcher_id() -> str:
    """Equal for the ranks that one launcher has started on one host."""
    return f"{socket.gethostname()}/{os.getppid()}"
