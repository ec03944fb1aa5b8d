"""`shardfuse run`: starts ranks on this host, with a launcher that is installed."""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardfuse.errors import CommunicationError
from shardfuse.launch.job import LOOPBACK
from shardfuse.launch.rendezvous import serve_store
from shardfuse.launch.threads import cores_for_each
from shardfuse.launch.transports.mpi import import_mpi


def main(ranks: int, arguments: Sequence[str], launcher: str | None) -> int:
    """Runs `python *arguments` on each rank."""
    if sys.stderr.isatty():  # mpirun gives the ranks a pipe
        os.environ.setdefault("SHARDFUSE_PROGRESS", "1")
    if launcher != "torchrun":
        try:
            command = [*find_mpirun(), "-n", str(ranks), sys.executable, *arguments]
        except CommunicationError:
            if launcher is not None:
                raise
        else:
            os.execv(command[0], command)
    return _torchrun(ranks, arguments)


def find_mpirun() -> list[str]:
    """The command of an mpirun that belongs to mpi4py's library, this environment's first."""
    vendor = import_mpi().get_vendor()[0]
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    for path in filter(None, (shutil.which("mpirun", path=folder) for folder in folders)):
        version = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
        is_open_mpi = "open-mpi" in version.stdout.lower() or "Open MPI" in version.stdout
        if version.returncode == 0 and is_open_mpi == (vendor == "Open MPI"):
            # Open MPI would refuse more ranks than cores, and give each rank one core.
            return [path, "--oversubscribe", "--bind-to", "none"] if is_open_mpi else [path]
    raise CommunicationError(
        f"mpi4py uses {vendor}, and no mpirun of {vendor} is on PATH; add it, or install "
        "shardfuse with the 'mpich' extra"
    )


def _torchrun(ranks: int, arguments: Sequence[str]) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", str(cores_for_each(ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # torchrun would listen on every interface, but takes over a store that has its port.
    store = serve_store(LOOPBACK, 0, timeout=60)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id="shardfuse",
        rdzv_backend="static",
        rdzv_endpoint=f"{LOOPBACK}:{store.port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
    )
    try:
        elastic_launch(config, sys.executable)("-u", *arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        how = f"exited with code {code}" if code > 0 else f"was ended by {failure.signal_name()}"
        print(f"shardfuse: rank {rank} {how}", file=sys.stderr)
        return code if code > 0 else 128 - code
    except SignalException as error:
        return 128 + error.sigval
    return 0
