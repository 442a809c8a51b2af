# failed on AMD EPYC: y[2, 3] is 1.1474609, expected 0.72359703 ± 0.053; 15 of 15 elements wrong: throughout
# hwbench replay DIR --kernel k.py:no_eps --backend cpu
# eps = 1e-06
# x has the strides [29, 1]
# weight has the strides [1]
# grad_y has the strides [29, 1]
version: 1
case: rms_norm[rows=3,cols=5,dtype=float16,values=tiny,layout=sliced,grad=true]
seed: 7
draw: 0
kernel: k.py:no_eps
buffers:
  x:
    role: input
    dtype: float16
    shape: [3, 5]
    file: inputs.safetensors
  weight:
    role: input
    dtype: float16
    shape: [5]
    file: inputs.safetensors
  grad_y:
    role: input
    dtype: float16
    shape: [3, 5]
    file: inputs.safetensors
  y:
    role: output
    dtype: float16
    shape: [3, 5]
    expected: expected.safetensors
  grad_x:
    role: output
    dtype: float16
    shape: [3, 5]
    expected: expected.safetensors
  grad_weight:
    role: output
    dtype: float16
    shape: [5]
    expected: expected.safetensors
