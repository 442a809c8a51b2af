// What lanes.cpp and memory.cpp share. host.py mirrors `Extent`, and `Launch` as `HostLaunch`.
#pragma once

#include <stdint.h>

#include "include/lanes.h"

namespace simulated {

constexpr int MOST_THREADS = 1024, MOST_ARGUMENTS = 256, MOST_LDS = 160 << 10, NO_THREAD = -1;

struct Extent { uint64_t start, end, stored; };

enum Outcome : uint64_t { FINISHED, LOADED_OUTSIDE, STORED_OUTSIDE, FAILED, UNSUPPORTED };

struct Launch {
  uint64_t grid[3], block[3], lanes, dynamic_bytes;
  const uint64_t* arguments;
  uint64_t argument_count;
  Extent* tensors;
  uint64_t tensor_count;
  // The rest is filled in.
  uint64_t bytes_loaded, bytes_stored;
  Outcome outcome;
  uint64_t address, address_bytes, failed_block[3];
  char message[512];
};

extern Launch* launch;
// The one that is running.
extern int thread;

[[noreturn]] void stop(Outcome outcome, const char* format, ...);

// Accesses on either side of a meeting are ordered, and so cannot race.
void block_met();
void wave_met(int wave);

void watch_memory(const char* stacks, uint64_t bytes);
void fresh_lds();

}  // namespace simulated
