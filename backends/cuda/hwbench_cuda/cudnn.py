"""cuDNN's fused attention, through torch. On Hopper it outruns Triton, and it has a gradient."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hwbench import Device
from hwbench_portable.operands import MOST_BATCHES, aligned, attention_operands


def attention(device: Device, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in attention_operands(device, q, k, v))
    if len(q) > MOST_BATCHES:
        raise NotImplementedError(f"needs a batch of at most {MOST_BATCHES}")
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        if not torch.backends.cuda.can_use_cudnn_attention(call):
            raise NotImplementedError("cuDNN does not take this dtype, head_dim or length")
        o = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=True
        ).transpose(1, 2)
    if o.requires_grad:
        o.register_hook(aligned)
    return o
