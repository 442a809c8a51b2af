"""The serving ops beside their peers: `python benchmarks/serving.py [OP|CASE]...` on an NVIDIA GPU.

It needs `flashinfer-python` 0.6.6, and by default runs the `models` suites. Our kernels are judged
by `hwbench run`, which also gives the floor. A peer that disagrees with them is marked, and left
out of the mean. All are then timed in turns, from a cold cache. FlashInfer's planning and its own
forms of the indices are not timed.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import geometric_mean
from typing import Any

import flashinfer
import torch
from torch import Tensor

import hwbench
from turns import (
    OURS,
    calls_of,
    checked_floors,
    median_times,
    print_comparison,
    print_comparison_header,
    print_device,
)

FP8 = torch.float8_e4m3fn
WORKSPACE_BYTES = 512 << 20
CACHES = ("k_cache", "v_cache")
INEXACT = "inexact"

Arguments = Mapping[str, Any]
Sides = Iterator[tuple[str, Callable[[], Any]]]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def plain_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    total = residual.float() + x
    residual.copy_(total)
    x.copy_(total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight)


def add_rms_norm_peers(given: Arguments) -> Sides:
    operands = [given[name] for name in ("x", "residual", "weight", "eps")]
    yield "flashinfer", partial(flashinfer.fused_add_rmsnorm, *operands)
    yield "torch-compile", partial(compiled(plain_add_rms_norm), *operands)


def plain_append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    """It skips no row, and the `models` cases have none to skip."""
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if cache.dtype == FP8:
            rows = (rows.float() / scale).clamp(-448, 448).to(FP8)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def append_kv_peers(given: Arguments) -> Sides:
    assert given["slots"].min() >= 0, "the peers cannot skip a row: use skips=false"
    yield "torch-compile", partial(compiled(plain_append_kv), **given)
    caches, slots = (given["k_cache"], given["v_cache"]), given["slots"]
    # FlashInfer copies bytes, and cannot quantise.
    if caches[0].dtype != FP8:
        # To it the cache is one sequence that has every page in order, so a position is a slot.
        pages, page_size = caches[0].shape[:2]
        table = (slots.new_tensor(part) for part in (range(pages), [0, pages], [page_size]))
        rows = (given["k"], given["v"], torch.zeros_like(slots), slots)
        yield "flashinfer", partial(flashinfer.append_paged_kv_cache, *rows, caches, *table)


def page_lists(table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's form of a table: the lists' starts, their pages, and each last page's keys."""
    counts = (lengths + page_size - 1) // page_size
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0).int()])
    pages = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    return starts, pages, (lengths - 1) % page_size + 1


def workspace() -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


class Pod:
    """It takes prefills and decoding steps apart. Parting and joining them is not timed."""

    def __init__(self, given: Arguments, caches: tuple[Tensor, ...], **options: Any) -> None:
        q, counts = given["q"], given["q_starts"].diff()
        page_size, kv_heads, width = caches[0].shape[1:]
        self.prefilled = (counts > 1).repeat_interleave(counts)
        self.operands = (q[self.prefilled], caches, q[~self.prefilled], caches)
        plan: list[Tensor] = []
        for chosen in (counts > 1, counts == 1):
            plan.append(torch.cat([counts.new_zeros(1), counts[chosen].cumsum(0).int()]))
            plan += page_lists(given["page_table"][chosen], given["kv_lengths"][chosen], page_size)
        self.wrapper = flashinfer.BatchPODWithPagedKVCacheWrapper(workspace(), "NHD")
        self.wrapper.plan(*plan, q.shape[1], kv_heads, width, page_size, **options)

    def __call__(self) -> tuple[Tensor, Tensor]:
        return self.wrapper.run(*self.operands, causal_p=True)

    def joined(self, parts: tuple[Tensor, Tensor]) -> Tensor:
        o = torch.cat(parts)
        o[self.prefilled], o[~self.prefilled] = parts
        return o


def paged_attention_peers(given: Arguments) -> Sides:
    q, lengths, table = given["q"], given["kv_lengths"], given["page_table"]
    # Not all of its kernels keep an unused slot's NaN out.
    caches = tuple(given[name].float().nan_to_num().to(given[name].dtype) for name in CACHES)
    page_size, kv_heads, width = caches[0].shape[1:]
    starts, pages, last_keys = page_lists(table, lengths, page_size)
    plan = (starts, pages, last_keys, q.shape[1], kv_heads, width, page_size)
    options = {"sm_scale": given["scale"], "q_data_type": q.dtype, "kv_data_type": caches[0].dtype}
    options["window_left"] = given["window"] - 1
    # It may spend a launch on a scale that it is given, even of 1.
    scales = {name: given[name] for name in ("k_scale", "v_scale") if given[name] != 1}

    def side(wrapper: Any) -> Callable[[], Any]:
        # With no `out`, the prefill wrapper would launch a kernel to clear one.
        return partial(wrapper.run, q, caches, out=torch.empty_like(q), **scales)

    if len(q) == len(lengths):
        for name, tensor_cores in (("flashinfer", False), ("flashinfer-tensor-cores", True)):
            decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace(), "NHD", use_tensor_cores=tensor_cores
            )
            decode.plan(*plan, **options)
            yield name, side(decode)
        factors = (given["scale"] * given["k_scale"], given["v_scale"])
        batch = (table, lengths, table.shape[1] * page_size, *factors, options["window_left"])
        xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache
        yield "flashinfer-xqa", partial(xqa, q, caches, workspace(), *batch)
        return
    together = flashinfer.BatchAttention("NHD")
    sizes = (q.shape[1], kv_heads, width, width, page_size)
    together.plan(given["q_starts"], starts, pages, lengths, *sizes, True, given["scale"])
    yield "flashinfer-batch-attention", side(together)
    if (given["q_starts"].diff() == 1).any():
        yield "flashinfer-pod", Pod(given, caches, **options)
    # Its FlashAttention-3 needs Hopper.
    for backend in ("fa2", "fa3")[: 1 + (torch.cuda.get_device_capability() == (9, 0))]:
        prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace(), "NHD", backend=backend
        )
        prefill.plan(given["q_starts"], *plan, causal=True, **options)
        yield f"flashinfer-{backend}", side(prefill)


# Each op's peers, and the arguments that it changes.
OPS: Mapping[str, tuple[Callable[[Arguments], Sides], tuple[str, ...]]] = {
    "add_rms_norm": (add_rms_norm_peers, ("x", "residual")),
    "append_kv": (append_kv_peers, CACHES),
    "paged_attention": (paged_attention_peers, ()),
}


def agreeing_sides(
    case: str, kernels: list[str], given: Arguments
) -> tuple[dict[str, Callable[[], Any]], Callable[[], None]]:
    """Ours and the peers, and a function that puts back what they change."""
    peers, changed = OPS[case.partition("[")[0]]
    before = {name: given[name].clone() for name in changed}

    def restore() -> None:
        for name, values in before.items():
            given[name].copy_(values)

    def answer(run: Callable[[], Any]) -> list[Tensor]:
        restore()
        returned = run()
        if isinstance(run, Pod):
            returned = run.joined(returned)
        if not changed:
            return [(returned if isinstance(returned, Tensor) else returned[0]).float()]
        return [given[name].float() - values.float() for name, values in before.items()]

    sides = calls_of(case, kernels, given) | dict(peers(given))
    ours = answer(sides["triton"])
    named = {}
    for name, run in sides.items():
        both = zip(ours, answer(run), strict=True)
        difference = max(((theirs - right).norm() / right.norm()).item() for right, theirs in both)
        assert difference < 0.02 or name not in OURS, f"our kernels are {difference:.0%} apart"
        named[name if difference < 0.02 else f"{name} ({difference:.0%} away, {INEXACT})"] = run
    return named, restore


def main(chosen: list[str]) -> None:
    ops = [name.partition("[")[0] for name in chosen] or list(OPS)
    cases = [name for name in chosen if "[" in name]
    checked = checked_floors(ops, **({"case": cases} if cases else {"suite": "models"}))
    print_device()
    print_comparison_header()
    decoding = []
    for case, (floor, kernels) in checked.items():
        given = hwbench.open_backend("cuda").arguments(case)
        sides, restore = agreeing_sides(case, kernels, given)
        times = median_times(sides, dict.fromkeys(sides, restore))
        print_comparison(case, floor, times)
        if "flashinfer-tensor-cores" in times and given["k_cache"].shape[2] == 8:
            peers = (t for name, t in times.items() if name not in OURS and INEXACT not in name)
            decoding.append(min(peers) / times[min(kernels, key=OURS.index)])
    if decoding:
        print(f"\nDecoding over 8 kv heads, geometric mean: {geometric_mean(decoding):.3f}×")


if __name__ == "__main__":
    main(sys.argv[1:])
