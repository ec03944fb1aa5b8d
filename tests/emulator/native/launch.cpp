// The runtime's entry point, and the report that a launch leaves.
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "runtime.h"

namespace emulator {

static Report* report;

void fail(const void* site, const char* kind, const char* format, ...) {
  report->site = site;
  snprintf(report->kind, sizeof report->kind, "%s", kind);
  va_list values;
  va_start(values, format);
  vsnprintf(report->detail, sizeof report->detail, format, values);
  va_end(values);
  abandon_grid();
}

int print(const char* format, ...) {
  const size_t used = strlen(report->printed);
  va_list values;
  va_start(values, format);
  vsnprintf(report->printed + used, sizeof report->printed - used, format, values);
  va_end(values);
  return 0;
}

void trap() { fail(CALLER, "trap", "the kernel printed: %s", report->printed); }

// `empty_report` keeps an empty kind unless there is a finding.
extern "C" void emulator_launch(const Request* request, Report* empty_report) {
  report = empty_report;
  map_memory(*request);
  run_grid(*request);
  unmap_memory();
}

// -fsanitize=undefined calls these. Their arguments describe types and operands, and go unused.
#define FINDING(hook, kind, detail) \
  extern "C" void __ubsan_handle_##hook() { fail(CALLER, kind, detail); }
FINDING(add_overflow, "signed overflow", "in an addition")
FINDING(sub_overflow, "signed overflow", "in a subtraction")
FINDING(mul_overflow, "signed overflow", "in a multiplication")
FINDING(negate_overflow, "signed overflow", "in a negation")
FINDING(divrem_overflow, "invalid division", "by zero, or of the lowest integer by -1")
FINDING(out_of_bounds, "out-of-bounds access", "an index is outside its array's declared size")
FINDING(type_mismatch_v1, "misaligned access", "an address is not aligned for its type")

}  // namespace emulator
