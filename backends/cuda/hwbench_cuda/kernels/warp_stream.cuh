// A warp's weights on their way through its SLOTS places in shared memory. They are fetched in aligned runs of
// 16 bytes, and so keep their skew.
#include "async_copies.cuh"
#include "unit_sums.cuh"

class WarpStream {
 public:
  // With room for the skew, and for the word that a decoder may touch past the last unit.
  static constexpr int SLOT_BYTES = 32 * UNIT_BYTES + 32, BYTES = SLOTS * SLOT_BYTES;

  // The warp has `span` bytes of every `stride`, from `first` until `bytes` are gone. `readable` are in the matrix.
  __device__ WarpStream(Byte* slots, const Byte* first, int span, int stride, int bytes, int readable)
      : slots(slots), first(first), span(span), stride(stride), bytes(span > 0 ? bytes : 0),
        in_whole_runs(readable - skew_of(first + readable)) {}

  __device__ bool has(int step) const { return step * stride < bytes; }

  // Closes a batch, even if there is no such step.
  __device__ void request(unsigned step) const {
    if (has(step)) {
      const int start = step * stride - skew_of(first + step * stride), end = min(int(step) * stride + span, bytes);
      const int lane = threadIdx.x % 32, wanted = min(end, in_whole_runs) - start;
      const Byte* from = first + start;
      Byte* to = slots + step % SLOTS * SLOT_BYTES;
#pragma unroll
      for (int at = 0; at < 32 * UNIT_BYTES + 16 - ALIGNMENT; at += 32 * 16)
        fetch_16(to + 16 * lane + at, from + 16 * lane + at, at < wanted - 16 * lane);
      // Here a whole run would reach past the matrix.
      if (ALIGNMENT < 16 && lane < end - in_whole_runs) to[wanted + lane] = from[wanted + lane];
    }
    close_batch();
  }

  __device__ const Byte* arrived(unsigned step) const {
    await<SLOTS - 1>();
    __syncwarp();
    return slots + step % SLOTS * SLOT_BYTES + skew_of(first + step * stride);
  }

 private:
  Byte* slots;
  const Byte* first;
  int span, stride, bytes, in_whole_runs;
};
