"""`shardfuse doctor`: tries each thing that a job needs, and says how to mend what is broken."""

import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from shardfuse import DeviceMesh, FusionDefinition, ParallelType, __version__
from shardfuse.commands.run import find_mpirun
from shardfuse.errors import CommunicationError, CompileError, ShardfuseError
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.transports.mpi import import_mpi
from shardfuse.multidevice.execution.executor import Executor, default_backend
from shardfuse.options import read_options
from shardfuse.runtime.cuda.nvrtc import nvrtc_version
from shardfuse.runtime.kernels.disk_cache import why_unusable

_TIMEOUT = 120  # seconds


def main() -> int:
    has_gpu = torch.cuda.is_available()
    # With whether a job on this machine needs it.
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("Flags", _flags, True),
        ("Compiler", _compiler, True),
        ("Cache", _cache, False),
        ("MPI", _mpi, False),
        ("CuPy", _cupy, has_gpu),
        ("GPUs", _gpus, has_gpu),
        ("Collective", _collective, True),
    ]
    python = sys.version.split()[0]
    print(f"shardfuse {__version__}, torch {torch.__version__}, Python {python}")
    failures = 0
    for name, check, is_needed in checks:
        try:
            verdict, text = "ok", check()
        except ShardfuseError as error:
            verdict, text = "FAILED" if is_needed else "absent", str(error)
            failures += is_needed
        print(f"{name:<11} {verdict:<7} {textwrap.indent(text, ' ' * 20).strip()}", flush=True)
        if failures and check is _flags:  # every other check would say the same
            break
    return 1 if failures else 0


def _flags() -> str:
    return f"a wait ends after {read_options().timeout:g} s"


def _compiler() -> str:
    _run_new_kernel(torch.device("cpu"))
    return "built and ran a C++ kernel"


def _cache() -> str:
    folder = read_options().cache_dir
    if problem := why_unusable(folder, to_write=True):
        raise CompileError(f"{folder} {problem}; set SHARDFUSE_CACHE_DIR to a folder of your own")
    return str(folder)


def _mpi() -> str:
    vendor, version = import_mpi().get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}, started by {find_mpirun()[0]}"


def _cupy() -> str:
    major, minor = nvrtc_version()
    return f"with NVRTC {major}.{minor}"


def _gpus() -> str:
    if not torch.cuda.is_available():
        raise CompileError(
            "this torch is built for the CPU alone; for GPUs, install a CUDA build of it"
            if torch.version.cuda is None
            else f"torch sees no GPU; check that nvidia-smi shows CUDA {torch.version.cuda} or "
            "later, and that CUDA_VISIBLE_DEVICES hides none"
        )
    if not dist.is_nccl_available():
        raise CompileError("this build of torch has no NCCL; install one from PyPI")
    _run_new_kernel(torch.device("cuda", 0))
    return f"{torch.cuda.device_count()} of {torch.cuda.get_device_name(0)}; ran a CUDA kernel"


def _run_new_kernel(device: torch.device) -> None:
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    with tempfile.TemporaryDirectory() as folder:
        executor = Executor(
            fd.fusion,
            choose_backend=lambda at, flags: default_backend(
                at, replace(flags, cache_dir=Path(folder))
            ),
        )
        (result,) = executor.run([torch.ones(3, device=device)])
    if result.tolist() != [-1, -1, -1]:
        raise CompileError(f"a kernel negated ones to {result.tolist()}; try another compiler")


def _collective() -> str:
    command = [sys.executable, "-m", "shardfuse", "run", "-n", "2", "-m", __spec__.name]
    flags = {"SHARDFUSE_TIMEOUT": str(_TIMEOUT // 2), "NVFUSER_DUMP": ""}
    if torch.cuda.device_count() < 2:
        flags["CUDA_VISIBLE_DEVICES"] = ""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=os.environ | flags, stdout=pipe, stderr=pipe, text=True
    ) as job:
        try:
            output, errors = job.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            job.terminate()
            output, errors = job.communicate()
    if job.returncode:
        last_lines = "\n".join((errors or output).strip().splitlines()[-8:])
        raise CommunicationError(
            f"2 ranks failed. Mend what is above, or try `shardfuse run --launcher torchrun`.\n"
            f"{last_lines}"
        )
    return output.strip()


def _gather_on_this_rank() -> None:
    job = Communicator.instance()
    mesh, device = DeviceMesh(range(job.size())), job.device()
    with FusionDefinition() as fd:
        own = fd.define_tensor([job.size()])
        fd.add_output(everyones := fd.ops.set(own))
        own.set_device_mesh(mesh)
        own.axis(0).parallelize(ParallelType.mesh_x)
        everyones.set_device_mesh(mesh)
    (found,) = fd.execute([torch.tensor([float(job.rank())], device=device)])
    if found.tolist() != list(range(job.size())):
        raise CommunicationError(f"gathering the ranks' numbers gave {found.tolist()}")
    if job.rank() == 0:
        print(f"{job.size()} {device.type} ranks gathered over {job.transport(device).name}")


if __name__ == "__main__":
    _gather_on_this_rank()
