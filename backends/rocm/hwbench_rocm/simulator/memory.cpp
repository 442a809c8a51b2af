// Sees each load and store of a kernel, through the calls that a sanitizer's compiler pass inserts,
// and finds the memory that it belongs to: a local array, the LDS, a tensor or a variable.

#include <link.h>
#include <string.h>

// clang's code marks the gaps between local arrays in a shadow of the stacks, a byte for every eight.
extern "C" { uint64_t __asan_shadow_memory_dynamic_address; }

namespace simulated {

alignas(64) char dynamic_lds[MOST_LDS];

namespace {

constexpr signed char FRAME_START = 0xf1;

// `__shared__` variables are this library's thread-local segment. The anchor makes sure it has one.
constexpr uint64_t LDS_WINDOW = 262144;
alignas(LDS_WINDOW) thread_local volatile char anchor;
Range stacks, own_stack, image, static_lds;
// For each window, its variable's position with the gaps left out, and its size.
List<Range> lds_variables;
uint64_t static_lds_bytes;
// `__device__` and `__constant__` variables, which variables.py has the linker set this far apart.
constexpr uint64_t VARIABLE_GAP = 262144;
List<Range> variables;
// The dynamic LDS follows the static.
History *lds_history, *variable_history;
Updates *lds_updates, *variable_updates;

// `__device__` variables outlive a run, so each run is undone, and the first is redone in the end.
struct Change { char* byte; char other; };
List<Change> changes, first_changes;
bool* changed;

const void* volatile_address;
// Whether the thread has stored nothing since its last fence.
bool fenced[MOST_THREADS];
uint64_t traced;

signed char* shadow_of(uint64_t at) { return (signed char*)((at >> 3) + __asan_shadow_memory_dynamic_address); }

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

uint64_t lds_bytes() { return static_lds_bytes + launch->dynamic_bytes; }

void watch_memory(Range all_stacks) {
  stacks = all_stacks, anchor = 0, traced = 0, any_updates = false, volatile_address = nullptr;
  __asan_shadow_memory_dynamic_address = (uint64_t)reserve(stacks.bytes / 8) - (stacks.start >> 3);
  dl_iterate_phdr(find_segments, nullptr);
  if (static_lds_bytes > MOST_LDS + 64) stop(FAILED, "has more LDS than any chip");
  lds_history = (History*)reserve(lds_bytes() * sizeof(History));
  lds_updates = (Updates*)reserve(lds_bytes() * sizeof(Updates));
  variable_history = (History*)reserve(image.bytes * sizeof(History));
  variable_updates = (Updates*)reserve(image.bytes * sizeof(Updates));
  changed = (bool*)reserve(image.bytes);
}

void swap_changes(List<Change>& list) {
  for (Change& change : list) {
    const char present = *change.byte;
    *change.byte = change.other, change.other = present;
  }
}

// One before the return address is within the call, and so on its line.
uint64_t code_at(const void* caller) { return (uint64_t)caller - image.start - 1; }

[[noreturn]] void refuse(Outcome outcome, Spot spot, Kind kind, uint64_t code) {
  launch->spot = spot, launch->site = {code, clocks.block, uint64_t(thread), kind};
  stop(outcome);
}

// A frame starts with a magic word and the compiler's list of its variables. Only an address in
// a gap between them says which it has left.
[[noreturn]] void local_overrun(uint64_t at, int64_t size, Kind kind, uint64_t code) {
  const bool is_in_a_gap = size && stacks.holds(at, size) && *shadow_of(at + size - 1);
  if (!is_in_a_gap) refuse(OUTSIDE, {LOCALS, 0, 1}, kind, code);
  uint64_t frame = at & ~7ull;
  while (frame > own_stack.start && *shadow_of(frame) != FRAME_START) frame -= 8;
  while (frame > own_stack.start && *shadow_of(frame - 8) == FRAME_START) frame -= 8;
  if (frame > own_stack.start) launch->description = ((const void**)frame)[1];
  refuse(OUTSIDE, {LOCALS, int64_t(at - frame), size}, kind, code);
}

[[noreturn]] void stray(uint64_t at, int64_t size, Kind kind, uint64_t code) {
  for (uint64_t i = 0; i < launch->tensor_count; ++i)
    if (launch->tensors[i].start <= at && at < launch->tensors[i].end)
      stop(UNSUPPORTED, "reaches a tensor through an address that was not passed as a pointer argument");
  Space space = NOWHERE;
  if (stacks.distance(at) < STACK_BYTES) local_overrun(at, size, kind, code);
  if (static_lds.distance(at) < MOST_LDS) space = STATIC_LDS;
  refuse(OUTSIDE, {space, int64_t(at - static_lds.start), size}, kind, code);
}

// After the first read of undefined LDS, a poisoned run must make the accesses that the first one
// made. Once it has taken another branch, only its results can be compared.
void trace(Spot spot, Kind kind, uint64_t code) {
  const uint64_t entry = (code << 10 | thread) << 29 | (spot.space * 0x9e3779b + spot.offset) & (1 << 29) - 1;
  if (!launch->poisoned_reads) {
    if (!launch->backwards && traced < launch->trace_room) launch->trace[traced] = entry, launch->trace_length = ++traced;
  } else if (traced < launch->trace_length) {
    const uint64_t difference = launch->trace[traced++] ^ entry;
    if (difference >> 29) traced = launch->trace_length;
    else if (difference) refuse(OTHER_ADDRESS, spot, kind, code);
  }
}

template <Kind KIND> inline void watch_lds(uint64_t at, Spot spot, uint64_t position, uint64_t code) {
  if (launch->undefined_reads) trace(spot, KIND, code);
  look_for_races<KIND>({(char*)at, spot, lds_history + position, lds_updates + position, clocks.start, KIND == LOAD}, code);
}

template <Kind KIND> inline void watch_window(uint64_t at, int64_t size, uint64_t code) {
  const int64_t which = (at - windows.start) >> window_bits;
  const Spot spot{which, int64_t(at - copies[which].start), size};
  if (!copies[which].holds(at, size)) refuse(OUTSIDE, spot, KIND, code);
  if (launch->undefined_reads) trace(spot, KIND, code);
  Extent& tensor = launch->tensors[which];
  if (KIND == STORE || KIND == ATOMIC) {
    if (!tensor.stored) watch_tensor(tensor), tensor.stored = 1;
    launch->bytes_stored += size;
  }
  if (KIND != STORE) launch->bytes_loaded += size, loaded[which] = true;
  if (KIND == LOAD || KIND == STORE) ++progress;
  const uint64_t position = tensor.position + spot.offset;
  make_present(position, size);
  if (tensor.watched)
    look_for_races<KIND>({(char*)at, spot, tensor_history + position, tensor_updates + position, 1, KIND == LOAD}, code);
}

// Indices, arguments and constants lie here too, so it is watched only in a kernel that writes to it.
template <Kind KIND> inline void watch_variable(uint64_t at, int64_t size, uint64_t code) {
  const int64_t offset = at - image.start;
  const Spot spot{VARIABLES, offset, size};
  for (const Range variable : variables)
    if (variable.distance(offset) < VARIABLE_GAP / 2 && !variable.holds(offset, size)) refuse(OUTSIDE, spot, KIND, code);
  if (KIND == STORE || KIND == ATOMIC) {
    if (!launch->variables_watched) launch->variables_watched = 1, stop(AGAIN);
    for (int64_t i = 0; i < size; ++i)
      if (!changed[offset + i]) changed[offset + i] = true, changes.add({(char*)at + i, ((char*)at)[i]});
  }
  if (!own_stack.bytes) refuse(OUTSIDE, {NOWHERE, 0, size}, KIND, code);
  if (launch->variables_watched)
    look_for_races<KIND>({(char*)at, spot, variable_history + offset, variable_updates + offset, 1, KIND == LOAD}, code);
}

template <Kind KIND> __attribute__((noinline)) void watch_shared(uint64_t at, int64_t size, const void* caller) {
  if (thread == NO_THREAD || !size) return;
  const uint64_t code = code_at(caller), dynamic = (uint64_t)dynamic_lds;
  if (KIND == POLL) polled(at, code);
  if (KIND == STORE || KIND == ATOMIC) settle_rewrites();
  if (KIND == STORE) fenced[thread] = false;
  if (windows.holds(at, 1)) return watch_window<KIND>(at, size, code);
  if (static_lds.holds(at, 1)) {
    const Spot spot{STATIC_LDS, int64_t(at - static_lds.start), size};
    const Range variable = lds_variables[spot.offset / LDS_WINDOW];
    const uint64_t offset = spot.offset % LDS_WINDOW;
    if (offset + size > variable.bytes || !own_stack.bytes) refuse(OUTSIDE, spot, KIND, code);
    return watch_lds<KIND>(at, spot, variable.start + offset, code);
  }
  if (Range{dynamic, MOST_LDS}.holds(at, 1)) {
    const Spot spot{DYNAMIC_LDS, int64_t(at - dynamic), size};
    if (at - dynamic + size > launch->dynamic_bytes) refuse(OUTSIDE, spot, KIND, code);
    return watch_lds<KIND>(at, spot, static_lds_bytes + spot.offset, code);
  }
  if (image.holds(at, size)) return watch_variable<KIND>(at, size, code);
  stray(at, size, KIND, code);
}

// A volatile store straight after a fence is how a flag is set, or a lock released.
template <Kind KIND> void watch_volatile(uint64_t at, int64_t size, const void* caller) {
  volatile_address = nullptr;
  if (KIND == LOAD) watch_shared<POLL>(at, size, caller);
  else if (thread != NO_THREAD && fenced[thread]) watch_shared<ATOMIC>(at, size, caller), ++progress;
  else watch_shared<STORE>(at, size, caller);
}

template <Kind KIND> __attribute__((always_inline)) inline void watch(const void* address, uint64_t size, const void* caller) {
  const uint64_t at = (uint64_t)address;
  if (at - own_stack.start < own_stack.bytes) {
    // A shadow byte is 0 where all eight bytes are in use, and otherwise how many are, or negative.
    for (uint64_t word = at & ~7ull; word < at + size; word += 8)
      if (const int usable = *shadow_of(word))
        if (size && int64_t(at + size - word) > usable) local_overrun(at, size, KIND, code_at(caller));
  } else if ((KIND == LOAD || KIND == STORE) && address == volatile_address) {
    watch_volatile<KIND>(at, size, caller);
  } else if (KIND != LOAD || at - (uint64_t)&place >= sizeof place) {
    watch_shared<KIND>(at, size, caller);
  }
}

}  // namespace

void fence(bool device_wide, bool releases, bool acquires) {
  note_fence(device_wide, releases, acquires), fenced[thread] |= releases;
}

void atomic_load(const void* address, int bytes, const void* caller) { watch<POLL>(address, bytes, caller); }
void atomic_update(const void* address, int bytes, const void* caller) { watch<ATOMIC>(address, bytes, caller); }

void atomic_updated(const void* address, bool changed, const void* caller) {
  if (changed) ++progress;
  else polled((uint64_t)address, code_at(caller));
}

// The names with `asan` are clang's, and those with `tsan` GCC's. clang has only its volatile ones
// from the latter, just before its own.
extern "C" {
#define CALLER __builtin_return_address(0)
#define HOOK(name, size, kind) void name(const void* at) { watch<kind>(at, size, CALLER); }
#define MARK(name) void name(const void* at) { volatile_address = at; }
#define NOTHING(name) void name() {}
#ifdef __clang__
#define HOOKS(size)                                                                                         \
  HOOK(__asan_load##size##_noabort, size, LOAD) HOOK(__asan_store##size##_noabort, size, STORE)             \
  MARK(__tsan_volatile_read##size) MARK(__tsan_unaligned_volatile_read##size)                               \
  MARK(__tsan_volatile_write##size) MARK(__tsan_unaligned_volatile_write##size)                             \
  NOTHING(__tsan_read##size) NOTHING(__tsan_unaligned_read##size)                                           \
  NOTHING(__tsan_write##size) NOTHING(__tsan_unaligned_write##size)
#else
#define VOLATILE(name, size, kind) void name(const void* at) { watch<kind>(volatile_address = at, size, CALLER); }
#define HOOKS(size)                                                       \
  HOOK(__tsan_read##size, size, LOAD) HOOK(__tsan_write##size, size, STORE) \
  VOLATILE(__tsan_volatile_read##size, size, LOAD) VOLATILE(__tsan_volatile_write##size, size, STORE)
#endif
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(const void* at, size_t size) { watch<LOAD>(at, size, CALLER); }
void __asan_storeN_noabort(const void* at, size_t size) { watch<STORE>(at, size, CALLER); }
void __tsan_read_range(const void* at, size_t size) { watch<LOAD>(at, size, CALLER); }
void __tsan_write_range(const void* at, size_t size) { watch<STORE>(at, size, CALLER); }
NOTHING(__asan_handle_no_return) NOTHING(__tsan_init)

#define SHADOW(byte) void __asan_set_shadow_##byte(void* at, size_t size) { memset(at, 0x##byte, size); }
SHADOW(00) SHADOW(f1) SHADOW(f2) SHADOW(f3) SHADOW(f5) SHADOW(f8)

// clang turns the copy of a struct into one of these, and on_the_host.h a kernel's own calls.
#define COPY(name)                                                   \
  void* name(void* to, const void* from, size_t size) {              \
    watch<LOAD>(from, size, CALLER), watch<STORE>(to, size, CALLER); \
    return memmove(to, from, size);                                  \
  }
COPY(__asan_memmove) COPY(__asan_memcpy)
void* __asan_memset(void* to, int byte, size_t size) {
  watch<STORE>(to, size, CALLER);
  return memset(to, byte, size);
}

// An index past the declared size of an array. faults.py has switched off one whose column is 0.
struct IndexCheck { const char* file; uint32_t line, column; };
void __ubsan_handle_out_of_bounds(const IndexCheck* check, int64_t index) {
  if (!check->column || thread == NO_THREAD) return;
  launch->description = check;
  refuse(BAD_INDEX, {NOWHERE, index, 0}, LOAD, code_at(CALLER));
}

// The compiler has followed a pointer to its array, and found that it has left it. clang knows of
// constant offsets before it has dropped the access, and GCC of any offset past the end.
void __ubsan_handle_type_mismatch_v1(const void*, uint64_t at) {
  if (thread != NO_THREAD && stacks.distance(at) < STACK_BYTES) local_overrun(at, 0, LOAD, code_at(CALLER));
}

// The access comes next. With no stack of its own to be in, it goes the long way, and is refused there.
void __ubsan_handle_local_out_of_bounds() {
  if (thread != NO_THREAD) own_stack.bytes = 0;
}
}

}  // namespace simulated
