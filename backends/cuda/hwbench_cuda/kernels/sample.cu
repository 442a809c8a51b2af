// sample, in one launch and without sorting the vocabulary. A cluster of blocks takes each row.
//
// Every draw is an exponential race (the Gumbel-max trick without its logarithm): each entrant waits
// an exponential time, at the rate of its weight, and the first to finish wins. That needs only an
// argmax, and a weight of 0 never wins.
#include "top_k.cuh"

struct Drawing {
  float scale, top_p;  // The scale is log2(e) / temperature.
  unsigned seed;

  __device__ float weight(float logit, float peak) const {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"((logit - peak) * scale));
    return power;
  }

  __device__ KeyIndex entry(int race, int entrant, float weight) const {
    if (!(weight > 0)) return 0;
    Bits64 bits = (Bits64(seed) << 32 | unsigned(entrant)) + (race + 1) * 0x27BB2EE687B0B0FDull;
#pragma unroll
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0x5851F42D4C957F2Dull;
    // The short waits decide a race, and log1p keeps their precision.
    const float wait = -log1pf((float(unsigned(bits >> 32)) + 0.5f) * -0x1p-32f);
    return key_index_of(__float_as_uint(__fdividef(weight, wait)), entrant);
  }
};

// For the first block alone. Ranking the shortlist first makes its sums repeatable.
__device__ inline KeyIndex draw_from_shortlist(TopK& top, int count, int k, RowReduce& reduce,
                                               const Drawing& drawing) {
  __shared__ alignas(16) float ranked_weights[MOST_K_SHORTLISTED];
  KeyIndex own = 0, first = 0;
  int rank = k;
  float weight = 0;
  if (threadIdx.x < count) {
    own = top.shortlist[threadIdx.x];
    rank = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
      rank += top.shortlist[other] > own;
      first = max(first, top.shortlist[other]);
    }
    weight = rank == 0 ? 1 : drawing.weight(logit_of(own), logit_of(first));
    if (rank < k) ranked_weights[rank] = weight;
  }
  bool kept = rank < k;
  if (drawing.top_p < 1) {
    __syncthreads();
    if (kept) {
      float ahead = 0, total = 0;
#pragma unroll 8
      for (int other = 0; other < min(count, k); ++other) {
        if (other == rank) ahead = total;
        total += ranked_weights[other];
      }
      kept = ahead < drawing.top_p * total;
    }
  }
  return reduce.over_block({kept ? drawing.entry(0, index_of(own), weight) : 0}).best;
}

// The mass of this thread's tokens that rank above `pivot`.
__device__ inline float mass_ahead(Logits& logits, KeyIndex pivot, float peak, const Drawing& drawing) {
  // Comparing the floats takes half of the instructions that comparing KeyIndex values does.
  const float level = logit_of(pivot), above = value_of((pivot >> 32) + 1);
  float mass = 0;
  logits.pass([&](const Pack& pack, int at) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float weight = drawing.weight(pack[i], peak);
      if (reaches(pack[i], i < index_of(pivot) - at ? level : above)) mass += weight;
    }
  });
  return mass;
}

// Top-p by rejection sampling, which never finds the cutoff. A token is drawn from those above
// `pivot`, and is kept if the mass ahead of it is under top_p. Otherwise the next is drawn from those
// ahead of it, which include the whole kept set. It takes about 1 + ln(1 / top_p) draws, and a pass
// over the row for each.
__device__ inline KeyIndex draw_by_rejection(Logits& logits, KeyIndex pivot, float mass, float peak,
                                             RowReduce& reduce, const Drawing& drawing) {
  KeyIndex drawn = 0;
  float limit = 0;
  for (int race = 0;; race += 2) {
    // First a thread by its mass, then one of its tokens. Every block finds the same.
    const MaxAndSum ahead = reduce.over_row({drawing.entry(race, thread_in_row(), mass), mass});
    if (race == 0) limit = drawing.top_p * ahead.sum;
    if (!ahead.best || !(ahead.sum >= limit)) return drawn;
    KeyIndex best = 0;
    for (int nth = threadIdx.x; nth < logits.packs_a_thread() * VECTOR; nth += THREADS) {
      const int token = Logits::token_of(index_of(ahead.best), nth);
      if (logits.holds(token) && key_index_of(key_of(logits[token]), token) > pivot)
        best = max(best, drawing.entry(race + 1, token, drawing.weight(logits[token], peak)));
    }
    best = reduce.over_block({best}).best;
    if (!best || drawing.top_p == 1) return best;
    drawn = pivot = key_index_of(key_of(logits[index_of(best)]), index_of(best));
    mass = mass_ahead(logits, pivot, peak, drawing);
  }
}

// top_k is below the vocabulary, or 0 to keep all.
ROW_KERNEL __launch_bounds__(THREADS, 1024 / THREADS)
sample(const Element* __restrict__ rows, const float* __restrict__ uniform,
       long long* __restrict__ tokens, long long stride, long long vocab, long long top_k,
       float scale, float top_p) {
  __shared__ RowReduce::Shared reduce_storage;
  __shared__ TopK top;
  const Drawing drawing{scale, top_p, __float_as_uint(uniform[row_index()])};
  Logits logits{rows + row_index() * stride, int(vocab)};
  top.clear();
  RowReduce reduce(reduce_storage);
  const auto write = [&](KeyIndex drawn) {
    // A row with no finite logit has no winner, and still gets one of its tokens.
    if (thread_in_row() == 0) tokens[row_index()] = drawn ? index_of(drawn) : 0;
  };

  float own_peak, mass = 0;
  if (top_k) {
    own_peak = value_of(LOWEST_FINITE_KEY - 1);
    logits.pass([&](const Pack& pack, int) { own_peak = larger(own_peak, largest(pack)); });
    if (top_k <= MOST_K_SHORTLISTED) {
      const int count = top.make_shortlist(logits, reduce, key_of(own_peak), top_k);
      if (count <= LONGEST_SHORTLIST) {
        if (block_in_cluster() == 0) write(draw_from_shortlist(top, count, top_k, reduce, drawing));
        return;
      }
    }
  } else {
    // Finite, since a pack of -inf would otherwise give inf - inf.
    own_peak = value_of(LOWEST_FINITE_KEY);
    logits.pass([&](const Pack& pack, int) {
      const float raised = larger(own_peak, largest(pack));
      mass *= drawing.weight(own_peak, raised);
      own_peak = raised;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) mass += drawing.weight(pack[i], raised);
    });
  }
  const float peak = value_of(reduce.over_row({key_of(own_peak)}).best);
  const KeyIndex pivot = top_k ? top.radix_select(logits, reduce, top_k) : 0;
  mass = top_k ? mass_ahead(logits, pivot, peak, drawing) : mass * drawing.weight(own_peak, peak);
  write(draw_by_rejection(logits, pivot, mass, peak, reduce, drawing));
}
