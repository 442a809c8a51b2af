# python examples/replay/dump.py
# hwbench replay examples/replay/cuda --kernel examples/replay/cuda/blend.cu:blend
version: 1
buffers:
  frame: {role: input, dtype: uint8, shape: [6, 10, 4], file: frame.bin}
  history:
    role: inplace
    dtype: uint8
    shape: [6, 10, 4]
    file: history.bin
    expected: history_after.bin
    ignore: {axis: -1, at: 3}
scalars:
  weight: 64
launch:
  grid: [2]
  block: [32]
  arguments: [frame, history, {int32: 60}, {int32: weight}]
