// Keeps the last accesses to each byte, and holds each new one against them.

#include <string.h>

namespace simulated {
namespace {

// `read` is one that a writer could still overtake, or a second writer of the same value.
struct History { Access write, read; };
// Apart, since few bytes ever meet an atomic. `oldest` is one that a plain access could overtake.
struct Updates { Access oldest, latest; uint32_t last_atomic; };

// An access, with the records of its bytes. Those from before `since` are another block's LDS.
struct Watched {
  char* bytes;
  Spot spot;
  History* history;
  Updates* updates;
  uint32_t since;
  bool is_plain_load;

  bool unordered(Access earlier) const { return earlier.time >= since && !in_order(earlier); }
  bool conflicts(Access earlier) const { return unordered(earlier) && !handed_over(earlier, is_plain_load); }
};

// A store is reported before it is made, so whether it changed a byte is known only later.
struct Rewrite { const char* byte; char before; Spot spot; Access access, earlier; };
List<Rewrite> rewrites;
bool any_updates;

[[noreturn]] void race(Spot spot, Access access, Access earlier) {
  launch->spot = spot, launch->site = site_of(access), launch->earlier = site_of(earlier);
  launch->lacks_acquire = access.kind == LOAD && handed_over(earlier, false);
  stop(RACE);
}

inline void settle_rewrites() {
  for (const Rewrite& rewrite : rewrites)
    if (*rewrite.byte != rewrite.before) race(rewrite.spot, rewrite.access, rewrite.earlier);
  rewrites.count = 0;
}

Spot from_byte(Spot spot, int64_t i) { return {spot.space, spot.offset + i, spot.bytes}; }

// Zeros in the first run. If other values give other results, the kernel depends on them.
void read_undefined(const Watched& at, int64_t first, int64_t count, Access access) {
  const uint64_t number = ++launch->undefined_reads;
  memset(at.bytes + first, number <= launch->poisoned_reads ? launch->poison : 0, count);
  if (number == 1 || number == launch->poisoned_reads)
    launch->undefined_site = site_of(access), launch->undefined_spot = from_byte(at.spot, first);
}

// Bytes from `first` that have the same history, which it returns as it is after this access.
template <Kind KIND> inline History after(const Watched& at, int64_t first, int64_t count, History was, Access access) {
  const bool overtakes_write = at.conflicts(was.write);
  if (KIND == STORE) {
    const bool overtakes_read = at.conflicts(was.read);
    if (overtakes_write || (overtakes_read && was.read.kind == STORE)) {
      const Access other = overtakes_write ? was.write : was.read;
      for (int64_t i = first; i < first + count; ++i)
        rewrites.add({at.bytes + i, at.bytes[i], from_byte(at.spot, i), access, other});
      return {access, other};
    }
    if (overtakes_read) race(from_byte(at.spot, first), access, was.read);
    return {access, {}};
  }
  if (overtakes_write) race(from_byte(at.spot, first), access, was.write);
  const bool is_lds = at.spot.space == STATIC_LDS || at.spot.space == DYNAMIC_LDS;
  if (is_lds && was.write.time < at.since && !(any_updates && at.updates[first].oldest.time >= at.since))
    read_undefined(at, first, count, access);
  if (KIND == ATOMIC) {
    if (was.read.kind != POLL && at.conflicts(was.read)) race(from_byte(at.spot, first), access, was.read);
    return was;
  }
  const bool keeps = at.unordered(was.read) && (KIND == POLL || was.read.kind != POLL);
  return {was.write, keeps ? was.read : access};
}

void against_atomics(const Watched& at, Access access) {
  for (int64_t i = 0; i < at.spot.bytes; ++i) {
    Updates& was = at.updates[i];
    const bool updated = was.oldest.time >= at.since;
    if (access.kind == ATOMIC) {
      if (!at.unordered(was.oldest)) was.oldest = access;
      was.latest = access;
    } else if (updated && access.kind == POLL) {
      was.latest = access;
    } else if (updated) {
      // After its own atomic, a thread has seen all those before it: so the last block may reset a counter.
      if (in_order(was.latest)) launch->handed_over |= !in_order(was.oldest);
      else if (at.conflicts(was.oldest)) race(from_byte(at.spot, i), access, was.oldest);
      else if (was.latest.kind != POLL && at.conflicts(was.latest)) race(from_byte(at.spot, i), access, was.latest);
      if (access.kind == STORE) was.oldest = was.latest = {};
    }
  }
}

template <Kind KIND> inline void look_for_races(const Watched& at, uint64_t code) {
  const Access access{now, uint64_t(place.lane), KIND, code};
  for (int64_t first = 0, end; first < at.spot.bytes; first = end) {
    const History was = at.history[first];
    for (end = first + 1; end < at.spot.bytes && !memcmp(&at.history[end], &was, sizeof was);) ++end;
    const History next = after<KIND>(at, first, end - first, was, access);
    if (memcmp(&next, &was, sizeof was))
      for (int64_t i = first; i < end; ++i) at.history[i] = next;
  }
  if (KIND == ATOMIC) any_updates = true;
  if (any_updates) against_atomics(at, access);
  if (KIND == ATOMIC || (KIND == POLL && any_updates)) note_atomic(at.updates->last_atomic, at.since, KIND == ATOMIC);
}

}  // namespace
}  // namespace simulated
