// Reduces to a sum and a maximum over a block, or over the cluster of blocks that shares a row.
// Sums are always taken in the same order.
#include "common.cuh"

using Bits64 = unsigned long long;

__device__ inline unsigned block_in_cluster() { return blockIdx.x % CLUSTER; }

#if CLUSTER == 1
__device__ inline void sync_cluster() { __syncthreads(); }
template <class T> __device__ T read_from(unsigned, const T& shared) { return shared; }
#else
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Reads distributed shared memory. That block must not end before a later sync_cluster().
template <class T> __device__ T read_from(unsigned block, const T& shared) {
  const T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(&shared), "r"(block));
  return *remote;
}
#endif

struct alignas(16) MaxAndSum {
  Bits64 best;
  float sum = 0;
};

__device__ inline MaxAndSum over_warp(MaxAndSum own) {
  const unsigned high = own.best >> 32, highest = __reduce_max_sync(~0u, high);
  const unsigned low = __reduce_max_sync(~0u, high == highest ? unsigned(own.best) : 0);
  return {Bits64(highest) << 32 | low, lane_sum<32>(own.sum)};
}

// Every thread of the cluster makes one, and makes the same calls of over_row().
class RowReduce {
 public:
  // Double-buffered, so that a slow warp may still read the previous call's values.
  struct Shared {
    Bits64 warp_bests[2][WARPS];
    float warp_sums[2][WARPS];
    alignas(16) Bits64 from_blocks[2][CLUSTER][2];
    Bits64 barriers[2];
  };

  // It also makes earlier writes to shared memory visible to the block.
  __device__ explicit RowReduce(Shared& shared) : shared(shared) {
#if CLUSTER > 1
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                   ::"r"(Sums::address(&shared.barriers[threadIdx.x])) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#else
    __syncthreads();
#endif
  }

  __device__ MaxAndSum over_block(MaxAndSum own) {
    const unsigned copy = block_calls++ % 2, lane = threadIdx.x % 32;
    own = over_warp(own);
    if (lane == 0) {
      shared.warp_bests[copy][threadIdx.x / 32] = own.best;
      shared.warp_sums[copy][threadIdx.x / 32] = own.sum;
    }
    __syncthreads();
    return over_warp(lane < WARPS ? MaxAndSum{shared.warp_bests[copy][lane], shared.warp_sums[copy][lane]}
                                  : MaxAndSum{});
  }

#if CLUSTER == 1
  __device__ MaxAndSum over_row(MaxAndSum own) { return over_block(own); }
#else
  // By st.async, as in RowSums: sync_cluster() would empty the L1 cache, which holds the row.
  __device__ MaxAndSum over_row(MaxAndSum own) {
    own = over_block(own);
    const unsigned copy = row_calls % 2, phase = row_calls / 2 % 2;
    ++row_calls;
    const unsigned barrier = Sums::address(&shared.barriers[copy]);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   ::"r"(barrier), "n"(CLUSTER * 16) : "memory");
    if (threadIdx.x < CLUSTER)
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b64 [%0], {%1, %2}, [%3];"
          ::"r"(Sums::address_in(threadIdx.x, shared.from_blocks[copy][block_in_cluster()])),
          "l"(own.best), "l"(Bits64(__float_as_uint(own.sum))),
          "r"(Sums::address_in(threadIdx.x, &shared.barriers[copy])) : "memory");
    Sums::wait_for(barrier, phase);
    MaxAndSum all{};
#pragma unroll
    for (const auto& message : shared.from_blocks[copy])
      all = {max(all.best, message[0]), all.sum + __uint_as_float(unsigned(message[1]))};
    return all;
  }
#endif

 private:
  using Sums = RowSums<1>;
  Shared& shared;
  unsigned block_calls = 0, row_calls = 0;
};
