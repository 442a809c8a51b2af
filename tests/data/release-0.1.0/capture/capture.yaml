# failed on AMD EPYC: y[1, 0] is 0.42260742, expected 0.28166177 ± 0.0012; 10 of 10 elements wrong: throughout
# hwbench replay DIR --kernel wrong.py:softmax --backend cpu
version: 1
case: softmax[rows=2,cols=5,dtype=float16]
seed: 0
draw: 0
kernel: wrong.py:softmax
buffers:
  x:
    role: input
    dtype: float16
    shape: [2, 5]
    file: inputs.safetensors
  y:
    role: output
    dtype: float16
    shape: [2, 5]
    expected: expected.safetensors
