import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.logits import build_for
from hwbench_cuda.launch import launch
from hwbench_portable.operands import dense_rows, require
from hwbench_portable.sampling import require_logits


def argmax(device: CudaDevice, logits: Tensor) -> Tensor:
    require_logits(logits)
    require(device, (logits, logits.shape))
    logits, (rows, vocab) = dense_rows(logits), logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    build = build_for("argmax", device, logits)
    launch(device, build, rows, logits, tokens, logits.stride(0), vocab)
    return tokens
