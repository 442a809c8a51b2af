// What the row kernels share. It needs no CUDA header, so NVRTC alone can compile it.
//
// The build defines ELEMENT (Half, BFloat16 or float), VECTOR (elements in one load), THREADS,
// CLUSTER (blocks that share a row) and PACKS (loads that a thread keeps in registers).

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
using Element = ELEMENT;

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

__device__ inline void narrow(float x, float& out) { out = x; }
__device__ inline void narrow(float x, Half& out) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
}
__device__ inline void narrow(float x, BFloat16& out) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
}

template <int BYTES> struct WordOf;
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<16> { using Type = uint4; };
using Word = WordOf<VECTOR * sizeof(Element)>::Type;

// VECTOR contiguous elements, moved by one vectorised load or store.
union Pack {
  Word word;
  Element elements[VECTOR];

  __device__ float operator[](int i) const { return widen(elements[i]); }
  __device__ void set(int i, float value) { narrow(value, elements[i]); }
};

__device__ inline Pack load(const Element* at) { return {__ldg(reinterpret_cast<const Word*>(at))}; }

// For data read once. Evict-first keeps room in the cache for the outputs.
__device__ inline Pack load_once(const Element* at) {
  return {__ldcs(reinterpret_cast<const Word*>(at))};
}

__device__ inline void store(Element* at, Pack pack) { *reinterpret_cast<Word*>(at) = pack.word; }

constexpr int WARPS = THREADS / 32;
constexpr int ROW_THREADS = CLUSTER * THREADS;

__device__ inline long long row_index() { return blockIdx.x / CLUSTER; }

// The first column of this thread's pack number `pack`.
__device__ inline int column_of(int pack) {
  return (pack * ROW_THREADS + blockIdx.x % CLUSTER * THREADS + threadIdx.x) * VECTOR;
}

template <int LANES> __device__ inline float lane_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// STAGES sums over all the threads of a row, always in the same order. It lives in shared memory.
// Call open() at the start, connect() before the first total(), and total() once for each stage.
template <int STAGES> struct RowSums {
  static constexpr int PARTS = CLUSTER * WARPS;
  alignas(16) float parts[STAGES][PARTS];

#if CLUSTER == 1
  __device__ void open() {}
  __device__ void connect() {}
  __device__ void share(int stage, float warp_total) {
    if (threadIdx.x % 32 == 0) parts[stage][threadIdx.x / 32] = warp_total;
    __syncthreads();
  }
#else
  // Each warp writes its total into every block of the cluster through distributed shared memory
  // (st.async), and the arriving bytes complete that block's mbarrier. That is one hop, where a
  // cluster barrier and a remote read are three.
  // A block has received all that is sent to it before it ends, so none writes to a finished one.
  unsigned long long barriers[STAGES];

  __device__ static unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

  __device__ static unsigned address_in(unsigned block, const void* shared) {
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address(shared)), "r"(block));
    return remote;
  }

  __device__ static void wait_for(unsigned barrier, unsigned phase) {
    unsigned arrived;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                   "  selp.u32 %0, 1, 0, p; }"
                   : "=r"(arrived) : "r"(barrier), "r"(phase) : "memory");
    } while (!arrived);
  }

  __device__ void open() {
    if (threadIdx.x < STAGES) {
      const unsigned barrier = address(&barriers[threadIdx.x]);
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier));
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;"
                   ::"r"(barrier), "n"(PARTS * 4));
      asm volatile("fence.mbarrier_init.release.cluster;");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  }

  __device__ void connect() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

  __device__ void share(int stage, float warp_total) {
    const unsigned lane = threadIdx.x % 32;
    if (lane < CLUSTER) {
      const float* part = &parts[stage][blockIdx.x % CLUSTER * WARPS + threadIdx.x / 32];
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                   ::"r"(address_in(lane, part)), "f"(warp_total),
                   "r"(address_in(lane, &barriers[stage])) : "memory");
    }
    wait_for(address(&barriers[stage]), 0);
  }
#endif

  __device__ float total(int stage, float value) {
    share(stage, lane_sum<32>(value));
    // Four lanes each add a quarter of the parts, so that only two shuffles remain.
    constexpr int LANES = PARTS < 4 ? PARTS : 4;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PARTS / LANES; ++i) sum += parts[stage][threadIdx.x % LANES * (PARTS / LANES) + i];
    return lane_sum<LANES>(sum);
  }
};

#if CLUSTER == 1
#define ROW_KERNEL extern "C" __global__ void
#else
#define ROW_KERNEL extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1)
#endif
