"""Runs CUDA source, unchanged, on the CPU, and checks what it does.

    emulator = Emulator(Gpu(multiprocessors=2))
    outputs = Executor(fusion, choose_backend=emulator.backend).run(cpu_tensors)
    assert emulator.launches[0].traffic_of(cpu_tensors[0]).reads == {16: 1024}

g++ compiles a kernel behind native/shim.h with its sanitizers on, and the runtime in native/
supplies their hooks. Each thread is a fiber. A fault raises a `Finding` of one of these kinds:

    race in shared memory    out-of-bounds access       signed overflow     invalid launch
    race in global memory    misaligned access          invalid division    wrong argument count
    divergent barrier        unwritten shared memory    endless loop        wrong argument width
    divergent shuffle        dangling pointer           trap                wrong argument type

A missing barrier shows as a race. `driver` runs the same checks below real NVRTC and CuPy.

Not modelled:
- NVIDIA's compiler, inline PTX (`__CUDA_ARCH__` is undefined), registers, caches and speed.
  Traffic is what the source asks for; a copy whose type promises no alignment counts byte by byte.
- The device's arithmetic: math functions are the C library's, nothing is fused, and a float that
  does not fit an integer converts as on the host. Unsigned indices wrap unreported.
- Concurrency between launches or blocks. Each runs to its end, in order; a stream is only
  recorded. Fences, flags and waits between blocks give no order, and show as races.
- Reads of unwritten global memory or local variables, and an access that leaves its own buffer,
  or its view of one, but lands in the storage of one of the launch's arguments.
- Too little declared alignment on a static shared array: each starts on a 64 KB boundary.
- Pointers inside structs, `__device__` variables, recursion, warp votes, atomics other than
  atomicAdd, clusters, asynchronous copies and tensor cores.

It is stricter than a GPU in that all threads of a block must reach the same __syncthreads, a
shuffle's lanes must meet at one call and read a lane that is there, and writes of one value race.

It needs Linux, g++ 11 or later and binutils. Nothing in it is specific to a processor, but it has
run only on x86-64.
"""

from tests.emulator.emulator import Emulator, Stream
from tests.emulator.records import Finding, Launch, Traffic

__all__ = ["Emulator", "Finding", "Launch", "Stream", "Traffic"]
