"""Kernels with one fault each. `@` in a body marks where the faulty and the right text differ."""

from dataclasses import dataclass

import torch

THREADS = 64
DYNAMIC_BYTES = THREADS * 4
INPUT = torch.arange(float(THREADS))


@dataclass(frozen=True)
class Planted:
    kind: str
    body: str
    wrong: str
    right: str
    expected: torch.Tensor  # from the right text
    blocks: int = 1

    def source(self, text):
        return f"""
extern "C" __global__ void planted(const float* __restrict__ in, float* __restrict__ out) {{
  __shared__ float before[{THREADS}];
  __shared__ __align__(16) float tile[{THREADS}];
  __shared__ float after[{THREADS}];
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  float* const dynamic = (float*)dynamic_shared;
  const int t = threadIdx.x;
  before[t] = after[t] = 0;
  {self.body.replace("@", text)}
}}"""


def _from(source):
    return INPUT[source(torch.arange(THREADS))]


def _first(value):
    return torch.where(INPUT == 0, value, 0.0)


_SHARED_RACE, _GLOBAL_RACE = "race in shared memory", "race in global memory"
_OUT_OF_BOUNDS, _MISALIGNED = "out-of-bounds access", "misaligned access"
_SYNC, _REVERSED, _SWAPPED = "__syncthreads();", INPUT.flip(0), _from(lambda t: t ^ 1)

# fmt: off
PLANTED = {
    "no barrier after a write": Planted(
        _SHARED_RACE, "tile[t] = in[t]; @ out[t] = tile[63 - t];", "", _SYNC, _REVERSED),
    "no barrier before reuse": Planted(
        _SHARED_RACE, "tile[t] = in[t]; __syncthreads(); out[t] = tile[t / 2]; @ tile[t] = 0;",
        "", _SYNC, _from(lambda t: t // 2)),
    "no barrier before a lone write": Planted(
        _SHARED_RACE,
        "tile[t] = in[t]; __syncthreads(); out[t] = tile[0]; @ if (t == 63) tile[0] = 1;",
        "__syncwarp();", _SYNC, INPUT * 0),
    "no barrier in dynamic shared memory": Planted(
        _SHARED_RACE, "dynamic[t] = in[t]; @ out[t] = dynamic[63 - t];", "", _SYNC, _REVERSED),
    "lanes taken to run in lockstep": Planted(
        _SHARED_RACE, "tile[t] = in[t]; @ out[t] = tile[t ^ 1];", "", "__syncwarp();", _SWAPPED),
    "a shuffle taken for a barrier": Planted(
        _SHARED_RACE, "tile[t] = in[t]; @ out[t] = tile[t ^ 1];",
        "__shfl_sync(~0u, t, 0);", "__syncwarp();", _SWAPPED),
    "a warp's barrier between warps": Planted(
        _SHARED_RACE, "tile[t] = in[t]; @ out[t] = tile[63 - t];", "__syncwarp();", _SYNC,
        _REVERSED),
    "a warp's barrier over the wrong lanes": Planted(
        _SHARED_RACE, "tile[t] = in[t]; __syncwarp(@); out[t] = tile[t ^ 1];",
        "0x55555555u << t % 2", "3u << (t & 30)", _SWAPPED),
    "a narrow write under a wide read": Planted(
        _SHARED_RACE,
        "tile[t] = in[t]; __syncthreads(); const float4 v = ((float4*)tile)[t / 4]; @"
        "if (t == 63) ((char*)tile)[5] = 0; out[t] = v.x;",
        "", _SYNC, _from(lambda t: t & ~3)),
    "a sum without atomics": Planted(
        _GLOBAL_RACE, "@;", "*out += in[t]", "atomicAdd(out, in[t])", _first(INPUT.sum())),
    "a plain write among atomics": Planted(
        _GLOBAL_RACE, "if (t == 0) *out = 1; @ atomicAdd(out, 1.0f);", "", _SYNC, _first(65.0)),
    "blocks that write one place": Planted(
        _GLOBAL_RACE, "if (@) out[t] = in[t];", "true", "blockIdx.x == t % 2", INPUT, blocks=2),
    "a block that overwrites what an earlier one read": Planted(
        _GLOBAL_RACE, "const float old = out[@]; __syncthreads();"
        "if (blockIdx.x == 1 && t == 0) out[1] = old + 1;",
        "1", "blockIdx.x", (INPUT == 1).float(), blocks=2),
    "a barrier that some threads skip": Planted(
        "divergent barrier", "if (@) __syncthreads(); out[t] = in[t];", "t < 32", "t < 64", INPUT),
    "a barrier in each branch": Planted(
        "divergent barrier",
        "if (@) { __syncthreads(); out[t] = in[t]; } else { __syncthreads(); }",
        "t % 2", "blockIdx.x == 0", INPUT),
    "a warp's barrier that some lanes skip": Planted(
        "divergent barrier", "if (t % 32 < 16) __syncwarp(@); __syncthreads(); out[t] = in[t];",
        "~0u", "0xffffu", INPUT),
    "a shuffle that some lanes skip": Planted(
        "divergent shuffle",
        "float v = in[t ^ 1]; if (t < 16) v = __shfl_xor_sync(@, in[t], 1); __syncthreads();"
        "out[t] = v;", "~0u", "0xffffu", _SWAPPED),
    "a shuffle in each branch": Planted(
        "divergent shuffle",
        "if (@) out[t] = __shfl_xor_sync(~0u, in[t], 1);"
        "else out[t] = __shfl_xor_sync(~0u, in[t], 1);", "t % 2", "t / 32", _SWAPPED),
    "a shuffle from a lane that has exited": Planted(
        "divergent shuffle", "if (t == @) return; out[t] = __shfl_sync(~0u, in[t], 0);",
        "32", "31", _from(lambda t: t & 32)),
    "a read past the end": Planted(
        _OUT_OF_BOUNDS, "out[t] = in[@ - t];", "64", "63", _REVERSED),
    "a write before the start": Planted(
        _OUT_OF_BOUNDS, "out[@ - t] = in[t];", "62", "63", _REVERSED),
    "a wild address": Planted(
        _OUT_OF_BOUNDS, "out[t] = in[(long long)t << @];", "40", "0", INPUT),
    "a memcpy past the end": Planted(
        _OUT_OF_BOUNDS, "if (t == 0) memcpy(out, in, @);", "257", "256", INPUT),
    "a vector returned past the end": Planted(
        _OUT_OF_BOUNDS, "auto zeros = [] { return make_float4(0, 0, 0, 0); };"
        "if (t < @) ((float4*)out)[t] = zeros();", "17", "16", INPUT * 0),
    "an index past a static array": Planted(
        _OUT_OF_BOUNDS, "tile[t + @] = in[t]; out[t] = in[t];", "1", "0", INPUT),
    "a pointer past a static array": Planted(
        _OUT_OF_BOUNDS, "float* volatile p = tile; p[t + @] = in[t]; out[t] = in[t];",
        "1", "0", INPUT),
    "a pointer before a static array": Planted(
        _OUT_OF_BOUNDS, "float* volatile p = tile; p[t - @] = in[t]; out[t] = in[t];",
        "1", "0", INPUT),
    "an index past dynamic shared memory": Planted(
        _OUT_OF_BOUNDS, "dynamic[t + @] = in[t]; out[t] = in[t];", "1", "0", INPUT),
    "an index past a local array": Planted(
        _OUT_OF_BOUNDS, "float own[4]; own[t % @] = in[t]; out[t] = own[t % 4];", "5", "4", INPUT),
    "a slot that nobody wrote": Planted(
        "unwritten shared memory",
        "if (t < @) tile[t] = in[t]; __syncthreads(); out[t] = tile[63 - t];",
        "63", "64", _REVERSED),
    "a slot that only an earlier block wrote": Planted(
        "unwritten shared memory",
        "if (@) dynamic[t] = in[t]; if (blockIdx.x == 1) out[t] = dynamic[t];",
        "blockIdx.x == 0", "true", INPUT, blocks=2),
    "a misaligned global vector": Planted(
        _MISALIGNED, "if (t < 15) { const uint4 v = *(const uint4*)(in + 4 * t + @);"
        "((uint4*)out)[t] = v; }", "2", "0", INPUT * (INPUT < 60)),
    "a misaligned shared vector": Planted(
        _MISALIGNED, "if (t == 0) *(uint2*)&tile[@] = make_uint2(0, 0); out[t] = in[t];",
        "1", "2", INPUT),
    "a 32-bit product": Planted(
        "signed overflow", "const @ far = t * (@)(1 << 26); out[t] = in[far >> 26];",
        "int", "long long", INPUT),
    "a 32-bit sum": Planted(
        "signed overflow", "const @ far = t + (@)0x7ffffff0; out[t] = in[far & 15];",
        "int", "long long", _from(lambda t: t & 15)),
    "a division by zero": Planted(
        "invalid division", "out[t] = in[t / @];", "(int)blockIdx.x", "(int)gridDim.x", INPUT),
    "a loop that never ends": Planted(
        "endless loop", "for (unsigned n = 0; n != 5; n += @) {} out[t] = in[t];", "2", "1", INPUT),
    "a trap": Planted(
        "trap", "if (t == @) __trap(); out[t] = in[t];", "63", "64", INPUT),
}
# fmt: on
