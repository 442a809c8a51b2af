// Runs a grid on one thread: block after block, and within a block one wave at a time up to the
// next barrier. Only POSIX is used to switch between lanes, so any processor will do.

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "launch.h"

extern "C" void hwbench_kernel();

namespace simulated {

Place place;
Launch* launch;
int thread = NO_THREAD;
unsigned long long arguments[MOST_ARGUMENTS];

namespace {

constexpr uint64_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;

enum State { READY, ENDED, AT_BARRIER, AT_WAVE_BARRIER, AT_SHUFFLE, AT_BALLOT, AT_PRODUCT };

struct Lane {
  jmp_buf resume;
  Index index;
  State state;
  // What it brought to a meeting of its wave, and takes away.
  int line, word, source;
  unsigned long long result;
  Family family;
  const _Float16 *a, *b;
  float* c;
};

Lane lanes[MOST_THREADS];
jmp_buf scheduler, abandon;

// swapcontext would make a system call at each switch, so it only starts a fiber.
void pause(State state) {
  lanes[thread].state = state;
  if (!_setjmp(lanes[thread].resume)) _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    pause(ENDED);
    hwbench_kernel();
  }
}

void start(int which, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack + GUARD_BYTES;
  context.uc_stack.ss_size = STACK_BYTES - GUARD_BYTES;
  makecontext(&context, fiber, 0);
  thread = which;
  if (!_setjmp(scheduler)) setcontext(&context);
  thread = NO_THREAD;
}

void resume(int which) {
  thread = which;
  place.thread = lanes[which].index;
  place.lane = which % launch->lanes;
  if (!_setjmp(scheduler)) _longjmp(lanes[which].resume, 1);
  thread = NO_THREAD;
}

// With r = lane % 16 and g = lane / 16, a lane holds part of row r of a and of column r of b, and
// its results lie in column r.
void multiply(Lane* wave, int count) {
  const Family family = wave->family;
  const int held = family == GFX9 ? 4 : family == GFX11 ? 16 : 8, results = 256 / count;
  float a[16][16], b[16][16];
  for (int lane = 0; lane < count; ++lane) {
    const int r = lane % 16, first = lane / 16 * held % 16;
    if (family == GFX11 && lane >= 16) {
      if (memcmp(wave[lane].a, wave[r].a, 32) || memcmp(wave[lane].b, wave[r].b, 32))
        stop(FAILED, "has the wrong matrix layout at line %d: on gfx11, lanes %d and %d must hold "
             "the same operands", wave->line, r, lane);
      continue;
    }
    for (int k = 0; k < held; ++k) a[r][first + k] = wave[lane].a[k], b[r][first + k] = wave[lane].b[k];
  }
  for (int lane = 0; lane < count; ++lane)
    for (int i = 0; i < results; ++i) {
      const int row = family == GFX11 ? 2 * i + lane / 16 : lane / 16 * results + i;
      float sum = wave[lane].c[i];
      for (int k = 0; k < 16; ++k) sum += a[row][k] * b[lane % 16][k];
      wave[lane].c[i] = sum;
    }
}

// Carries out what the wave's lanes wait for. The others are inactive, as under a branch.
bool meet(Lane* wave, int count) {
  unsigned long long active = 0, votes = 0;
  const Lane* first = nullptr;
  for (int i = 0; i < count; ++i) {
    if (wave[i].state <= AT_BARRIER) continue;
    if (!first) first = &wave[i];
    if (wave[i].state != first->state || wave[i].line != first->line)
      stop(UNSUPPORTED, "has lanes of one wave at different cross-lane operations (lines %d and "
           "%d), and the simulator cannot tell where they join again", first->line, wave[i].line);
    active |= 1ull << i;
    votes |= (unsigned long long)(wave[i].word != 0) << i;
  }
  if (!first) return false;
  const State state = first->state;
  if (state == AT_PRODUCT) {
    if (__builtin_popcountll(active) != (int)launch->lanes)
      stop(FAILED, "reaches the matrix instruction at line %d with %d lanes, and it needs all %d",
           first->line, __builtin_popcountll(active), (int)launch->lanes);
    multiply(wave, count);
  }
  for (int i = 0; i < count; ++i) {
    if (!(active >> i & 1)) continue;
    const int source = wave[i].source == FIRST_LANE ? first - wave : wave[i].source & (launch->lanes - 1);
    // An inactive lane reads as zero.
    wave[i].result = state != AT_SHUFFLE ? votes : active >> source & 1 ? wave[source].word : 0;
    wave[i].state = READY;
  }
  return true;
}

void run_block(int threads, bool backwards) {
  const int width = launch->lanes, waves = (threads + width - 1) / width;
  fresh_lds();
  for (int i = 0; i < threads; ++i) lanes[i].state = READY;
  for (bool waiting = true; waiting;) {
    block_met();
    for (int turn = 0; turn < waves; ++turn) {
      const int wave = backwards ? waves - 1 - turn : turn, first = wave * width;
      const int count = threads - first < width ? threads - first : width;
      do {
        wave_met(wave);
        for (int i = first; i < first + count; ++i)
          if (lanes[i].state == READY) resume(i);
      } while (meet(lanes + first, count));
    }
    // As on the chip, a barrier does not wait for what has ended.
    waiting = false;
    for (int i = 0; i < threads; ++i)
      if (lanes[i].state == AT_BARRIER) lanes[i].state = READY, waiting = true;
  }
}

Index index_of(uint64_t flat, const uint64_t* sides) {
  return {unsigned(flat % sides[0]), unsigned(flat / sides[0] % sides[1]), unsigned(flat / sides[0] / sides[1])};
}

void run_grid(int threads, char* stacks) {
  const uint64_t *grid = launch->grid, *block = launch->block;
  place.grid_size = {unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])};
  place.block_size = {unsigned(block[0]), unsigned(block[1]), unsigned(block[2])};
  for (int i = 0; i < threads; ++i) {
    lanes[i].index = index_of(i, block);
    mprotect(stacks + i * STACK_BYTES, GUARD_BYTES, PROT_NONE);
    start(i, stacks + i * STACK_BYTES);
  }
  watch_memory(stacks, threads * STACK_BYTES);
  for (uint64_t flat = 0; flat < grid[0] * grid[1] * grid[2]; ++flat) {
    place.block = index_of(flat, grid);
    // In both orders, so that a kernel cannot be right only because wave 0 goes first.
    run_block(threads, flat % 2 == 0);
  }
}

unsigned long long wait_for_wave(State state, int line, int word = 0, int source = 0) {
  Lane& self = lanes[thread];
  self.line = line, self.word = word, self.source = source;
  pause(state);
  return self.result;
}

}  // namespace

void barrier() { pause(AT_BARRIER); }
void wave_barrier(int line) { wait_for_wave(AT_WAVE_BARRIER, line); }
int read_lane(int word, int lane, int line) { return wait_for_wave(AT_SHUFFLE, line, word, lane); }
unsigned long long ballot(bool vote, int line) { return wait_for_wave(AT_BALLOT, line, vote); }
void trap() { stop(FAILED, "traps in thread %d", thread); }

void multiply_add(Family family, const void* a, const void* b, void* c, int line) {
  Lane& self = lanes[thread];
  self.family = family, self.a = (const _Float16*)a, self.b = (const _Float16*)b, self.c = (float*)c;
  wait_for_wave(AT_PRODUCT, line);
}

void stop(Outcome outcome, const char* format, ...) {
  thread = NO_THREAD;
  va_list values;
  va_start(values, format);
  vsnprintf(launch->message, sizeof launch->message, format, values);
  va_end(values);
  launch->outcome = outcome;
  const Index at = place.block;
  launch->failed_block[0] = at.x, launch->failed_block[1] = at.y, launch->failed_block[2] = at.z;
  _longjmp(abandon, 1);
}

extern "C" __attribute__((visibility("default"))) void hwbench_run(Launch* given) {
  launch = given;
  memcpy(arguments, launch->arguments, 8 * launch->argument_count);
  const int threads = launch->block[0] * launch->block[1] * launch->block[2];
  void* const stacks = mmap(nullptr, threads * STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (!_setjmp(abandon)) {
    if (stacks == MAP_FAILED) stop(UNSUPPORTED, "needs more memory for its lanes than is free");
    run_grid(threads, (char*)stacks);
  }
  if (stacks != MAP_FAILED) munmap(stacks, threads * STACK_BYTES);
}

}  // namespace simulated
