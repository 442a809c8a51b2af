"""The built-in ops. Each file holds one: arguments, cases, reference, cost and mutants."""

from importlib import import_module

import hwbench

_OPS = (
    "sum_lstm",
    "rms_norm",
    "softmax",
    "matmul",
    "embedding",
    "rope",
    "attention",
    "swiglu",
    "cross_entropy",
    "clip_grad_norm",
    "adamw",
    "argmax",
    "sample",
    "dequantize",
    "quantize_q8_1",
    "quant_matvec",
    "expert_grouped",
    "quantize_fp8",
    "scaled_matmul",
    "w4a16_matmul",
    "route",
    "moe",
    "swin_stage",
    "add_rms_norm",
    "append_kv",
    "paged_attention",
)


@hwbench.hookimpl
def hwbench_ops() -> list[hwbench.Op]:
    return [import_module(f"{__name__}.{name}").OP for name in _OPS]
