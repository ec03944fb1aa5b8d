// What the parts of the runtime share. One launch runs at a time, so its state is global.
#pragma once

#include <cstdint>

#include "interface.h"

// Where in the kernel the running hook was called from.
#define CALLER __builtin_return_address(0)

namespace emulator {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr int kWidths = 5;  // 1, 2, 4, 8 and 16 bytes

// These three are mirrored in abi.py.
struct Span {
  uintptr_t base;
  size_t bytes;
  uint64_t reads[kWidths], writes[kWidths];
};

struct Report {
  const void* site;
  char kind[64], detail[512], printed[4096];
};

struct Request {
  void (*entry)(void**);
  void** arguments;
  uint3 grid, block;
  Span* buffers;
  size_t buffer_count;
  Span* shared_arrays;
  size_t shared_array_count;
  size_t dynamic_shared_bytes;
  uint64_t step_limit;
};

// Time advances at every synchronization, and tells which accesses those put in order.
struct Clock {
  uint32_t now, block_start, last_barrier;
  // A thread comes after whatever a lane of its warp did before this time.
  uint32_t heard_from[kMaxThreads][kWarp];
};

// threads.cpp
extern Clock clock;
extern int running_thread;
extern uintptr_t running_stack;
constexpr size_t kStackBytes = 256 * 1024;
void run_grid(const Request& request);
[[noreturn]] void abandon_grid();

// memory.cpp
void map_memory(const Request& request);
void unmap_memory();
void check_shared_reads();

// launch.cpp
[[noreturn]] void fail(const void* site, const char* kind, const char* format, ...)
    __attribute__((format(printf, 3, 4)));

}  // namespace emulator
