// Which accesses are ordered. Within a block, barriers and the meetings of a wave order them.
// Otherwise it takes a fence, an atomic after it, and a later atomic at that address. A plain load
// also needs a fence after that one, or it may be given what its cache held before.

namespace simulated {
namespace {

// A tick of the clock belongs to one wave of one block, so `time` also says whose access it was.
struct Access { uint64_t time : 31, lane : 6, kind : 2, code : 25; };
struct Tick { uint32_t block, wave; };

// A thread at one time, with the times of its wave's last meeting and its block's last barrier.
struct Moment {
  uint32_t block, thread, time, wave_met, block_met;

  bool precedes(const Moment& later) const {
    if (block != later.block) return false;
    if (time < later.block_met) return true;
    if (thread / launch->lanes != later.thread / launch->lanes) return false;
    return time < later.wave_met || (thread == later.thread && time <= later.time);
  }
};

// Both are numbered from 1, and chained to the ones before them.
struct Fence { Moment at; uint32_t earlier_in_block; bool device_wide, releases, acquires; };
struct Atomic {
  Moment at;
  uint32_t earlier_in_block, earlier_at_address, last_fence, searched_from, searched_to;
  bool writes;
};

struct Clocks { uint32_t block, start, block_met, wave_met[MOST_THREADS / 32], last_fence, last_atomic; };

Clocks clocks;
List<Tick> ticks;
List<Fence> fences;
List<Atomic> atomics;
uint32_t now, wave, searches;
// The last pair of atomics that ordered two accesses, which is likely to order the next two.
struct Handover { uint32_t release, acquire; } last_handover;
List<Handover> unsearched;

void tick() {
  if (ticks.count >> 31) stop(UNSUPPORTED, "is too long to simulate");
  now = ticks.add({clocks.block, wave});
}

void start_clocks() {
  now = ticks.add({}), fences.add({}), atomics.add({});
  last_handover = {};
}

void release_clocks() { ticks.release(), fences.release(), atomics.release(), unsearched.release(); }
void block_starts(uint32_t number) { clocks = {number, now + 1, now + 1}; }
void wave_runs(int which) { wave = which, tick(); }
void wave_met() { clocks.wave_met[wave] = now + 1; }
void block_met() { clocks.block_met = now + 1; }

Moment this_moment() { return {clocks.block, uint32_t(thread), now, clocks.wave_met[wave], clocks.block_met}; }
uint32_t thread_of(Access access) { return ticks[access.time].wave * launch->lanes + access.lane; }
Site site_of(Access access) { return {access.code, ticks[access.time].block, thread_of(access), access.kind}; }

// By barriers, meetings and the thread's own order alone.
inline bool in_order(Access earlier) {
  const Tick then = ticks[earlier.time];
  if (then.block != clocks.block) return false;
  if (earlier.time < clocks.block_met) return true;
  return then.wave == wave && (earlier.time < clocks.wave_met[wave] || int(earlier.lane) == place.lane);
}

void note_fence(bool device_wide, bool releases, bool acquires) {
  tick();
  clocks.last_fence = fences.add({this_moment(), clocks.last_fence, device_wide, releases, acquires});
  tick();
}

// `last` is the address's latest one. Before any fence there is nothing to hand over.
void note_atomic(uint32_t& last, uint32_t since, bool writes) {
  if (last && atomics[last].at.time < since) last = 0;
  if (fences.count == 1 || !(writes || last)) return;
  last = clocks.last_atomic = atomics.add({this_moment(), clocks.last_atomic, last, clocks.last_fence, 0, 0, writes});
}

bool publishes(const Atomic& release, Access access) {
  const Moment made{ticks[access.time].block, thread_of(access), uint32_t(access.time)};
  if (!made.precedes(release.at)) return false;
  if (access.kind == POLL) return true;
  for (uint32_t f = release.last_fence; f && fences[f].at.time > made.time; f = fences[f].earlier_in_block)
    if (fences[f].releases && made.precedes(fences[f].at) && fences[f].at.precedes(release.at) &&
        (fences[f].device_wide || made.block == clocks.block))
      return true;
  return false;
}

// Whether a fence lies between an atomic of this block and this thread. A barrier is one for its block.
bool acquired(const Atomic& acquire, Access access) {
  const bool own_block = ticks[access.time].block == clocks.block;
  if (own_block && acquire.at.time < clocks.block_met) return true;
  const Moment here = this_moment();
  for (uint32_t f = clocks.last_fence; f && fences[f].at.time > acquire.at.time; f = fences[f].earlier_in_block)
    if (fences[f].acquires && (fences[f].device_wide || own_block) && fences[f].at.precedes(here) &&
        acquire.at.precedes(fences[f].at))
      return true;
  return false;
}

// Looks at all that the atomics before `from` have seen. What those had seen is left for later.
bool search(const Moment& from, uint32_t last, uint32_t own, Access access, bool needs_fence = false) {
  for (uint32_t acquire = last; acquire; acquire = atomics[acquire].earlier_in_block) {
    if (atomics[acquire].searched_from == searches || !atomics[acquire].at.precedes(from)) continue;
    if (needs_fence && !acquired(atomics[acquire], access)) continue;
    atomics[acquire].searched_from = searches;
    for (uint32_t release = atomics[acquire].earlier_at_address;
         release && atomics[release].searched_to != searches; release = atomics[release].earlier_at_address) {
      atomics[release].searched_to = searches;
      if (!atomics[release].writes) continue;
      const Handover handover{release, own ? own : acquire};
      if (publishes(atomics[release], access)) return last_handover = handover, true;
      unsearched.add(handover);
    }
  }
  return false;
}

// Whether a chain of atomics leads from the access to this thread. It is searched for only when two
// accesses conflict, so a kernel that shares nothing pays nothing.
bool handed_over(Access access, bool needs_fence) {
  launch->handed_over = 1;
  const Moment here = this_moment();
  if (last_handover.release && atomics[last_handover.acquire].at.precedes(here) &&
      publishes(atomics[last_handover.release], access) &&
      (!needs_fence || acquired(atomics[last_handover.acquire], access)))
    return true;
  ++searches, unsearched.count = 0;
  if (search(here, clocks.last_atomic, 0, access, needs_fence)) return true;
  for (uint64_t i = 0; i < unsearched.count; ++i) {
    const Handover next = unsearched[i];
    if (search(atomics[next.release].at, atomics[next.release].earlier_in_block, next.acquire, access)) return true;
  }
  return false;
}

}  // namespace
}  // namespace simulated
