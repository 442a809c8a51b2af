# python examples/replay/dump.py
# hwbench replay examples/replay/hip --kernel examples/replay/hip/row_means.hip:row_means \
#   --backend rocm --mode sim
version: 1
rtol: 1e-6  # The dump summed in another order.
buffers:
  x: {role: input, dtype: float32, shape: [5, 200], file: x.npy}
  means: {role: output, dtype: float32, shape: [5], expected: expected.safetensors}
launch:
  grid: [5]
  block: [128]
  arguments: [x, means, {int32: 200}]
