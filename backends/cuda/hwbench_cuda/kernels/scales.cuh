// The float32 scales of an FP8 matrix. A step is 128 of k, and a stride is 0 where the scale does not change.

constexpr int SCALE_BLOCK = 128;
constexpr float LARGEST_CODE = 448;

// It mirrors `scales_of` in hopper.py.
struct Scales {
  const float* first;
  int row_stride, step_stride;

  __device__ const float* at(int row, int step) const { return first + (long long)row * row_stride + (long long)step * step_stride; }
};
