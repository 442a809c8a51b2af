// dequantize. Rows hold whole blocks, so all of them together are one long row. A warp takes 32
// units, and passes both their bytes and their codes through shared memory to keep its accesses wide.
#include "blocks.cuh"

constexpr int WARPS = THREADS / 32, WARP_HALVES = 32 * UNIT_BYTES / 2;
constexpr int SIGN = Decoded::NEGATED ? -1 : 1;

extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize(const unsigned short* blocks, float4* values, const Byte* table_bytes, long long parts) {
  __shared__ __align__(16) unsigned short bytes[WARPS][WARP_HALVES + 8];
  // Eight words of codes and two scales, in rows of an odd length that spreads them over the banks.
  __shared__ unsigned decoded[WARPS][32][11];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const long long first_unit = ((long long)blockIdx.x * WARPS + warp) * 32;
  const long long parts_left = parts - first_unit * UNIT_PARTS;
  const int own_parts = max(min(parts_left, 32ll * UNIT_PARTS), 0ll);

#pragma unroll
  for (int i = 0; i < WARP_HALVES; i += 32)
    if (i + lane < own_parts * UNIT_BYTES / UNIT_PARTS / 2)
      bytes[warp][i + lane] = blocks[first_unit * (UNIT_BYTES / 2) + i + lane];
  __syncwarp();
  Unit unit;
  unit.read_shared<2>(reinterpret_cast<Byte*>(bytes[warp]) + lane * UNIT_BYTES, lane * UNIT_BYTES % 4);

#pragma unroll
  for (int n = 0; n < UNIT_PARTS; ++n) {
    const Part part(unit, n, Tables(table_bytes));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) decoded[warp][lane][i] = part.codes[i];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      decoded[warp][lane][8 + half] =
          __float_as_uint(SIGN * part.side.scales[half % Decoded::SCALES] * part.side.factor);
    __syncwarp();
#pragma unroll
    for (int four = 0; four < 32; four += 4) {
      const int owner = four + lane / 8, at = owner * UNIT_PARTS + n;
      const unsigned codes = decoded[warp][owner][lane % 8];
      const float scale = __uint_as_float(decoded[warp][owner][8 + lane % 8 / 4]);
      const auto value = [&](int i) { return scale * (SIGN * (int(codes << 24 - 8 * i) >> 24)); };
      if (at < own_parts)
        values[(first_unit * UNIT_PARTS + at) * 8 + lane % 8] = {value(0), value(1), value(2), value(3)};
    }
  }
}
