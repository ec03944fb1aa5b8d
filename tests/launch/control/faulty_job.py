"""A job whose rank 1 commits the fault named by the first argument, once all plans are cached.

Each rank leaves its process id in the folder named by the second, and rank 1 the fault's time.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.launch.job import detect_job
from shardfuse.launch.transports.distributed import DistributedTransport
from shardfuse.multidevice import Communicator

fault, folder, job = sys.argv[1], Path(sys.argv[2]), detect_job()


def column_sums(function):
    with FusionDefinition() as fd:
        x = fd.define_tensor([job.size, -1])
        fd.add_output(fd.ops.sum(getattr(fd.ops, function)(x), [0]))
        x.set_device_mesh(DeviceMesh(range(job.size)))
        x.axis(0).parallelize(ParallelType.mesh_x)
    return fd


def queueing_nccl(ends):
    """A stand-in whose waits return at once. Its collectives end a little later, or never."""

    def allreduce(*_):
        future = torch.futures.Future()
        if ends:
            threading.Timer(0.6, future.set_result, [0]).start()
        return SimpleNamespace(
            wait=lambda: None, is_completed=future.done, get_future_result=lambda: future
        )

    torch.cuda.is_current_stream_capturing = lambda: False
    backend = SimpleNamespace(allreduce=allreduce)
    return DistributedTransport(
        "nccl", job.rank, torch.distributed.HashStore(), lambda *_: backend, None
    )


def note_time():
    (folder / "time").write_text(str(time.time()))


# On a slow machine the ranks start far apart, which a short timeout must not count.
(folder / f"{os.getpid()}.pid").touch()
while len(list(folder.glob("*.pid"))) < job.size:
    time.sleep(0.05)
if fault == "absent" and job.rank == 1:
    note_time()
    sys.exit()
if fault == "raises at once" and job.rank == 1:
    note_time()
    raise ValueError("planted")
communicator = Communicator.instance()
if fault.startswith("gpu"):
    nccl, real = queueing_nccl(ends=fault == "gpu lags"), communicator.transport
    communicator.transport = lambda on, is_private=False: real(on, True) if is_private else nccl

fd, other, x = column_sums("neg"), column_sums("abs"), torch.ones(1, 3)
if fault == "compiles" and job.rank == 1:
    os.environ["SHARDFUSE_CACHE_DIR"] = str(folder / "cache")
    os.environ["CXX"] = str(folder / "slow-compiler")
fd.execute([x])
if fault.startswith("other"):
    other.execute([x])
    fd.execute([torch.ones(1, 5000)])

if fault == "rank 0 freezes" and job.rank == 0:  # under mpirun, the store freezes with it
    note_time()
    os.kill(os.getpid(), signal.SIGSTOP)
if job.rank == 1:
    note_time()
    match fault:
        case "raises":
            raise ValueError("planted")
        case "exits":
            sys.exit(0)
        case "exits with 3":
            sys.exit(3)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stalls" | "interrupted":
            time.sleep(1000)  # the line of the stall
        case "dtype":
            x = x.int()
        case "shape":
            x = torch.ones(1, 4)
        case "other plan":  # with the same collective, so that no transport notices
            fd = other
        case "other sizes":
            x = torch.ones(1, 5000)
print(fd.execute([x])[0].tolist())  # the line of the wait
if fault == "gpu sticks":
    time.sleep(1000)  # the line of the synchronization
if fault == "gpu lags":  # never idle, for longer than the timeout
    for _ in range(30):
        fd.execute([x])
        time.sleep(0.2)
