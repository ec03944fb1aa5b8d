// Runs a grid: one block after another, each thread a fiber that yields when it must wait.
// Fibers start with ucontext, and then switch with _longjmp, which makes no system call.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>

#include "runtime.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Clock clock;
int running_thread;
uintptr_t running_stack;

namespace {

enum class State { ready, at_barrier, at_sync_warp, at_shuffle, exited };

struct Thread {
  State state;
  uint3 index;
  const void* site;  // where it waits
  unsigned mask;
  int source_lane;
  unsigned long long sent, received;
  bool has_fiber;
  jmp_buf fiber;
};

const Request* request;
Thread threads[kMaxThreads];
int thread_count;
uint64_t steps_left;
jmp_buf scheduler, abandoned;

// The odd stride keeps the tops of the stacks out of each other's cache sets.
constexpr size_t kStackStride = kStackBytes + 576;
char* const stacks = [] {
  const size_t bytes = kMaxThreads * kStackStride;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  madvise(memory, bytes, MADV_NOHUGEPAGE);
  return (char*)memory;
}();

void yield(State state, const void* site) {
  Thread& thread = threads[running_thread];
  thread.state = state;
  thread.site = site;
  if (!_setjmp(thread.fiber)) _longjmp(scheduler, 1);
}

void serve_every_block() {
  for (;;) {
    request->entry(request->arguments);
    yield(State::exited, nullptr);
  }
}

void resume(int number) {
  Thread& thread = threads[number];
  running_thread = number;
  running_stack = (uintptr_t)(stacks + number * kStackStride);
  threadIdx = thread.index;
  if (_setjmp(scheduler)) return;
  if (thread.has_fiber) _longjmp(thread.fiber, 1);
  thread.has_fiber = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = (void*)running_stack;
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, serve_every_block, 0);
  setcontext(&start);
}

const char* divergence(const Thread& thread) {
  return thread.state == State::at_shuffle ? "divergent shuffle" : "divergent barrier";
}

// The lanes that `waiter` names, if all have come. As on a GPU, none waits for an exited lane.
unsigned arrived_lanes(const Thread* warp, int lanes, const Thread& waiter) {
  unsigned arrived = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    const Thread& other = warp[lane];
    if (!(waiter.mask >> lane & 1) || other.state == State::exited) continue;
    if (other.state != waiter.state || other.mask != waiter.mask) return 0;
    if (waiter.state == State::at_shuffle && other.site != waiter.site) return 0;
    arrived |= 1u << lane;
  }
  return arrived;
}

// CUDA does not promise that a shuffle orders memory, so it leaves the clock alone.
void exchange(int first, unsigned lanes) {
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    const int number = first + __builtin_ctz(rest);
    Thread& thread = threads[number];
    if (!(lanes >> thread.source_lane & 1)) {
      fail(thread.site, "divergent shuffle", "thread %d reads lane %d, which takes no part", number,
           thread.source_lane);
    }
    thread.received = threads[first + thread.source_lane].sent;
  }
}

void order_lanes(int first, unsigned lanes) {
  uint32_t heard[kWarp] = {};
  ++clock.now;
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    const int lane = __builtin_ctz(rest);
    for (int other = 0; other < kWarp; ++other) {
      heard[other] = std::max(heard[other], clock.heard_from[first + lane][other]);
    }
    heard[lane] = clock.now;
  }
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    memcpy(clock.heard_from[first + __builtin_ctz(rest)], heard, sizeof heard);
  }
}

bool waits_in_warp(const Thread& thread) {
  return thread.state == State::at_shuffle || thread.state == State::at_sync_warp;
}

// Runs a warp until each lane has exited or is at a barrier of the block.
void run_warp(int first) {
  Thread* const warp = threads + first;
  const int lanes = std::min(kWarp, thread_count - first);
  for (bool released = true; released;) {
    for (int lane = 0; lane < lanes; ++lane) {
      if (warp[lane].state == State::ready) resume(first + lane);
    }
    released = false;
    for (int lane = 0; lane < lanes; ++lane) {
      if (!waits_in_warp(warp[lane])) continue;
      const unsigned arrived = arrived_lanes(warp, lanes, warp[lane]);
      if (!(arrived >> lane & 1)) continue;
      (warp[lane].state == State::at_shuffle ? exchange : order_lanes)(first, arrived);
      for (unsigned rest = arrived; rest; rest &= rest - 1) {
        warp[__builtin_ctz(rest)].state = State::ready;
      }
      released = true;
    }
  }
  const Thread* const stuck = std::find_if(warp, warp + lanes, waits_in_warp);
  if (stuck != warp + lanes) {
    fail(stuck->site, divergence(*stuck), "the lanes that meet thread %d are not its mask, %#x",
         int(stuck - threads), stuck->mask);
  }
}

void run_block() {
  Thread* const end = threads + thread_count;
  steps_left = request->step_limit;
  clock.block_start = clock.now + 1;
  for (;;) {
    clock.last_barrier = ++clock.now;
    for (Thread* thread = threads; thread != end; ++thread) thread->state = State::ready;
    for (int first = 0; first < thread_count; first += kWarp) run_warp(first);
    const Thread* const waiter = std::find_if(threads, end, [](auto& t) { return t.site; });
    for (const Thread* other = threads; waiter != end && other != end; ++other) {
      if (other->site == waiter->site) continue;
      fail(waiter->site, "divergent barrier", "thread %d waits here, but thread %d %s",
           int(waiter - threads), int(other - threads), other->site ? "at another" : "has exited");
    }
    check_shared_reads();
    if (waiter == end) return;
  }
}

}  // namespace

void run_grid(const Request& launch) {
  request = &launch;
  gridDim = launch.grid;
  blockDim = launch.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  clock.now = 0;
  memset(clock.heard_from, 0, thread_count * sizeof clock.heard_from[0]);
  for (int n = 0; n < thread_count; ++n) {
    threads[n].index = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
    threads[n].has_fiber = false;
  }
  if (_setjmp(abandoned)) return;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
    }
  }
}

void abandon_grid() { _longjmp(abandoned, 1); }

int lane() { return running_thread % kWarp; }

void sync_block() { yield(State::at_barrier, CALLER); }

void sync_warp(unsigned mask) {
  threads[running_thread].mask = mask;
  yield(State::at_sync_warp, CALLER);
}

unsigned long long shuffle(unsigned mask, unsigned long long bits, int source_lane) {
  Thread& thread = threads[running_thread];
  thread.mask = mask;
  thread.sent = bits;
  thread.source_lane = source_lane & (kWarp - 1);
  yield(State::at_shuffle, CALLER);
  return thread.received;
}

// -fsanitize-coverage calls this in every basic block, outside launches too.
extern "C" void __sanitizer_cov_trace_pc() {
  const bool in_fiber = (uintptr_t)__builtin_frame_address(0) - running_stack < kStackBytes;
  if (in_fiber && --steps_left == 0) {
    fail(CALLER, "endless loop", "thread %d is still running after its block's %lu steps",
         running_thread, request->step_limit);
  }
}

}  // namespace emulator
