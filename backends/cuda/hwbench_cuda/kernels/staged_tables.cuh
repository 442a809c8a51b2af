// Brings a format's tables into shared memory, without waiting for them.
#include "async_copies.cuh"
#include "tables.cuh"

// Each entry comes from memory once, and the thread that fetched it makes its copies.
template <int ENTRIES, int COPIES> struct StagedTable {
  Byte* entries;

  __device__ void fetch(const Byte* from) const {
    if (COPIES == 1) share<ENTRIES / 4>([&](unsigned i) { fetch_16(entries + 16 * i, from + 16 * i); });
    else share<ENTRIES>([&](unsigned i) { fetch_word(quad(i, 0), from + 4 * i); });
  }

  __device__ void finish() const {
    if (COPIES == 1) return;
    share<ENTRIES>([&](unsigned i) {
      const unsigned entry = quad(i, 0)->x;
#pragma unroll
      for (int q = 0; q < QUADS; ++q) *quad(i, q) = {entry, entry, entry, entry};
    });
  }

 private:
  static constexpr int QUADS = (COPIES + 3) / 4;

  template <int COUNT, class Work> __device__ static void share(Work work) {
#pragma unroll
    for (int first = 0; first < COUNT; first += THREADS)
      if (first + int(threadIdx.x) < COUNT) work(first + threadIdx.x);
  }

  // Neighbouring threads start at different banks.
  __device__ uint4* quad(unsigned i, int q) const {
    return reinterpret_cast<uint4*>(entries) + i * QUADS + (q + i * QUADS / 8) % QUADS;
  }
};

struct StagedTables {
  StagedTable<CODEBOOK_ENTRIES, CODEBOOK_COPIES> codebook;
  StagedTable<SIGN_ENTRIES, SIGN_COPIES> signs;

  __device__ explicit StagedTables(Byte* both) : codebook{both}, signs{both + Tables::CODEBOOK_BYTES} {}
  __device__ void fetch(const Byte* from) const { codebook.fetch(from), signs.fetch(from + 4 * CODEBOOK_ENTRIES); }
  __device__ void finish() const { codebook.finish(), signs.finish(); }
};
