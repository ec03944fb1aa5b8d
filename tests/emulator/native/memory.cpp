// Checks and counts each access before it happens. -fsanitize=thread makes the calls.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "history.h"

// Larger than any GPU's, so that an overrun stays inside.
alignas(16) thread_local unsigned char dynamic_shared[512 * 1024];

namespace emulator {
namespace {

struct Region {
  uintptr_t base;
  size_t bytes;
  Span* span;
  const char* name;
  bool is_global;
  History history;

  size_t distance(uintptr_t address) const {
    return address < base ? base - address : address - std::min(address, base + bytes);
  }
};

std::vector<Region> regions;
Span dynamic_span;

// Reported only at the next barrier: if another thread writes first, the fault is a race.
struct {
  const void* site;
  const Region* region;
  size_t offset;
  int thread;
} unwritten_read;

const char* const kAccessNames[] = {"a read", "a write", "an atomic update"};

[[noreturn]] void fail_access(const void* site, const char* kind, const Region& region,
                              uintptr_t address, size_t bytes, Access access,
                              const char* remark = "") {
  fail(site, kind, "%s of %zu bytes by thread %d, at offset %ld of %s of %zu bytes%s",
       kAccessNames[(int)access], bytes, running_thread, (long)(address - region.base),
       region.name, region.bytes, remark);
}

Region& region_of(const void* site, uintptr_t address, size_t bytes, Access access) {
  for (Region& region : regions) {
    const size_t offset = address - region.base;
    if (offset < region.bytes && bytes <= region.bytes - offset) return region;
  }
  const Region& nearest = *std::min_element(regions.begin(), regions.end(), [&](auto& a, auto& b) {
    return a.distance(address) < b.distance(address);
  });
  fail_access(site, "out-of-bounds access", nearest, address, bytes, access);
}

void check_nonlocal(const void* site, uintptr_t address, int log_bytes, Access access) {
  const size_t bytes = 1 << log_bytes;
  Region& region = region_of(site, address, bytes, access);
  if (address % bytes) fail_access(site, "misaligned access", region, address, bytes, access);
  region.span->reads[log_bytes] += access != Access::write;
  region.span->writes[log_bytes] += access != Access::read;
  for (Cell& cell : region.history.cells(address, log_bytes)) {
    for (const Access earlier : {Access::write, Access::read, Access::atomic}) {
      if (earlier == access && access != Access::write) continue;
      if (const char* rival = cell[earlier].rival(region.is_global)) {
        const char* kind = region.is_global ? "race in global memory" : "race in shared memory";
        char remark[100];
        snprintf(remark, sizeof remark, "; no barrier parts it from %s by %s",
                 kAccessNames[(int)earlier], rival);
        fail_access(site, kind, region, address, bytes, access, remark);
      }
    }
    const bool is_set = region.is_global || cell[Access::write].in_this_block();
    if (!is_set && access != Access::write && !unwritten_read.site) {
      unwritten_read = {site, &region, address - region.base, running_thread};
    }
    cell[access].add_running_thread();
  }
}

inline bool is_local(const void* address, size_t bytes) {
  const size_t offset = (uintptr_t)address - running_stack;
  return offset < kStackBytes && bytes <= kStackBytes - offset;
}

inline void check(const void* site, const void* address, int log_bytes, Access access) {
  if (!is_local(address, 1 << log_bytes)) {
    check_nonlocal(site, (uintptr_t)address, log_bytes, access);
  }
}

// Where the type promises no alignment, a GPU may have to move single bytes.
inline void check_bytes(const void* site, const void* address, size_t bytes, Access access) {
  if (is_local(address, bytes)) return;
  for (size_t n = 0; n < bytes; ++n) check_nonlocal(site, (uintptr_t)address + n, 0, access);
}

void map_span(Span& span, const char* name, bool is_global) {
  regions.push_back({span.base, span.bytes, &span, name, is_global, {span.base, span.bytes}});
}

}  // namespace

void map_memory(const Request& request) {
  for (size_t n = 0; n < request.buffer_count; ++n) {
    map_span(request.buffers[n], "a global buffer", true);
  }
  for (size_t n = 0; n < request.shared_array_count; ++n) {
    map_span(request.shared_arrays[n], "a static shared array", false);
  }
  dynamic_span = {(uintptr_t)dynamic_shared, request.dynamic_shared_bytes};
  map_span(dynamic_span, "dynamic shared memory", false);
  unwritten_read = {};
}

void unmap_memory() { regions.clear(); }

void check_shared_reads() {
  if (const auto [site, region, offset, thread] = unwritten_read; site) {
    fail(site, "unwritten shared memory", "thread %d reads offset %zu of %s", thread, offset,
         region->name);
  }
}

void check_atomic(const void* address, size_t bytes) {
  check_nonlocal(CALLER, (uintptr_t)address, __builtin_ctz(bytes), Access::atomic);
}

void* checked_copy(void* to, const void* from, size_t bytes) {
  check_bytes(CALLER, from, bytes, Access::read);
  check_bytes(CALLER, to, bytes, Access::write);
  return memmove(to, from, bytes);
}

void* checked_fill(void* to, int byte, size_t bytes) {
  check_bytes(CALLER, to, bytes, Access::write);
  return memset(to, byte, bytes);
}

#define HOOK(access, bytes)                                        \
  void __tsan_##access##bytes(const void* address) {               \
    check(CALLER, address, __builtin_ctz(bytes), Access::access);  \
  }
#define HOOKS(access)                                                                  \
  HOOK(access, 1) HOOK(access, 2) HOOK(access, 4) HOOK(access, 8) HOOK(access, 16)     \
  void __tsan_##access##_range(const void* address, size_t bytes) {                    \
    check_bytes(CALLER, address, bytes, Access::access);                               \
  }
extern "C" {
HOOKS(read) HOOKS(write)
void __tsan_init() {}
}

}  // namespace emulator
