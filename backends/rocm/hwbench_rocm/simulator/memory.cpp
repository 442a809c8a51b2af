// Sees each load and store of a kernel, through the calls that a sanitizer's compiler pass inserts.
// It bounds and counts those in tensors, and looks for races in the LDS.

#include <link.h>
#include <string.h>

#include "launch.h"

namespace simulated {

alignas(64) char dynamic_lds[MOST_LDS];

namespace {

enum Kind { LOAD, STORE, ATOMIC };

struct Range {
  uint64_t start, bytes;
  bool holds(uint64_t at, uint64_t size) const { return at - start < bytes && at - start + size <= bytes; }
  uint64_t distance(uint64_t at) const { return at < start ? start - at : holds(at, 1) ? 0 : at - start - bytes; }
};

struct Access { uint64_t time : 48, thread : 14, kind : 2; };
struct History { Access write, read; };

// `__shared__` variables are this library's thread-local segment. The anchor makes sure it has one.
thread_local volatile char anchor;
Range stacks, image, static_lds;
History history[2 * MOST_LDS];
uint64_t now, block_time, wave_times[MOST_THREADS / 32];

int find_segments(dl_phdr_info* library, size_t, void*) {
  uint64_t end = 0, local = 0;
  for (const auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
    if (part->p_type == PT_LOAD) end = part->p_vaddr + part->p_memsz;
    if (part->p_type == PT_TLS) local = part->p_memsz;
  }
  image = {library->dlpi_addr, end};
  static_lds = {(uint64_t)library->dlpi_tls_data, local};
  return image.holds((uint64_t)&place, 1);
}

bool unordered(Access earlier) {
  if (earlier.time < block_time || earlier.thread == thread) return false;
  const int wave = thread / launch->lanes;
  return int(earlier.thread / launch->lanes) != wave || earlier.time >= wave_times[wave];
}

[[noreturn]] void race(Kind kind, Access earlier) {
  const char* const verbs[] = {"reads", "writes", "updates"};
  const bool one_wave = earlier.thread / launch->lanes == thread / launch->lanes;
  stop(FAILED, "lacks a barrier: thread %d %s LDS that thread %d %s, with no %s between them",
       thread, verbs[kind], int(earlier.thread), verbs[earlier.kind],
       one_wave ? "__builtin_amdgcn_wave_barrier() or __syncthreads()" : "__syncthreads()");
}

// Two plain writes are let be: many lanes often set one flag to the same value.
void watch_lds(History* byte, uint64_t size, Kind kind) {
  const Access access{now, uint64_t(thread), uint64_t(kind)};
  for (; size--; ++byte) {
    if (byte->write.kind != kind && unordered(byte->write)) race(kind, byte->write);
    if (kind == LOAD) {
      // Of several readers, the one to remember is one that a writer could still overtake.
      if (!unordered(byte->read)) byte->read = access;
    } else {
      if (unordered(byte->read)) race(kind, byte->read);
      byte->write = access;
    }
  }
}

void watch(const void* address, uint64_t size, Kind kind) {
  const uint64_t at = (uint64_t)address, dynamic = (uint64_t)dynamic_lds;
  if (thread == NO_THREAD || !size || stacks.holds(at, size)) return;
  if (static_lds.holds(at, size)) return watch_lds(history + (at - static_lds.start), size, kind);
  if (Range{dynamic, MOST_LDS}.holds(at, 1)) {
    if (at - dynamic + size > launch->dynamic_bytes)
      stop(FAILED, "reaches byte %d of its dynamic LDS, and was launched with %d bytes",
           int(at - dynamic + size - 1), int(launch->dynamic_bytes));
    return watch_lds(history + MOST_LDS + (at - dynamic), size, kind);
  }
  // Constants, arguments and indices.
  if (image.holds(at, size)) return;
  for (Extent* tensor = launch->tensors; tensor < launch->tensors + launch->tensor_count; ++tensor) {
    if (!Range{tensor->start, tensor->end - tensor->start}.holds(at, size)) continue;
    if (kind != STORE) launch->bytes_loaded += size;
    if (kind != LOAD) launch->bytes_stored += size, tensor->stored = 1;
    return;
  }
  // The LDS is on the heap and may lie right beside a tensor, so the nearer one is blamed.
  uint64_t nearest = 4096;
  for (Extent* tensor = launch->tensors; tensor < launch->tensors + launch->tensor_count; ++tensor) {
    const uint64_t away = Range{tensor->start, tensor->end - tensor->start}.distance(at);
    if (away < nearest) nearest = away;
  }
  if (static_lds.distance(at) < nearest)
    stop(FAILED, "%s outside its LDS in thread %d", kind == LOAD ? "loads" : "stores", thread);
  launch->address = at, launch->address_bytes = size;
  stop(kind == LOAD ? LOADED_OUTSIDE : STORED_OUTSIDE, "");
}

}  // namespace

void block_met() { block_time = ++now; }
void wave_met(int wave) { wave_times[wave] = ++now; }
void atomic_access(const void* address, int bytes) { watch(address, bytes, ATOMIC); }

void watch_memory(const char* start, uint64_t bytes) {
  stacks = {(uint64_t)start, bytes};
  anchor = 0;
  dl_iterate_phdr(find_segments, nullptr);
  if (static_lds.bytes > MOST_LDS + 64) stop(FAILED, "has more LDS than any chip");
}

// A chip leaves whatever was there. These bits are NaN in every float format.
void fresh_lds() {
  memset((void*)static_lds.start, 0xff, static_lds.bytes);
  memset(dynamic_lds, 0xff, launch->dynamic_bytes);
}

// The names with `asan` are clang's, and those with `tsan` GCC's.
extern "C" {
#define HOOK(name, size, kind) void name(const void* at) { watch(at, size, kind); }
#define HOOKS(size)                                                                       \
  HOOK(__asan_load##size##_noabort, size, LOAD) HOOK(__asan_store##size##_noabort, size, STORE) \
  HOOK(__tsan_read##size, size, LOAD) HOOK(__tsan_write##size, size, STORE)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(const void* at, size_t size) { watch(at, size, LOAD); }
void __asan_storeN_noabort(const void* at, size_t size) { watch(at, size, STORE); }
void __tsan_read_range(const void* at, size_t size) { watch(at, size, LOAD); }
void __tsan_write_range(const void* at, size_t size) { watch(at, size, STORE); }
void __asan_handle_no_return() {}
void __tsan_init() {}

// clang turns the copy of a struct into one of these, and on_the_host.h a kernel's own calls.
void* __asan_memmove(void* to, const void* from, size_t size) {
  watch(from, size, LOAD), watch(to, size, STORE);
  return memmove(to, from, size);
}
void* __asan_memcpy(void* to, const void* from, size_t size) { return __asan_memmove(to, from, size); }
void* __asan_memset(void* to, int byte, size_t size) {
  watch(to, size, STORE);
  return memset(to, byte, size);
}
}

}  // namespace simulated
