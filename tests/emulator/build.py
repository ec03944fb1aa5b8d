"""Builds the runtime once, and each kernel against it, into the disk cache."""

import re
import subprocess
from functools import cache
from pathlib import Path

from shardfuse.errors import CompileError
from shardfuse.options import read_options
from shardfuse.runtime.kernels.disk_cache import cached_file

NATIVE = Path(__file__).parent / "native"
KERNEL_FILE = "kernel.cu"

_LIBRARY_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-plt")
# A fortified longjmp refuses to change stacks.
_RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition", "-Wl,-Bsymbolic")
_KERNEL_FLAGS = (
    # Higher levels split vector accesses, and merge or copy the calls that identify barriers.
    *("-Og", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-gdwarf-4", "-g1"),  # for a finding's lines; addr2line misreads DWARF 5's file names
    # The runtime defines the sanitizers' hooks; -nostdlib keeps their own libraries out.
    "-fsanitize=thread,alignment,bounds-strict,signed-integer-overflow,integer-divide-by-zero",
    *("-fsanitize-coverage=trace-pc", "--param=tsan-instrument-func-entry-exit=0", "-nostdlib"),
    *("-fvisibility=hidden", "-fno-extern-tls-init", "-fno-stack-protector", "-Wl,-z,defs"),
    *("-Werror=return-type", "-Werror=stack-usage=131072", "-Wno-attributes"),
)


def run_tool(*command, stdin=""):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(f"{command[0]} failed in the emulator:\n{done.stderr[-4000:]}")
    return done.stdout


def build_library(text, *flags):
    """Compiles C++ that may include the files in native/."""
    command = ("g++", *_LIBRARY_FLAGS, "-x", "c++", "-", "-x", "none", *flags)

    def build(path):
        run_tool(*command, f"-I{NATIVE}", "-o", path, stdin=text)

    folder = read_options().cache_dir / "emulator"
    return cached_file(folder, [text, *command, *_toolchain()], ".so", build)


@cache
def runtime_path():
    parts = (f'#include "{name}.cpp"\n' for name in ("launch", "threads", "memory"))
    return build_library("".join(parts), *_RUNTIME_FLAGS)


def build_kernel(text):
    """`text` is CUDA source with one __global__ function."""
    entry, bounds = find_entry(text)
    lines = [
        '#include "shim.h"',
        f'#line 1 "{KERNEL_FILE}"',
        text,
        f"EMULATOR_EXPORT({entry}, {bounds})",
    ]
    return build_library(
        "\n".join(lines), *_KERNEL_FLAGS, str(runtime_path()), "-lm", "-lc", "-lgcc"
    )


def find_entry(text):
    """The kernel's name, and the arguments of its __launch_bounds__."""
    code = re.sub(r"//.*", "", text)
    bounds = r"(?:__launch_bounds__\s*\(([^{};]*?)\)\s*)?"
    found = re.findall(rf"{bounds}__global__\s+{bounds}void\s+{bounds}(\w+)\s*\(", code)
    if len(found) != 1:
        raise CompileError(f"the emulator needs one __global__ function, and found {len(found)}")
    *placings, entry = found[0]
    return entry, "".join(placings)


@cache
def _toolchain():
    sources = (path.read_text() for path in sorted(NATIVE.iterdir()))
    return (run_tool("g++", "-dumpmachine"), run_tool("g++", "--version"), *sources)
