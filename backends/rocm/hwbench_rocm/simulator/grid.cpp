// Runs a grid, block after block. One that waits for another is set aside, with its stacks and its LDS.
// The files are compiled as one, so that the checks of an access are inlined.

#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "launch.h"

#include "order.cpp"
#include "races.cpp"
#include "tensors.cpp"
#include "memory.cpp"
#include "lanes.cpp"

namespace simulated {
namespace {

constexpr uint64_t MOST_WAITING = 1024, REVERSED_BLOCKS = 64;
// A wait is endless once each block has had two turns, and this many more, with nothing changing.
constexpr uint64_t PATIENCE = 64;

jmp_buf abandon;
List<Range> reserved;
struct Waiting { char* state; bool has_updates; };
List<Waiting> waiting;

// Kernels may wait for earlier blocks, which a chip starts first. So the order is reversed only in groups.
uint64_t block_number(uint64_t turn, uint64_t blocks) {
  if (!launch->backwards) return turn;
  const uint64_t end = blocks - (blocks - 1 - turn) / REVERSED_BLOCKS * REVERSED_BLOCKS;
  return (end > REVERSED_BLOCKS ? end - REVERSED_BLOCKS : 0) + end - 1 - turn;
}

Index index_of(uint64_t flat, const uint64_t* sides) {
  return {unsigned(flat % sides[0]), unsigned(flat / sides[0] % sides[1]), unsigned(flat / sides[0] / sides[1])};
}

Range stack_in_use(int i) { return {lanes[i].deepest, stack_of(i).start + stack_of(i).bytes - lanes[i].deepest}; }

// The lanes come before their stacks, since they say how much of those is in use.
template <class Visit> void each_part_of_block(int threads, bool has_updates, Visit visit) {
  visit(&clocks, sizeof clocks), visit(&place.block, sizeof place.block);
  visit(lanes, threads * sizeof(Lane)), visit(fenced, threads);
  for (int i = 0; i < threads; ++i) {
    const Range used = stack_in_use(i);
    visit((void*)used.start, used.bytes), visit(shadow_of(used.start), used.bytes / 8);
  }
  for (uint64_t i = 0; i < lds_variables.count; ++i) visit((char*)static_lds.start + i * LDS_WINDOW, lds_variables[i].bytes);
  visit(dynamic_lds, launch->dynamic_bytes);
  visit(lds_history, lds_bytes() * sizeof(History));
  if (has_updates) visit(lds_updates, lds_bytes() * sizeof(Updates));
}

void set_aside(int threads) {
  uint64_t bytes = 0;
  each_part_of_block(threads, any_updates, [&](void*, uint64_t size) { bytes += size; });
  char* to = (char*)malloc(bytes);
  if (!to) stop(UNSUPPORTED, "needs more memory for its waiting blocks than is free");
  waiting.add({to, any_updates});
  each_part_of_block(threads, any_updates, [&](void* part, uint64_t size) { memcpy(to, part, size), to += size; });
  for (int i = 0; i < threads; ++i) memset(shadow_of(stack_in_use(i).start), 0, stack_in_use(i).bytes / 8);
}

void take_up(uint64_t which, int threads) {
  const Waiting block = waiting[which];
  memmove(&waiting[which], &waiting[which + 1], (--waiting.count - which) * sizeof(Waiting));
  const char* from = block.state;
  each_part_of_block(threads, block.has_updates, [&](void* part, uint64_t size) { memcpy(part, from, size), from += size; });
  if (any_updates && !block.has_updates) memset(lds_updates, 0, lds_bytes() * sizeof(Updates));
  free(block.state);
}

void start_block(uint64_t number, int threads) {
  place.block = index_of(number, launch->grid);
  block_starts(number);
  for (int i = 0; i < threads; ++i) {
    // Its fiber may be in the middle of a block that was set aside.
    if (lanes[i].state != ENDED) start(i);
    lanes[i].state = READY, lanes[i].polls = {}, fenced[i] = false;
  }
}

void run_grid(int threads) {
  const uint64_t *grid = launch->grid, *block = launch->block, blocks = grid[0] * grid[1] * grid[2];
  place.grid_size = {unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])};
  place.block_size = {unsigned(block[0]), unsigned(block[1]), unsigned(block[2])};
  for (int i = 0; i < threads; ++i) {
    lanes[i].index = index_of(i, block), lanes[i].state = READY;
    mprotect((void*)(stack_of(i).start - GUARD_BYTES), GUARD_BYTES, PROT_NONE);
  }
  bool ended = false;
  for (uint64_t started = 0, fruitless = 0; started < blocks || waiting.count;) {
    // The block that has just ended is most likely what the last one was waiting for.
    if (ended && waiting.count) take_up(waiting.count - 1, threads);
    else if (started < blocks && waiting.count < MOST_WAITING) start_block(block_number(started++, blocks), threads);
    else take_up(0, threads);
    const uint64_t before = progress;
    if (!(ended = run_block(threads))) set_aside(threads);
    fruitless = ended || progress != before ? 0 : fruitless + 1;
    if (fruitless <= PATIENCE + 2 * waiting.count) continue;
    if (started < blocks) stop(UNSUPPORTED, "has more than %d blocks that wait for later ones", int(MOST_WAITING));
    launch->site = last_spinner;
    stop(DEADLOCK);
  }
}

bool is_first_run() { return !launch->backwards && !launch->poisoned_reads; }

void release_all() {
  swap_changes(changes);
  if (is_first_run()) first_changes.release(), first_changes = changes, changes = {};
  for (Waiting block : waiting) free(block.state);
  for (Range range : reserved) munmap((void*)range.start, range.bytes);
  changes.release(), waiting.release(), reserved.release(), rewrites.release();
  release_tensors(), release_clocks();
  own_stack = {};
}

}  // namespace

void* reserve(uint64_t bytes) {
  void* const start = mmap(nullptr, ++bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) stop(UNSUPPORTED, "needs more memory than is free");
  reserved.add({(uint64_t)start, bytes});
  return start;
}

void stop(Outcome outcome, const char* format, ...) {
  thread = NO_THREAD;
  va_list values;
  va_start(values, format);
  vsnprintf(launch->message, sizeof launch->message, format, values);
  va_end(values);
  launch->outcome = outcome;
  if (outcome == FAILED) launch->site.block = clocks.block;
  _longjmp(abandon, 1);
}

// Before any run, for each variable in the library's thread-local segment.
extern "C" __attribute__((visibility("default"))) void hwbench_declare_lds(uint64_t offset, uint64_t bytes) {
  while (lds_variables.count <= offset / LDS_WINDOW) lds_variables.add({});
  Range& variable = lds_variables[offset / LDS_WINDOW];
  if (!variable.bytes) variable = {static_lds_bytes, bytes}, static_lds_bytes += bytes;
}

extern "C" __attribute__((visibility("default"))) void hwbench_declare_variable(uint64_t offset, uint64_t bytes) {
  for (const Range known : variables)
    if (known.start == offset) return;
  variables.add({offset, bytes});
}

extern "C" __attribute__((visibility("default"))) void hwbench_run(Launch* given) {
  launch = given;
  memcpy(arguments, launch->arguments, 8 * launch->argument_count);
  const int threads = launch->block[0] * launch->block[1] * launch->block[2];
  if (!_setjmp(abandon)) {
    start_clocks();
    watch_memory({(uint64_t)reserve(threads * STACK_BYTES), threads * STACK_BYTES});
    copy_tensors_in();
    run_grid(threads);
    if (is_first_run()) copy_tensors_out();
    if (launch->poisoned_reads) compare_tensors();
  }
  release_all();
}

// Leaves the caller's tensors and the `__device__` variables as the first run left them.
extern "C" __attribute__((visibility("default"))) void hwbench_keep(Launch* first) {
  launch = first;
  keep_results();
  swap_changes(first_changes), first_changes.release();
}

}  // namespace simulated
