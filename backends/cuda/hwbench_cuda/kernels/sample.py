import math

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.argmax import argmax
from hwbench_cuda.kernels.logits import build_for
from hwbench_cuda.launch import launch
from hwbench_portable.operands import dense_rows, require
from hwbench_portable.sampling import in_float32_range, require_settings


def sample(
    device: CudaDevice,
    logits: Tensor,
    uniform: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
) -> Tensor:
    require_settings(logits, uniform, temperature, top_k, top_p)
    require(device, (logits, logits.shape))
    require(device, (uniform, uniform.shape))
    if temperature == 0 or top_k == 1:
        return argmax(device, logits)
    logits, (rows, vocab) = dense_rows(logits), logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    tensors = (logits, dense_rows(uniform.float()), tokens)
    sizes = (logits.stride(0), vocab, int(top_k) if top_k < vocab else 0)
    factors = map(in_float32_range, (math.log2(math.e) / temperature, top_p))
    launch(device, build_for("sample", device, logits), rows, *tensors, *sizes, *factors)
    return tokens
