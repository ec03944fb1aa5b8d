"""One timeline of all ranks, in the JSON that Perfetto and chrome://tracing read."""

import json
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from shardfuse.files import write_whole
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.diagnostics.profiler import Moment, TimedCall, observing
from shardfuse.segmenter.groups import COMMUNICATION

Event = dict[str, Any]

_ROWS = ("calls", "compute", COMMUNICATION)
_DETAILS = ("scheduler", "source", "input_bytes", "output_bytes")  # of a TimedStep


@contextmanager
def trace(path: str | PathLike[str]) -> Iterator[None]:
    """Records every call in the block. All ranks enter it, and rank 0 writes `path` at its end."""
    communicator = Communicator.instance()
    target = Path(path).absolute()  # the block may change folder
    calls: list[TimedCall] = []
    with observing(calls.append, every_thread=not communicator.is_simulated):
        yield
    own = zlib.compress(json.dumps(_events(calls, communicator.rank())).encode())
    if gathered := communicator.control.gather(own, "ending a trace"):
        events = [event for data in gathered for event in json.loads(zlib.decompress(data))]
        earliest = min((event["ts"] for event in events if "ts" in event), default=0)
        for event in events:
            event["ts"] = round(event.get("ts", earliest) - earliest, 3)
        write_whole(target, json.dumps({"traceEvents": events}))


def _events(calls: Sequence[TimedCall], rank: int) -> list[Event]:
    """Times are in microseconds of the wall clock, the only one that hosts share."""
    on_device = {device: Moment(device) for device in {call.device for call in calls}}
    for moment in on_device.values():
        moment.ms_until(moment)  # waits for the device
    on_device = {device: Moment(device) for device in on_device}
    now, wall = Moment(), time.time() * 1e6
    events = [_label("process", rank, 0, f"rank {rank}")]
    events += [_label("thread", rank, row, name) for row, name in enumerate(_ROWS)]

    def add(name: str, row: str, start: float, ms: float, **details: object) -> None:
        place = {"pid": rank, "tid": _ROWS.index(row), "cat": row}
        events.append({"ph": "X", "name": name, "ts": start, "dur": ms * 1e3, **place})
        events[-1]["args"] = details

    for call in calls:
        start = wall - call.start.ms_until(now) * 1e3
        if seconds := call.compile_seconds:
            add("plan and compile", "calls", start - seconds * 1e6, seconds * 1e3)
        add("fusion", "calls", start, call.start.ms_until(call.end), source=call.origin)
        for step in call.steps:
            row = COMMUNICATION if step.scheduler == COMMUNICATION else "compute"
            clock = on_device[call.device] if step.start.event else now
            start = wall - step.start.ms_until(clock) * 1e3
            details = {name: getattr(step, name) for name in _DETAILS}
            add(step.name, row, start, step.start.ms_until(step.end), **details)
    return events


def _label(kind: str, rank: int, row: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": rank, "tid": row, "args": {"name": name}}
