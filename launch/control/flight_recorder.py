"""What a rank notes of its own progress, at the cost of an append, for its watchdog to read."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from shardfuse.errors import CommunicationError
from shardfuse.launch.transport import Collective, IsDone, Transport, Wait

Describe = Callable[[], str]


@dataclass(frozen=True, eq=False)
class CallRecord:
    """Something that all ranks do, in one order."""

    describe: Describe  # completes "rank 1 is ..."

    @cached_property
    def text(self) -> str:
        return self.describe()


END = CallRecord(lambda: "at the end of its program")


class FlightRecorder:
    def __init__(self, is_watched: bool = False) -> None:
        self.calls: deque[CallRecord] = deque(maxlen=None if is_watched else 0)
        # The collectives that the host has left for the GPU to wait for, oldest first.
        self.queued: deque[tuple[IsDone, Describe]] = deque(maxlen=None if is_watched else 0)
        # The host's latest wait, and when it began if it has not ended.
        self.latest_wait: Describe | None = None
        self.waiting_since: float | None = None
        self.failure: str | None = None
        self._is_watched = is_watched

    def waiting(self, describe: Describe, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a function that waits for other ranks. `describe` completes "waiting ..."."""
        self.latest_wait, self.waiting_since = describe, time.monotonic()
        try:
            return function(*arguments)
        except CommunicationError as error:
            self.fail(str(error))
            raise
        finally:
            self.waiting_since = None

    def fail(self, failure: str, patience: float = 10) -> None:
        """A transport's error is seldom the cause. The watchdog finds that, and ends the job."""
        if self._is_watched:
            self.failure = failure
            time.sleep(patience)


class WatchedTransport:
    """For one collective of a program. It notes each post and wait."""

    def __init__(self, transport: Transport, recorder: FlightRecorder, describe: Describe) -> None:
        self.name = transport.name
        self._post = transport.post
        self._recorder, self._describe = recorder, describe
        self._waiting = partial(recorder.waiting, describe)
        self._queue = recorder.queued.append

    def post(self, collective: Collective, send: torch.Tensor, receive: torch.Tensor) -> Wait:
        wait = self._waiting(self._post, collective, send, receive)  # for a new team's members
        return partial(self._finish, wait)

    def completer(
        self, collective: Collective, send: torch.Tensor
    ) -> Callable[[torch.Tensor], object]:
        """Posts and waits, for less than the two cost apart. It takes the receive buffer."""
        post, recorder, describe, now = self._post, self._recorder, self._describe, time.monotonic

        def complete(receive: torch.Tensor) -> None:
            recorder.latest_wait, recorder.waiting_since = describe, now()
            try:  # as `waiting` does, without the three calls that lead there
                if (is_done := post(collective, send, receive)()) is not None:
                    self._queue((is_done, describe))
            except CommunicationError as error:
                recorder.fail(str(error))
                raise
            finally:
                recorder.waiting_since = None

        return complete

    def _finish(self, wait: Wait) -> None:
        if (is_done := self._waiting(wait)) is not None:
            self._queue((is_done, self._describe))
