"""This process's place in its job, and its ways of reaching the other ranks."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from types import TracebackType
from typing import ClassVar

import torch
import torch.distributed as dist

from shardfuse.dump import write_to_stdout
from shardfuse.errors import CommunicationError
from shardfuse.launch.console import Console
from shardfuse.launch.control import ControlChannel
from shardfuse.launch.distributed import DistributedTransport, gloo_backends, nccl_backends
from shardfuse.launch.groups import UserGroups, make_default_group
from shardfuse.launch.job import Job, detect_job
from shardfuse.launch.mpi import MpiTransport, start_mpi
from shardfuse.launch.rendezvous import open_store, store_outlives_ranks
from shardfuse.launch.transport import Transport
from shardfuse.options import Options, read_options

_STAND_IN: ContextVar[Communicator | None] = ContextVar("stand_in", default=None)


class Communicator:
    _instance: ClassVar[Communicator | None] = None

    def __init__(self, job: Job, store: dist.Store, options: Options) -> None:
        self._job = job
        self._store = store
        self._options = options
        self._transports: dict[str, Transport] = {}
        self._user_groups = UserGroups(job)
        self._default_groups_made = 0
        self.control = ControlChannel(job, store, options.timeout)
        self.write: Callable[[str], None] = write_to_stdout

    @classmethod
    def instance(cls) -> Communicator:
        """The job's communicator. Every rank must ask for it; the first call connects them."""
        if (stand_in := _STAND_IN.get()) is not None:
            return stand_in
        if cls._instance is None:
            job, options = detect_job(), read_options()
            if job.launcher == "mpirun" and job.size > 1:
                _abort_job_on_exception(job)
            cls._instance = Communicator(job, open_store(job, options.timeout), options)
            if job.size > 1:
                cls._instance._join_job()
        return cls._instance

    @classmethod
    def of_one(cls) -> Communicator:
        """For a Fusion with no mesh, which each rank runs alone and without connecting."""
        communicator = Communicator(Job(), dist.HashStore(), read_options())
        communicator.write = lambda text: (
            cls._instance.write if cls._instance else write_to_stdout
        )(text)
        return communicator

    @contextlib.contextmanager
    def as_instance(self) -> Iterator[None]:
        """Makes `instance` return this one, in the calling thread."""
        token = _STAND_IN.set(self)
        try:
            yield
        finally:
            _STAND_IN.reset(token)

    def rank(self) -> int:
        return self._job.rank

    def size(self) -> int:
        return self._job.size

    def local_rank(self) -> int:
        return self._job.local_rank

    def local_size(self) -> int:
        return self._job.local_size

    def barrier(self) -> None:
        self.control.exchange("", "at a barrier")

    def process_group(self) -> dist.ProcessGroup:
        """torch's default group. If there is none, all ranks make it here, under any launcher."""
        if not dist.is_initialized():
            self._default_groups_made += 1
            store = dist.PrefixStore(f"default/{self._default_groups_made}", self._store)
            make_default_group(self._job, store, self.device(), self._options.timeout)
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Lets the team of exactly these ranks use the group's backend, if it has none yet."""
        self._user_groups.add(group)

    def draw(self, from_generator: Callable[[], int]) -> int:
        """This rank's draw from its process' generator."""
        return from_generator()

    def device(self) -> torch.device:
        """This rank's GPU, or the CPU where there is none."""
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if self.local_size() > (gpus := torch.cuda.device_count()):
            raise CommunicationError(
                f"{self.local_size()} ranks share a host that shows {gpus} GPUs; start at most "
                f"{gpus} on it, or set CUDA_VISIBLE_DEVICES='' to run on the CPU"
            )
        return torch.device("cuda", self.local_rank())

    def transport(self, device: torch.device) -> Transport:
        for_cpu = "mpi" if self._job.launcher == "mpirun" else "gloo"
        name = self._options.transport or ("nccl" if device.type == "cuda" else for_cpu)
        if (name == "nccl") != (device.type == "cuda"):
            raise CommunicationError(
                f"SHARDFUSE_TRANSPORT={name} cannot move {device.type} tensors; unset it, or use "
                "nccl for GPUs and mpi or gloo for CPUs"
            )
        if name not in self._transports:
            self._transports[name] = self._open(name)
        return self._transports[name]

    def _open(self, name: str) -> Transport:
        job, timeout = self._job, self._options.timeout
        if name == "mpi":
            return MpiTransport(job, timeout)
        backends = nccl_backends(timeout) if name == "nccl" else gloo_backends(job, timeout)
        transport = DistributedTransport(name, job.rank, self._store, backends, self._user_groups)
        atexit.register(transport.close)
        return transport

    def _join_job(self) -> None:
        console = Console(self.rank(), self._store, self._options.timeout)
        self.write = console.write
        atexit.register(self._leave_job, console)

    def _leave_job(self, console: Console) -> None:
        """Rank 0 stays while the others may need its store or its console."""
        is_needed = not store_outlives_ranks() or bool(self._options.dumps)
        failed = hasattr(sys, "last_value")
        with contextlib.suppress(RuntimeError):
            self._store.set(f"left/{self.rank()}", "")
            if self.rank() == 0 and is_needed and not failed:
                everyone = [f"left/{rank}" for rank in range(self.size())]
                self._store.wait(everyone, timedelta(seconds=self._options.timeout))
        with contextlib.suppress(RuntimeError):
            console.close()


def _abort_job_on_exception(job: Job) -> None:
    """Under mpirun, a rank that raises would otherwise leave the others waiting for ever."""
    world = start_mpi(job).COMM_WORLD

    def abort(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        try:
            sys.stdout.flush()
            # torch.distributed buffers sys.stderr inside an excepthook, and Abort would lose it.
            report = f"rank {job.rank} failed:\n{''.join(traceback.format_exception(error))}"
            os.write(2, report.encode(errors="replace"))
            time.sleep(0.1)  # for the launcher to forward it
            world.Abort(1)
        finally:
            os._exit(1)

    sys.excepthook = abort
