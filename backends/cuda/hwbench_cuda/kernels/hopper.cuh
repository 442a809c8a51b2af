// Hopper's pipeline: TMA fills a ring of stages in shared memory, wgmma reads them, and mbarriers pass them
// back and forth. wgmma.py writes the wgmma instructions themselves, whose operands depend on the tile.
//
// A tile's rows are 128 bytes, and it starts on a multiple of 1024. TMA and wgmma both swizzle it: the 16-byte
// chunk c of row r lies at place c ^ r % 8.

#include "async_copies.cuh"
#include "fragments.cuh"

constexpr int ROW_BYTES = 128, WARPGROUP = 128;

__device__ inline int swizzled(unsigned row, unsigned chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

template <class Layout> __device__ inline Layout& shared_as() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  static_assert(sizeof(Layout) <= SHARED_BYTES);
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

struct Barrier {
  unsigned long long state;

  __device__ void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // At the same barrier of another block of the cluster.
  __device__ void arrive_in(int block) {
    asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                 ::"r"(shared_address(this)), "r"(block) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Once this thread's cp.async copies have landed.
  __device__ void arrive_after_fetches() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void wait(unsigned phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
};

// Where a thread is in a ring.
template <int SIZE> struct Cursor {
  unsigned stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == SIZE) stage = 0, phase ^= 1;
  }
};

template <int SIZE> struct Ring {
  Barrier filled[SIZE], emptied[SIZE];

  __device__ void open(int fillers, int readers) {
    for (int stage = 0; stage < SIZE; ++stage) {
      filled[stage].expect_arrivals(fillers);
      emptied[stage].expect_arrivals(readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  // Gives the barrier at which to announce the stage's contents.
  __device__ Barrier& await_room(Cursor<SIZE> at) {
    emptied[at.stage].wait(at.phase ^ 1);
    return filled[at.stage];
  }
  __device__ void await_contents(Cursor<SIZE> at) { filled[at.stage].wait(at.phase); }
  // A warp counts as one reader.
  __device__ void release(Cursor<SIZE> at) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied[at.stage].arrive();
  }
};

// TMA. A box that reaches outside its tensor is filled with zeros, and all of its bytes count.

struct alignas(64) TensorMap { unsigned long long opaque[16]; };

__device__ inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

__device__ inline void load_box(void* to, const TensorMap& map, Barrier& landed, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(row) : "memory");
}

__device__ inline void load_box(void* to, const TensorMap& map, Barrier& landed, int column, int head, int row, int page) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(head), "r"(row), "r"(page)
               : "memory");
}

// To the same place in both blocks of a cluster of two.
__device__ inline void multicast_box(void* to, const TensorMap& map, Barrier& landed, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&landed)), "r"(column), "r"(row),
               "h"((unsigned short)3) : "memory");
}

__device__ inline void store_box(const void* from, const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0]; cp.async.bulk.commit_group;"
               ::"r"(shared_address(from)), "l"(&map), "r"(column), "r"(row) : "memory");
}

// Until this thread's stores have left shared memory.
__device__ inline void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A block's barriers may be used by the others of its cluster once it has joined.
__device__ inline void join_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// To the same place in another block of the cluster, where the bytes count at `landed`.
__device__ inline void send(int block, float4* to, float4 values, Barrier& landed) {
  asm volatile("{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 at, %1, %2;"
               "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [at]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&landed)), "r"(block), "f"(values.x), "f"(values.y), "f"(values.z),
               "f"(values.w) : "memory");
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// wgmma

// `panel_bytes` matters to a transposed operand that is wider than one row: it is how far on its next 128 bytes lie.
__device__ inline unsigned long long descriptor(const void* tile, int panel_bytes = 16) {
  constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 8ull * ROW_BYTES / 16 << 32;
  return SWIZZLE_128 | EIGHT_ROWS | panel_bytes / 16 << 16 | (shared_address(tile) & 0x3ffff) / 16;
}

// From a descriptor's lower word, which counts in units of 16 bytes. A loop then adds to that alone.
__device__ inline unsigned long long descriptor_at(unsigned lower) {
  unsigned long long whole;
  asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(whole) : "r"(lower));
  return whole;
}

__device__ inline unsigned long long moved(unsigned long long descriptor, int bytes) {
  return descriptor & ~0xffffffffull | unsigned(descriptor) + bytes / 16;
}

// Keeps the compiler from moving a use of the registers across a wait, or a change of them across a start.
template <int COUNT> __device__ inline void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT> __device__ inline void pin(uint4 (&registers)[COUNT]) {
#pragma unroll
  for (uint4& r : registers) asm volatile("" : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)::"memory");
}

__device__ inline void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LATER_COMMITS> __device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER_COMMITS) : "memory");
}

// The loading warpgroup gives its registers to those that multiply.
template <int COUNT> __device__ inline void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> __device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

__device__ inline void sync_at(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
__device__ inline void arrive_at(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// Four matrices of 8 × 8 from a result's registers. Lane l gives the place of row l % 8 of matrix l / 8.
__device__ inline void store_matrices(void* to, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(to)), "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w) : "memory");
}
