// The mean of each row, a block to a row. It suits waves of 32 lanes and of 64.
#include <hip/hip_runtime.h>

extern "C" __global__ void row_means(const float* x, float* means, int cols) {
  __shared__ float wave_sums[32];
  float sum = 0;
  for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += x[blockIdx.x * cols + col];
  for (int apart = warpSize / 2; apart > 0; apart /= 2) sum += __shfl_xor(sum, apart);
  if (threadIdx.x % warpSize == 0) wave_sums[threadIdx.x / warpSize] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (unsigned wave = 1; wave < blockDim.x / warpSize; ++wave) sum += wave_sums[wave];
    means[blockIdx.x] = sum / cols;
  }
}
