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

# These are the same on every rank.
GLOBAL_DUMPS = (
    "python_definition",
    "fusion_ir_original",
    "fusion_ir_concretized",
    "transform_propagator",
    "fusion_ir",
    "fusion_ir_math",
    "pre_segmenter_logging",
    "fusion_ir_preseg",
    "segmented_fusion",
)
DUMPS = (
    *GLOBAL_DUMPS,
    "fusion_ir_presched",
    "segmenter_logging",
    "host_ir",
    "host_ir_lowering",
    "cuda_kernel",
    "cpu_kernel",
    "fusion_args",
    "launch_param",
    "communication",
    "recapture",
)
TRANSPORTS = ("nccl", "mpi", "gloo")

# The segmenter's rules that users may turn off.
OPTIONAL_RULES = ("stitch", "horizontal", "recompute")

# Those and the first three aside, these are nvFuser's internals, and change nothing here.
ENABLES = (
    "cuda_graph",
    "overlap",
    "verify",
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
    dump_ranks: tuple[range, ...]  # none means all
    dump_dir: Path | None
    cuda_graph: bool
    overlap: bool
    verify: bool
    rules_off: frozenset[str]
    transport: str | None
    link_gbits: float | None
    timeout: float
    cache_dir: Path
    compiler: tuple[str, ...] | None

    def switched(self, names: Collection[str]) -> "Options":
        """With what one call enables or disables."""
        rules_off = self.rules_off.union(set(names).intersection(OPTIONAL_RULES))
        cuda_graph, overlap = self.cuda_graph or "cuda_graph" in names, "overlap" in names
        return replace(
            self, cuda_graph=cuda_graph, overlap=self.overlap or overlap, rules_off=rules_off
        )


def read_options(environ: Mapping[str, str] = os.environ) -> Options:
    def listed(flag: str, valid: Sequence[str]) -> frozenset[str]:
        if not (text := environ.get(flag)):
            return frozenset()
        without_arguments = re.sub(r"\([^()]*\)", "", text)
        return check_names(flag, re.split(r"[,\s]+", without_arguments), valid)

    transport = [environ.get("SHARDFUSE_TRANSPORT", "")]
    return Options(
        dumps=listed("NVFUSER_DUMP", DUMPS),
        dump_ranks=_ranks(environ.get("SHARDFUSE_DUMP_RANKS", "")),
        dump_dir=_folder(environ.get("SHARDFUSE_DUMP_DIR")),
        cuda_graph="cuda_graph" in (enabled := listed("NVFUSER_ENABLE", ENABLES)),
        overlap="overlap" in enabled,
        verify="verify" in enabled,
        rules_off=listed("NVFUSER_DISABLE", DISABLES).intersection(OPTIONAL_RULES),
        transport=next(iter(check_names("SHARDFUSE_TRANSPORT", transport, TRANSPORTS)), None),
        link_gbits=_positive(environ, "SHARDFUSE_LINK_GBITS", "a rate; give Gbit/s"),
        timeout=_positive(environ, "SHARDFUSE_TIMEOUT", "a time; give seconds") or 600.0,
        cache_dir=_cache_dir(environ),
        compiler=_command(environ.get("CXX", "")),
    )


def shows_progress(is_terminal: bool, environ: Mapping[str, str] = os.environ) -> bool:
    """It is asked before ranks connect, so it reads the launchers' variables itself."""
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    is_first = next((environ[name] for name in names if name in environ), "0") == "0"
    return is_first and environ.get("SHARDFUSE_PROGRESS", str(int(is_terminal))) == "1"


def check_names(flag: str, names: Iterable[str], valid: Sequence[str]) -> frozenset[str]:
    """Returns the names in lower case, without blanks; raises on one that is not valid."""
    given = frozenset(name.strip().lower() for name in names) - {""}
    for name in sorted(given.difference(valid)):
        near = difflib.get_close_matches(name, valid, n=1)
        guess = f" Did you mean {near[0]!r}?" if near else ""
        raise OptionError(f"{flag}: unknown name {name!r}.{guess} Use one of: {', '.join(valid)}")
    return given


def _positive(environ: Mapping[str, str], flag: str, wanted: str) -> float | None:
    if not (text := environ.get(flag, "").strip()):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e6:
        raise OptionError(f"{flag}: {text!r} is not {wanted}, above 0 and up to 1000000")
    return number


def _ranks(text: str) -> tuple[range, ...]:
    spans = []
    for item in text.replace(",", " ").split() if text.strip().lower() != "all" else ():
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise OptionError(
                f"SHARDFUSE_DUMP_RANKS: cannot read {item!r}; give ranks such as 0,2-3, or all"
            )
        spans.append(span)
    return tuple(spans)


def _folder(text: str | None) -> Path | None:
    return Path(text).expanduser().absolute() if text else None


def _command(text: str) -> tuple[str, ...] | None:
    try:
        return tuple(shlex.split(text)) or None
    except ValueError as error:
        raise OptionError(f"CXX: cannot read {text!r} ({error}); close the quote") from error


def _cache_dir(environ: Mapping[str, str]) -> Path:
    if chosen := _folder(environ.get("SHARDFUSE_CACHE_DIR")):
        return chosen
    return Path(environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "shardfuse"
