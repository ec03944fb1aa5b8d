// What a kernel and the emulator's runtime know of each other. It includes nothing, for speed.
#pragma once

typedef __SIZE_TYPE__ size_t;
struct uint3 { unsigned x, y, z; };

namespace emulator {

enum class Access { read, write, atomic };

void sync_block();
void sync_warp(unsigned mask);
unsigned long long shuffle(unsigned mask, unsigned long long bits, int source_lane);
int lane();

void check_atomic(const void* address, size_t bytes);
void* checked_copy(void* to, const void* from, size_t bytes);
void* checked_fill(void* to, int byte, size_t bytes);

int print(const char* format, ...);
[[noreturn]] void trap();

}  // namespace emulator
