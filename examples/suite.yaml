version: 1
cases:
  - op: rms_norm
    rows: [1, 16]
    cols: {from: 256, to: 1024, times: 2}
    dtype: [fp16, bf16]
    eps: 1e-5

  - op: softmax
    rows: 4
    cols: {from: 126, to: 130}
    kernels: [triton, my_softmax.py:softmax]
    rtol: 2e-3
    atol: 1e-6

  - matmul[m=16,n=64,k=512,dtype=float32]
