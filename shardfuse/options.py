"""The only reader of shardfuse's flags. Everything else is handed an `Options`."""

import difflib
import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardfuse.errors import OptionError

DUMPS = (
    "fusion_ir_original",
    "fusion_ir",
    "segmenter_logging",
    "segmented_fusion",
    "host_ir",
    "communication",
    "cuda_kernel",
    "cpu_kernel",
)
TRANSPORTS = ("nccl", "mpi", "gloo")

# The segmenter's rules that users may turn off.
OPTIONAL_RULES = ("stitch", "horizontal", "recompute")

# Those and cuda_graph aside, these choose among nvFuser's internals, and change nothing here.
ENABLES = (
    "cuda_graph",
    "host_ir_lowering",
    "insert_resharding_after",
    "host_ir_jit",
    "p2p_protocol",
    "p2p_transport",
    "multicast_protocol",
    "fuse_matmul",
    "fast_math",
    "id_model_extra_validation",
)
DISABLES = (
    *OPTIONAL_RULES,
    "infer_contiguity",
    "resize_scheduler",
    "multidevice",
    "matmul_expr_eval",
    "kernel_reuse",
    "parallel_compile",
    "fma",
)


@dataclass(frozen=True)
class Options:
    dumps: frozenset[str]
    cuda_graph: bool
    rules_off: frozenset[str]
    transport: str | None
    timeout: float
    cache_dir: Path
    compiler: tuple[str, ...] | None

    def switched(self, names: Collection[str]) -> "Options":
        """With what one call enables or disables."""
        rules_off = self.rules_off.union(set(names).intersection(OPTIONAL_RULES))
        return replace(
            self, cuda_graph=self.cuda_graph or "cuda_graph" in names, rules_off=rules_off
        )


def read_options(environ: Mapping[str, str] = os.environ) -> Options:
    def listed(flag: str, valid: Sequence[str]) -> frozenset[str]:
        without_arguments = re.sub(r"\([^()]*\)", "", environ.get(flag, ""))
        return check_names(flag, re.split(r"[,\s]+", without_arguments), valid)

    transport = [environ.get("SHARDFUSE_TRANSPORT", "")]
    return Options(
        dumps=listed("NVFUSER_DUMP", DUMPS),
        cuda_graph="cuda_graph" in listed("NVFUSER_ENABLE", ENABLES),
        rules_off=listed("NVFUSER_DISABLE", DISABLES).intersection(OPTIONAL_RULES),
        transport=next(iter(check_names("SHARDFUSE_TRANSPORT", transport, TRANSPORTS)), None),
        timeout=_seconds(environ.get("SHARDFUSE_TIMEOUT", "").strip() or "600"),
        cache_dir=_cache_dir(environ),
        compiler=_command(environ.get("CXX", "")),
    )


def is_first_rank(environ: Mapping[str, str] = os.environ) -> bool:
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    return next((environ[name] for name in names if name in environ), "0") == "0"


def check_names(flag: str, names: Iterable[str], valid: Sequence[str]) -> frozenset[str]:
    """Returns the names in lower case, without blanks; raises on one that is not valid."""
    given = frozenset(name.strip().lower() for name in names) - {""}
    for name in sorted(given.difference(valid)):
        near = difflib.get_close_matches(name, valid, n=1)
        guess = f" Did you mean {near[0]!r}?" if near else ""
        raise OptionError(f"{flag}: unknown name {name!r}.{guess} Use one of: {', '.join(valid)}")
    return given


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise OptionError(
            f"SHARDFUSE_TIMEOUT: {text!r} is not a time; give seconds, above 0 and up to 1000000"
        )
    return seconds


def _command(text: str) -> tuple[str, ...] | None:
    try:
        return tuple(shlex.split(text)) or None
    except ValueError as error:
        raise OptionError(f"CXX: cannot read {text!r} ({error}); close the quote") from error


def _cache_dir(environ: Mapping[str, str]) -> Path:
    if chosen := environ.get("SHARDFUSE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "shardfuse"
