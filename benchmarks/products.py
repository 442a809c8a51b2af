"""FP8, 4-bit and expert products beside their peers: `python benchmarks/products.py [OP ...]`.

It needs Hopper and torch 2.11, and takes DeepGEMM and Humming too if they are installed. hwbench
judges our kernels, and the peers that compute the op as it is defined. The others only have to
agree with ours. A peer that does not run or agree is reported, and left out. A peer's operands are
put into its own layout before it is timed. The sides are then timed in turns, from a cold cache.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import hwbench
from hwbench_portable.torch_kernels.low_precision import decoded_fp8, decoded_w4
from turns import (
    calls_of,
    cases_named,
    checked_floors,
    kernel_of,
    median_times,
    print_comparison,
    print_comparison_header,
    print_device,
)

Call = Callable[[], Any]
Peer = Callable[..., Call]
"""From the op's arguments, the call to time."""


def cublaslt(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Call:
    m = len(a)
    if a_scales.shape[1] > 1:
        # With scales by block it takes rows in fours.
        rows = torch.arange(m + -m % 4, device=a.device) % m
        a, a_scales = a.view(torch.uint8)[rows].view(a.dtype), a_scales[rows]
    by_column = a_scales.T.contiguous().T
    return lambda: torch._scaled_mm(a, b.T, by_column, b_scales.T, out_dtype=torch.bfloat16)[:m]


def deepgemm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Call:
    import deep_gemm

    by_column = deep_gemm.get_mn_major_tma_aligned_tensor(a_scales)
    c = a.new_empty((len(a), len(b)), dtype=torch.bfloat16)

    def call() -> Tensor:
        deep_gemm.fp8_gemm_nt((a, by_column), (b, b_scales), c, compiled_dims="nk")
        return c

    return call


def cublas_for_fp8(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Call:
    left, right = decoded_fp8(a, a_scales).bfloat16(), decoded_fp8(b, b_scales).bfloat16()
    return partial(torch.mm, left, right.T)


def cublas_for_w4(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Call:
    return partial(torch.mm, a, decoded_w4(codes, scales, format).T)


def humming(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Call:
    from humming.layer import HummingLayer

    int4, mxfp4 = {"dtype": "int4", "group_size": 128}, {"quant_method": "mxfp4"}
    layer = HummingLayer(
        len(codes), a.shape[1], int4 if format == "int4" else mxfp4, torch_dtype=a.dtype
    ).cuda()
    layer.load_from_tensors({"weight": codes.view(layer.weight.dtype), "weight_scale": scales})
    layer.transform()
    return partial(layer, a)


def by_grouped_mm(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor, **_: None
) -> Tensor:
    """For bfloat16, and ids that all name experts."""
    ranked, order = ids.flatten().sort()
    experts = torch.arange(len(w_down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(ranked, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_gate_up.mT, ends).chunk(2, 1)
    parts = torch._grouped_mm(silu(gate) * up, w_down.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (parts[places.view(ids.shape)] * weights[..., None]).sum(1).to(x.dtype)


def by_topk(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    """It breaks ties as it likes, so only its weights are compared."""
    weights, ids = logits.float().softmax(1).topk(top_k)
    return weights / weights.sum(1, keepdim=True) if renormalise else weights, ids.int()


def eager(function: Callable[..., Any]) -> Peer:
    return lambda **arguments: partial(function, **arguments)


def compiled(function: Callable[..., Any]) -> Peer:
    return eager(torch.compile(function, fullgraph=True, dynamic=False))


def peers_of(case: str) -> tuple[dict[str, Peer], dict[str, Peer]]:
    """Those that hwbench judges, and those that have to agree."""
    op = case.partition("[")[0]
    if op == "scaled_matmul":
        is_by_block = "scale_format=row" not in case and "scale_format=tensor" not in case
        installed = {"DeepGEMM": deepgemm} if find_spec("deep_gemm") and is_by_block else {}
        return {"cuBLASLt": cublaslt, **installed}, {"cuBLAS in bfloat16": cublas_for_fp8}
    if op == "w4a16_matmul":
        four_bit = {"Humming": humming} if find_spec("humming") else {}
        return {}, {"cuBLAS in bfloat16": cublas_for_w4, **four_bit}
    if op == "moe":
        grouped = {"_grouped_mm": eager(by_grouped_mm), "compiled": compiled(by_grouped_mm)}
        return {} if "format=fp8" in case else grouped, {}
    others = {"topk, compiled": compiled(by_topk)} if op == "route" else {}
    return {"torch.compile": eager(kernel_of(case, "torch-compile"))}, others


UP, QWEN3_30B_A3B = "n=12288,k=4096", "experts=128,top_k=8,hidden=2048,ff=768"
CASES = [
    *(f"scaled_matmul[m={m},{UP},scale_format=block]" for m in (1, 16, 32, 64, 128, 4096)),
    *(f"scaled_matmul[m=4096,{UP},scale_format={format}]" for format in ("row", "tensor")),
    *(f"w4a16_matmul[m={m},{UP},format=int4]" for m in (1, 16, 32)),
    f"w4a16_matmul[m=16,{UP},format=mxfp4]",
    *(f"moe[tokens={tokens},{QWEN3_30B_A3B},format=bfloat16]" for tokens in (1, 16, 2048)),
    *(f"moe[tokens={tokens},{QWEN3_30B_A3B},format=fp8]" for tokens in (1, 4, 16, 256)),
    *(f"route[tokens={tokens},experts=128]" for tokens in (16, 2048)),
    *(f"quantize_fp8[rows={rows},k=4096]" for rows in (16, 4096)),
]


def require_agreement(ours: Any, theirs: Any) -> None:
    one, other = ((x[0] if isinstance(x, tuple) else x).float() for x in (ours, theirs))
    distance = float((other - one).norm() / one.norm())
    assert distance < 0.01, f"it is {distance:.1%} from ours"


def right_sides(case: str, kernels: list[str]) -> dict[str, Call]:
    op, arguments = case.partition("[")[0], hwbench.open_backend("cuda").arguments(case)
    sides, (judged, compared) = calls_of(case, kernels, arguments), peers_of(case)
    for name, peer in {**judged, **compared}.items():
        try:
            if name in judged:
                hwbench.check(op, called(peer), backend="cuda", case=case, shrink=False)
            else:
                require_agreement(sides["triton"](), peer(**arguments)())
            sides[name] = peer(**arguments)
        except Exception as fault:
            print(f"{name} is left out of {case}: {fault}", file=sys.stderr)
    return sides


def called(peer: Peer) -> Callable[..., Any]:
    return lambda **arguments: peer(**arguments)()


def main() -> None:
    cases = cases_named(CASES)
    checked = checked_floors(sorted({case.partition("[")[0] for case in cases}), case=cases)
    # Ours are built first: torch.compile may switch Triton to torch's own ptxas for the process.
    for case in checked:
        kernel_of(case, "triton")(**hwbench.open_backend("cuda").arguments(case))
    print_device()
    print_comparison_header()
    for case, (floor, kernels) in checked.items():
        print_comparison(case, floor, median_times(right_sides(case, kernels)))


if __name__ == "__main__":
    main()
