// Runs a block on one thread: one wave at a time, up to the next barrier. Only POSIX is used to
// switch between lanes, so any processor will do.

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

extern "C" void hwbench_kernel();

namespace simulated {

namespace {

constexpr uint64_t GUARD_BYTES = 64 << 10;
// A thread lets the others run after this many polls of one address, and a block after this many turns.
constexpr int MOST_POLLS = 32, MOST_TURNS = 64;

enum State { READY, ENDED, SPINNING, AT_BARRIER, AT_WAVE_BARRIER, AT_SHUFFLE, AT_BALLOT, AT_PRODUCT };

// Brent's way of finding a cycle, since a loop may poll several flags.
struct Polls { uint64_t address, steps, most_steps, repeats; };

struct Lane {
  jmp_buf resume;
  // No part of its stack below this is in use.
  uint64_t deepest;
  Index index;
  State state;
  Polls polls;
  // What it brought to a meeting of its wave, and takes away.
  int line, word, source;
  unsigned long long result;
  Family family;
  const _Float16 *a, *b;
  float* c;
};

Lane lanes[MOST_THREADS];
jmp_buf scheduler;
Site last_spinner;

// swapcontext would make a system call at each switch, so it only starts a fiber.
__attribute__((noinline)) void pause(State state) {
  settle_rewrites();
  lanes[thread].state = state;
  lanes[thread].deepest = ((uint64_t)__builtin_frame_address(0) - 512) & ~7ull;
  if (!_setjmp(lanes[thread].resume)) _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    pause(ENDED);
    hwbench_kernel();
    ++progress;
  }
}

Range stack_of(int which) { return {stacks.start + which * STACK_BYTES + GUARD_BYTES, STACK_BYTES - GUARD_BYTES}; }

void start(int which) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = (void*)stack_of(which).start;
  context.uc_stack.ss_size = stack_of(which).bytes;
  makecontext(&context, fiber, 0);
  thread = which;
  if (!_setjmp(scheduler)) setcontext(&context);
  thread = NO_THREAD;
}

void resume(int which, int lane) {
  thread = which, own_stack = stack_of(which);
  place.thread = lanes[which].index, place.lane = lane;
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

// Up to a barrier. Whether a lane is spinning, in which case the rest of its wave waits for it.
bool run_wave(int which, int threads) {
  const int width = launch->lanes, first = which * width, count = threads - first < width ? threads - first : width;
  for (;; wave_met()) {
    bool spinning = false;
    wave_runs(which);
    for (int turn = 0; turn < count; ++turn) {
      const int lane = launch->backwards ? count - 1 - turn : turn;
      State& state = lanes[first + lane].state;
      if (state == READY || state == SPINNING) resume(first + lane, lane);
      spinning |= state == SPINNING;
    }
    if (spinning || !meet(lanes + first, count)) return spinning;
  }
}

// Whether the block has ended. If not, it is waiting for another.
bool run_block(int threads) {
  const int waves = (threads + launch->lanes - 1) / launch->lanes;
  // In both orders, so that a kernel cannot be right only because wave 0 goes first.
  const bool last_first = clocks.block % 2 == launch->backwards;
  for (int turns = 0;;) {
    const uint64_t before = progress;
    bool spinning = false, waiting = false;
    for (int i = 0; i < waves; ++i) spinning |= run_wave(last_first ? waves - 1 - i : i, threads);
    if (spinning) {
      if (progress == before || ++turns == MOST_TURNS) return false;
      continue;
    }
    // As on the chip, a barrier does not wait for what has ended.
    for (int i = 0; i < threads; ++i)
      if (lanes[i].state == AT_BARRIER) lanes[i].state = READY, waiting = true;
    if (!waiting) return true;
    block_met();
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

void polled(uint64_t address, uint64_t code) {
  Polls& polls = lanes[thread].polls;
  if (address != polls.address) {
    if (++polls.steps > polls.most_steps) polls = {address, 0, 2 * polls.most_steps + 1, 0};
    return;
  }
  polls.steps = 0;
  if (++polls.repeats % MOST_POLLS) return;
  last_spinner = {code, clocks.block, uint64_t(thread), POLL};
  pause(SPINNING);
}

}  // namespace simulated
