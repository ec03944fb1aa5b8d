"""Runs this folder's tests on torch's CUDA build, with a stand-in for the CUDA runtime."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

HERE = Path(__file__).parent


def stand_in_source(headers):
    """The runtime's wheel lacks files that its headers include, so those are read as text."""
    types, functions, own = (
        path.read_text()
        for path in (
            headers / "driver_types.h",
            headers / "cuda_runtime_api.h",
            HERE / "runtime.cpp",
        )
    )
    fields = re.search(r"struct __device_builtin__ cudaDeviceProp\s*(\{.*?\});", types, re.S)[1]
    names = set(re.findall(r"cudaError_t CUDARTAPI (cuda\w+)\(", functions))
    others = (
        f'extern "C" int {name}() {{ return 0; }}' for name in names if f" {name}(" not in own
    )
    opening = [
        "#include <cuda.h>",
        "using cudaUUID_t = CUuuid;",
        f"struct cudaDeviceProp {fields};",
    ]
    return "\n".join([*opening, own, *others])


with tempfile.TemporaryDirectory() as folder:
    headers, library = Path(find_nvidia_header_directory("cudart")), Path(folder, "libcuda.so.1")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}", "-o", library]
    source = stand_in_source(headers)
    subprocess.run(["g++", "-x", "c++", "-", *flags], input=source, text=True, check=True)
    command = [sys.executable, "-m", "pytest", *sorted(HERE.glob("test_*.py")), *sys.argv[1:]]
    sys.exit(subprocess.run(command, env={**os.environ, "LD_PRELOAD": str(library)}).returncode)
