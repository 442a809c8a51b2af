// Blends an RGBA frame into its history, a thread to a pixel. `weight` is out of 256.
__global__ void blend(const unsigned char* __restrict__ frame, unsigned char* history, int pixels,
                      int weight) {
  int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= pixels) return;
  for (int at = 4 * pixel; at < 4 * pixel + 3; ++at)
    history[at] = (frame[at] * weight + history[at] * (256 - weight) + 128) >> 8;
}
