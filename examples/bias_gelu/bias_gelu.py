"""An op of your own is a PyTorch function, and a function that makes its arguments."""

import torch
from torch import Tensor


def reference(x: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x + bias)


def inputs(
    rows: int = 32, cols: int = 4096, dtype: torch.dtype = torch.float16
) -> dict[str, Tensor]:
    return {"x": torch.randn(rows, cols, dtype=dtype), "bias": torch.randn(cols, dtype=dtype)}
