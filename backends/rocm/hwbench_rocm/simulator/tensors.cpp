// Gives the kernel a copy of each tensor in a window of its own, so far from the next that an address
// says which tensor it came from. The windows are views of one file, so tensors that overlap still do.

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace simulated {
namespace {

// An offset that has wrapped in 32 bits, times 16 bytes, still lands in its own window.
constexpr int WIDEST_WINDOW_BITS = 38;
// A longer tensor is mostly the gaps between far rows, and is copied a piece at a time, as it is reached.
constexpr uint64_t MOST_COPIED_AT_ONCE = 16 << 20;

Range windows, copies[MOST_ARGUMENTS];
int window_bits;
History* tensor_history;
Updates* tensor_updates;
bool loaded[MOST_ARGUMENTS];
// Of each piece of the file.
bool* present;

// Calls `visit(offset, bytes)` with the tensor's part of a piece, if it has one.
template <class Visit> void part_of(const Extent& tensor, uint64_t piece, Visit visit) {
  const int64_t from = piece * PIECE_BYTES - tensor.position, length = tensor.end - tensor.start;
  const int64_t start = from < 0 ? 0 : from, end = from + PIECE_BYTES < length ? from + PIECE_BYTES : length;
  if (start < end) visit(start, end - start);
}

// For each piece of a tensor that is marked.
template <class Visit> void each_part(const Extent& tensor, const bool* marked, Visit visit) {
  for (uint64_t piece = tensor.position / PIECE_BYTES; piece * PIECE_BYTES < tensor.position + tensor.end - tensor.start; ++piece)
    if (marked[piece]) part_of(tensor, piece, visit);
}

void copy_piece_in(uint64_t piece) {
  present[piece] = true;
  for (uint64_t i = 0; i < launch->tensor_count; ++i)
    part_of(launch->tensors[i], piece, [&](int64_t at, int64_t bytes) {
      memcpy((char*)copies[i].start + at, (char*)launch->tensors[i].start + at, bytes);
    });
}

inline void make_present(uint64_t position, uint64_t bytes) {
  for (uint64_t piece = position / PIECE_BYTES; piece * PIECE_BYTES < position + bytes; ++piece)
    if (!present[piece]) copy_piece_in(piece);
}

void reserve_windows() {
  for (window_bits = WIDEST_WINDOW_BITS; (1ull << window_bits) > 4 * launch->tensor_bytes; --window_bits) {
    const uint64_t bytes = launch->tensor_count << window_bits;
    void* const start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start != MAP_FAILED) return void(windows = {(uint64_t)start, bytes});
  }
  stop(UNSUPPORTED, "needs more address space than this process may have");
}

void copy_tensors_in() {
  if (!launch->tensor_count) return;
  reserve_windows();
  tensor_history = (History*)reserve(launch->tensor_bytes * sizeof(History));
  tensor_updates = (Updates*)reserve(launch->tensor_bytes * sizeof(Updates));
  present = (bool*)reserve(launch->tensor_bytes / PIECE_BYTES);
  const int file = memfd_create("tensors", MFD_CLOEXEC);
  bool mapped = !ftruncate(file, launch->tensor_bytes);
  for (uint64_t i = 0; mapped && i < launch->tensor_count; ++i) {
    const Extent& tensor = launch->tensors[i];
    const uint64_t middle = windows.start + (2 * i + 1 << window_bits - 1);
    const uint64_t before = tensor.position % getpagesize(), bytes = tensor.end - tensor.start;
    copies[i] = {middle + before, bytes}, loaded[i] = false;
    if (!bytes) continue;
    const int flags = MAP_SHARED | MAP_FIXED | (bytes <= MOST_COPIED_AT_ONCE ? MAP_POPULATE : 0);
    mapped = mmap((void*)middle, before + bytes, PROT_READ | PROT_WRITE, flags, file, tensor.position - before) != MAP_FAILED;
  }
  close(file);
  if (!mapped) stop(UNSUPPORTED, "needs more memory for copies of its tensors than is free");
  for (uint64_t i = 0; i < launch->tensor_count; ++i)
    if (copies[i].bytes <= MOST_COPIED_AT_ONCE) make_present(launch->tensors[i].position, copies[i].bytes);
  for (uint64_t i = 0; i < launch->argument_count; ++i)
    if (launch->tensor_of_argument[i] >= 0) arguments[i] = copies[launch->tensor_of_argument[i]].start;
}

// Most tensors are only read, and need no history. One that is read and then written costs a new start.
void watch_tensor(const Extent& written) {
  bool missed_loads = false;
  for (uint64_t i = 0; i < launch->tensor_count; ++i) {
    Extent& tensor = launch->tensors[i];
    if (tensor.watched || tensor.end <= written.start || written.end <= tensor.start) continue;
    tensor.watched = 1, missed_loads |= loaded[i];
  }
  if (missed_loads) stop(AGAIN);
}

void copy_tensors_out() {
  for (uint64_t i = 0; i < launch->tensor_count; ++i) {
    Extent& tensor = launch->tensors[i];
    if (!(tensor.watched_at_first = tensor.watched)) continue;
    each_part(tensor, present, [&](int64_t at, int64_t bytes) {
      memcpy(launch->results + tensor.position + at, (char*)copies[i].start + at, bytes);
      launch->has_result[(tensor.position + at) / PIECE_BYTES] = true;
    });
  }
}

// With what the first run left in them.
void compare_tensors() {
  for (uint64_t i = 0; i < launch->tensor_count; ++i) {
    const Extent& tensor = launch->tensors[i];
    if (!tensor.watched) continue;
    each_part(tensor, launch->has_result, [&](int64_t at, int64_t bytes) { make_present(tensor.position + at, bytes); });
    each_part(tensor, present, [&](int64_t at, int64_t bytes) {
      const bool has_result = tensor.watched_at_first && launch->has_result[(tensor.position + at) / PIECE_BYTES];
      const char* const expected = has_result ? launch->results + tensor.position : (char*)tensor.start;
      const char* const copy = (char*)copies[i].start;
      if (!memcmp(copy + at, expected + at, bytes)) return;
      while (copy[at] == expected[at]) ++at;
      const Access write = tensor_history[tensor.position + at].write, update = tensor_updates[tensor.position + at].latest;
      launch->site = site_of(update.time ? update : write), launch->spot = {int64_t(i), at, 1};
      stop(OTHER_RESULT);
    });
  }
}

void keep_results() {
  for (const Extent* tensor = launch->tensors; tensor < launch->tensors + launch->tensor_count; ++tensor)
    if (tensor->watched_at_first)
      each_part(*tensor, launch->has_result, [&](int64_t at, int64_t bytes) {
        memcpy((char*)tensor->start + at, launch->results + tensor->position + at, bytes);
      });
}

void release_tensors() {
  if (windows.bytes) munmap((void*)windows.start, windows.bytes);
  windows = {};
}

}  // namespace
}  // namespace simulated
