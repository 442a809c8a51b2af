// What the simulator's files share. records.py mirrors `Extent`, `Site`, `Spot` and `Launch`.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include "include/lanes.h"

namespace simulated {

constexpr int MOST_THREADS = 1024, MOST_ARGUMENTS = 256, MOST_LDS = 160 << 10, NO_THREAD = -1;
constexpr uint64_t STACK_BYTES = 256 << 10;
constexpr int64_t PIECE_BYTES = 4096;

// A tensor. Laid out by `position`, those that overlap in the caller's memory overlap alike.
struct Extent {
  uint64_t start, end, position;
  uint64_t watched, watched_at_first, stored;
};

// A poll is a volatile or atomic load, as of a flag.
enum Kind { LOAD, STORE, ATOMIC, POLL };

// Who made an access, and with which instruction of this library.
struct Site { uint64_t code, block, thread, kind; };

// Spaces from 0 up are the tensors.
enum Space : int64_t { STATIC_LDS = -1, DYNAMIC_LDS = -2, VARIABLES = -3, LOCALS = -4, NOWHERE = -5 };
struct Spot { int64_t space, offset, bytes; };

enum Outcome : uint64_t {
  FINISHED, AGAIN, FAILED, UNSUPPORTED, OUTSIDE, BAD_INDEX, RACE, DEADLOCK, OTHER_ADDRESS, OTHER_RESULT
};

struct Launch {
  uint64_t grid[3], block[3], lanes, dynamic_bytes;
  const uint64_t* arguments;
  const int64_t* tensor_of_argument;
  uint64_t argument_count;
  Extent* tensors;
  uint64_t tensor_count, tensor_bytes, variables_watched;
  // By position, and by piece.
  char* results;
  bool* has_result;
  // Only the first run's results are kept. The others run it backwards, or poison the first
  // `poisoned_reads` reads of undefined LDS and compare with it.
  uint64_t backwards, poison, poisoned_reads;
  uint64_t *trace, trace_room, trace_length;
  // The rest is filled in.
  uint64_t bytes_loaded, bytes_stored, handed_over, undefined_reads;
  Site undefined_site;
  Spot undefined_spot;
  Outcome outcome;
  Site site, earlier;
  // Whether all that a race lacks is a fence on the side that loads.
  uint64_t lacks_acquire;
  Spot spot;
  // What the compiler says of the array or the stack frame.
  const void* description;
  char message[512];
};

struct Range {
  uint64_t start, bytes;
  bool holds(uint64_t at, uint64_t size) const { return at - start < bytes && at - start + size <= bytes; }
  uint64_t distance(uint64_t at) const { return at < start ? start - at : holds(at, 1) ? 0 : at - start - bytes; }
};

// The library is linked without C++'s own, so it has no std::vector.
template <class T> struct List {
  T* items;
  uint64_t count, room;

  T& operator[](uint64_t i) { return items[i]; }
  T* begin() { return items; }
  T* end() { return items + count; }
  uint64_t add(const T& item) {
    if (count == room && !(items = (T*)realloc(items, (room = 2 * room + 64) * sizeof(T)))) abort();
    items[count] = item;
    return count++;
  }
  void release() { free(items), *this = {}; }
};

Launch* launch;
Place place;
unsigned long long arguments[MOST_ARGUMENTS];
// The one that is running.
int thread = NO_THREAD;
// Counts all that could end a wait, or show that a loop is not one.
uint64_t progress;

[[noreturn]] void stop(Outcome outcome, const char* format = "", ...);
// Zeros that cost nothing until they are touched, and last as long as the run.
void* reserve(uint64_t bytes);
// Lets the others run, if this thread keeps coming back to this address.
void polled(uint64_t address, uint64_t code);

}  // namespace simulated
