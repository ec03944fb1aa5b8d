// Who has touched each byte of a buffer, and whether that is ordered before the running thread.
// Races are found from the order that barriers give, never from the order that fibers ran in.
#pragma once

#include <memory>
#include <vector>

#include "runtime.h"

namespace emulator {

// The threads that made one kind of access to a cell, less those known to precede the others.
struct Visitors {
  uint32_t time;  // of the latest; 0 if there is none
  uint32_t lanes;
  uint8_t warp;
  bool other_warps, other_blocks;

  bool in_this_block() const { return time >= clock.block_start; }

  // Who of them nothing orders before the running thread; null if nobody.
  const char* rival(bool across_blocks) const {
    if (across_blocks && time && (other_blocks || !in_this_block())) return "another block";
    if (time < clock.last_barrier) return nullptr;
    if (other_warps || warp != running_thread / kWarp) return "another warp";
    return unordered_lanes() ? "another lane of its warp" : nullptr;
  }

  void add_running_thread() {
    const int own_warp = running_thread / kWarp;
    other_blocks |= time && !in_this_block();
    if (time < clock.last_barrier) {
      lanes = other_warps = 0;
    } else if (warp != own_warp) {
      other_warps = true;
    } else if (time != clock.now) {
      lanes = unordered_lanes();
    }
    time = clock.now;
    warp = own_warp;
    lanes |= 1u << running_thread % kWarp;
  }

  uint32_t unordered_lanes() const {
    uint32_t unordered = lanes & ~(1u << running_thread % kWarp);
    for (uint32_t rest = unordered; rest; rest &= rest - 1) {
      const int lane = __builtin_ctz(rest);
      if (time < clock.heard_from[running_thread][lane]) unordered &= ~(1u << lane);
    }
    return unordered;
  }
};

struct Cell {
  Visitors visitors[3];
  Visitors& operator[](Access access) { return visitors[(int)access]; }
};

struct Cells {
  Cell *first, *last;
  Cell* begin() const { return first; }
  Cell* end() const { return last; }
};

// Pages are made on first touch, and a page's cells are as wide as its narrowest access, so that
// the cost follows the number of accesses and not the size of the buffer.
class History {
 public:
  History(uintptr_t base, size_t bytes)
      : first_page_(base / kPageBytes), pages_(bytes / kPageBytes + 2) {}

  // `address` is a multiple of the access's size, so the access lies within one page.
  Cells cells(uintptr_t address, int log_bytes) {
    std::unique_ptr<Page>& page = pages_[address / kPageBytes - first_page_];
    if (!page) page.reset(new Page{log_bytes, std::vector<Cell>(kPageBytes >> log_bytes)});
    if (log_bytes < page->log_cell_bytes) page->refine(log_bytes);
    Cell* const first = &page->cells[address % kPageBytes >> page->log_cell_bytes];
    return {first, first + (1 << (log_bytes - page->log_cell_bytes))};
  }

 private:
  static constexpr size_t kPageBytes = 4096;

  struct Page {
    int log_cell_bytes;
    std::vector<Cell> cells;

    void refine(int log_bytes) {
      std::vector<Cell> finer(kPageBytes >> log_bytes);
      for (size_t n = 0; n < finer.size(); ++n) finer[n] = cells[n >> (log_cell_bytes - log_bytes)];
      *this = {log_bytes, std::move(finer)};
    }
  };

  uintptr_t first_page_;
  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace emulator
