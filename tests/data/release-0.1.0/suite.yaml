version: 1
cases:
  - {op: matmul, m: 4, n: 6, k: 8, dtype: float32, grad: true, calls: 1}
  - {op: softmax, rows: 4, cols: 6, dtype: float32, grad: true, calls: 1}
# Left out (1x) softmax: it is not over the last axis
