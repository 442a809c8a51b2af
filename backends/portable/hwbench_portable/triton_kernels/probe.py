"""The least kernel, to find out whether Triton can build and launch anything for a device."""

import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(flag: tl.tensor) -> None:
    tl.store(flag, 1)


def launch(torch_device: str) -> None:
    _kernel[(1,)](torch.empty(1, dtype=torch.int32, device=torch_device))
