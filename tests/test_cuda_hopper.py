"""Each path through the CUDA C++ kernels for sm_90. Nothing here asserts a speed."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

import hwbench
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench_cuda import HOPPER_OPS
from sanitizer import clean_calls, needs_sanitizer
from support import bench, evaluate

pytestmark = pytest.mark.cuda

FP8_CACHE = "cache_format=fp8"
LAYER = "experts=12,top_k=3,hidden=384,ff=256"
PATHS = {
    "decoding": [
        f"paged_attention[{parameters}]"
        for parameters in (
            "batch=5,length=3000,heads=32,kv_heads=8,dtype=bfloat16",
            f"batch=5,length=3000,heads=32,kv_heads=8,dtype=bfloat16,{FP8_CACHE},idle=true",
            # More pieces than are joined at once, and more sequences than a warp looks at.
            "batch=1,length=30000,heads=4,kv_heads=1",
            "batch=333,length=300,heads=8,kv_heads=2,page_size=1,idle=true",
            f"batch=3,length=2000,heads=16,kv_heads=1,page_size=5,{FP8_CACHE},window=777",
            f"batch=3,length=2000,queries=4,heads=14,kv_heads=2,head_dim=64,{FP8_CACHE}",
            "batch=1,length=2000,queries=4,heads=7,kv_heads=1,head_dim=64,window=300",
            "batch=2,length=1500,heads=3,kv_heads=3,dtype=bfloat16,values=large,page_size=64",
            # Shares that begin in a gap, and that hold many tiles.
            "batch=16,length=1024,heads=32,kv_heads=8,ragged=false,dtype=bfloat16",
            "batch=700,length=40,queries=5,heads=8,kv_heads=2,uneven=true,idle=true",
            # A short chunk on a long context.
            f"batch=3,length=3000,queries=29,heads=8,kv_heads=2,mixed=true,{FP8_CACHE}",
        )
    ],
    "prefill": [
        f"paged_attention[{parameters}]"
        for parameters in (
            # More tiles than SMs.
            "batch=3,length=1500,queries=333,heads=32,kv_heads=8,dtype=bfloat16",
            "batch=37,length=900,queries=150,heads=14,kv_heads=2,mixed=true,idle=true,page_size=64",
            "batch=5,length=1100,queries=70,heads=4,kv_heads=4,window=300,idle=true,page_size=8",
            "batch=2,length=700,queries=700,heads=6,kv_heads=2,head_dim=64,window=2,page_size=24",
            "batch=2,length=900,queries=90,heads=4,kv_heads=1,values=large,page_size=256",
            "batch=2,length=900,queries=90,heads=4,kv_heads=1,values=low,dtype=bfloat16",
            # Keys that are split, into more parts than some sequences have steps.
            "batch=1,length=5000,queries=16,heads=32,kv_heads=8,dtype=bfloat16",
            "batch=5,length=3000,queries=40,heads=7,kv_heads=1,idle=true,mixed=true",
            "batch=2,length=4000,queries=150,heads=8,kv_heads=4,head_dim=64,window=2100",
            "batch=1,length=2100,queries=20,heads=4,kv_heads=1,values=large,dtype=bfloat16",
        )
    ],
    "append": [
        f"append_kv[tokens={tokens},kv_heads=7,head_dim=72,page_size=5,{more}]"
        for tokens in (33, 4301)
        for more in ("dtype=bfloat16", f"dtype=float16,{FP8_CACHE},values=nan")
    ],
    "dense": [
        "attention[batch=3,seq=1100,heads=16,kv_heads=4,head_dim=128,dtype=bfloat16]",
        "attention[batch=2,seq=333,heads=7,kv_heads=1,head_dim=64,causal=false]",
        "attention[batch=150,seq=5,heads=2,kv_heads=2,head_dim=128]",
        "attention[batch=1,seq=700,heads=2,kv_heads=2,head_dim=128,values=large]",
    ],
    "fp8": [
        *(
            f"scaled_matmul[m={m},n={n},k={k},scale_format={format}]"
            for m, n, k, format in (
                # The weights on the left. In the last two, some blocks of a cluster get no step.
                (1, 12288, 2432, "block"),
                (13, 4296, 5120, "block"),
                (31, 6504, 1296, "row"),
                (33, 584, 2432, "block"),
                (300, 200, 144, "row"),
                (13, 200, 640, "block"),
                (33, 200, 384, "row"),
                # Tiles of 32, 96 and 192 columns.
                (100, 4000, 1024, "block"),
                (100, 4008, 208, "row"),
                (127, 9000, 2432, "block"),
                (600, 6504, 1152, "block"),
                (600, 6504, 208, "row"),
                (65, 17000, 384, "block"),
                (250, 12296, 1536, "block"),
                (1100, 4232, 1408, "block"),
                (1100, 4232, 16, "tensor"),
                # Clusters, with more tiles than SMs and an odd number of them across.
                (1100, 6000, 1536, "block"),
                (1100, 6504, 1408, "block"),
                (1100, 6504, 208, "row"),
            )
        ),
        *(
            f"scaled_matmul[m=1100,n=6000,k=1536,layout=transposed,only={scales}]"
            for scales in ("a_scales", "b_scales")
        ),
    ],
    "4-bit": [
        f"w4a16_matmul[m={m},n={n},k={k},{more}]"
        for m, n, k, more in (
            (1, 12288, 3200, "dtype=bfloat16"),
            (9, 12292, 3200, "dtype=float16"),
            (31, 4300, 5248, "dtype=bfloat16"),
            (200, 584, 128, "dtype=bfloat16"),
            (33, 200, 1152, "dtype=bfloat16"),
            (33, 200, 640, "dtype=float16"),
            (31, 17000, 384, "dtype=bfloat16"),
            (3, 4232, 5248, "dtype=bfloat16"),
            (16, 4001, 5248, "dtype=bfloat16"),
            (16, 12301, 3200, "dtype=float16"),
            (31, 4301, 5248, "dtype=bfloat16"),
            (9, 6500, 3232, "format=mxfp4"),
            (32, 12288, 96, "format=mxfp4,values=tiny"),
        )
    ],
    "experts": [
        *(
            f"moe[tokens={tokens},{LAYER},format={format},routing={routing}]"
            for format in ("bfloat16", "fp8")
            for tokens, routing in ((1, "random"), (2, "dropped"), (7, "dropped"), (70, "random"))
        ),
        *(f"moe[tokens=20,{LAYER},format={format}]" for format in ("bfloat16", "fp8")),
        f"moe[tokens=200,{LAYER}]",
        f"moe[tokens=400,{LAYER},format=fp8,routing=same]",
        f"moe[tokens=900,{LAYER},routing=random]",
        "moe[tokens=2,experts=12,top_k=11,hidden=2312,ff=904]",
        "moe[tokens=1100,experts=300,top_k=8,hidden=136,ff=72]",
    ],
}


@pytest.fixture(autouse=True)
def hopper():
    if bench("cuda").device.capability != (9, 0):
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("case", [case for cases in PATHS.values() for case in cases])
def test_each_path_passes_and_repeats_its_bits(case):
    result = evaluate(case, "cuda", bench("cuda"))
    assert (result.status, result.deterministic) == ("passed", True), result.reason


@pytest.mark.parametrize("case", [PATHS["decoding"][0], PATHS["prefill"][0], PATHS["dense"][0]])
def test_streams_and_graphs_do_not_share_counters(case):
    backend = hwbench.open_backend("cuda", kernel="cuda")
    kernel, given = getattr(backend.ops, case.partition("[")[0]), backend.arguments(case)
    alone = kernel(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [kernel(**given)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
    for _ in range(5):
        for stream in streams[1:]:
            with torch.cuda.stream(stream):
                found.append(kernel(**given))
        with torch.cuda.stream(streams[0]):
            graph.replay()
    torch.cuda.synchronize()
    for result in found:
        torch.testing.assert_close(result, alone, rtol=0, atol=0)


def test_a_new_thread_can_call_first():
    backend = hwbench.open_backend("cuda", kernel="cuda")
    given = backend.arguments(PATHS["dense"][1])
    wanted = backend.ops.attention(**given).cpu()
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(backend.ops.attention, **given | {"q": given["q"].clone()})
    assert torch.equal(found.result().cpu(), wanted)


@pytest.mark.parametrize(("length", "queries"), [(300, 1), (300, 150), (2300, 150)])
@pytest.mark.parametrize(
    ("name", "at", "value"),
    [("page_table", (1, 0), -1), ("page_table", (1, 0), 2**31 - 1), ("kv_lengths", 1, 2**31 - 1)],
)
def test_a_page_outside_the_cache_gives_nan_in_its_sequence_alone(length, queries, name, at, value):
    backend = hwbench.open_backend("cuda", kernel="cuda")
    given = backend.arguments(f"paged_attention[length={length},queries={queries},ragged=false]")
    usual = backend.ops.paged_attention(**given)
    given[name][at] = value
    for wanted in usual:
        wanted[queries : 2 * queries] = torch.nan
    torch.testing.assert_close(backend.ops.paged_attention(**given), usual, equal_nan=True)


@pytest.mark.parametrize(("length", "queries"), [(300, 1), (300, 150), (2300, 150)])
def test_views_freed_pages_and_rows_that_no_sequence_owns(length, queries):
    backend = hwbench.open_backend("cuda", kernel="cuda")
    window = length - 250
    case = f"paged_attention[length={length},queries={queries},ragged=false,window={window}]"
    given = backend.arguments(case)
    usual, first_seen = backend.ops.paged_attention(**given), length - queries + 1 - window
    both = torch.stack([given["k_cache"], given["v_cache"]], 1).transpose(2, 3).contiguous()
    given["k_cache"], given["v_cache"] = both.transpose(2, 3).unbind(1)
    given["v_cache"][given["page_table"][:, first_seen // 16], : first_seen % 16] = torch.nan
    given["page_table"][:, : first_seen // 16] = -1
    given["q"] = torch.nn.functional.pad(given["q"], (0, 0, 0, 3, 1, 2), value=torch.nan)[:, :-3]
    o, lse = backend.ops.paged_attention(**given | {"q_starts": given["q_starts"] + 1})
    torch.testing.assert_close((o[1:-2], lse[1:-2]), usual)
    assert not o[[0, -2, -1]].any() and lse[[0, -2, -1]].isneginf().all()


def test_a_line_of_steps_that_may_not_fit_32_bits(monkeypatch):
    from hwbench_cuda.kernels import paged_attention

    backend = hwbench.open_backend("cuda", kernel="cuda")
    given = backend.arguments("paged_attention[batch=2000,length=700,heads=8,kv_heads=1]")
    usual, build, is_long = backend.ops.paged_attention(**given), paged_attention.decode_program, []
    monkeypatch.setattr(
        paged_attention, "decode_program", lambda *a: is_long.append(a[-1]) or build(*a)
    )
    given["page_table"] = torch.nn.functional.pad(given["page_table"], (0, 1000), value=-1)
    torch.testing.assert_close(backend.ops.paged_attention(**given), usual, rtol=0, atol=0)
    assert is_long == [True]


@pytest.mark.parametrize("format", ["plain", "fp8"])
@pytest.mark.parametrize("tokens", [1, 37, 2201])
def test_append_kv_from_a_fused_projection_to_a_head_major_cache(tokens, format):
    backend = hwbench.open_backend("cuda", kernel="cuda")
    case = f"append_kv[tokens={tokens},cache_format={format}]"
    dense, given = backend.arguments(case), backend.arguments(case)
    backend.ops.append_kv(**dense)
    _, given["k"], given["v"] = torch.cat([given[n] for n in "kkv"], 1).chunk(3, 1)
    both = torch.stack([given["k_cache"], given["v_cache"]], 1).transpose(2, 3).contiguous()
    given["k_cache"], given["v_cache"] = both.transpose(2, 3).unbind(1)
    backend.ops.append_kv(**given)
    for name in ("k_cache", "v_cache"):
        assert torch.equal(given[name].float(), dense[name].float())


@pytest.mark.parametrize("format", ["bfloat16", "fp8"])
@pytest.mark.parametrize("tokens", [2, 9])
def test_an_id_out_of_range_spoils_its_own_token_alone(tokens, format):
    backend = hwbench.open_backend("cuda", kernel="cuda")
    given = backend.arguments(f"moe[tokens={tokens},{LAYER},format={format}]")
    right = backend.ops.moe(**given)
    for bad in (-2, 12, 2**31 - 1):
        given["ids"][0, 1] = bad
        y = backend.ops.moe(**given)
        assert y[0].isnan().all() and torch.equal(y[1:], right[1:])


INDICES = {
    "paged_attention": ["page_table", "kv_lengths", "q_starts"],
    "moe": ["ids"],
    "append_kv": ["slots"],
}
SERVING = [*INDICES, "add_rms_norm", "quantize_fp8", "scaled_matmul", "w4a16_matmul", "route"]


def cases_of(op, *suites):
    cases = (case for suite in suites for case in suite_cases(registry().op(op), suite))
    return [case.id for case in cases if case["layout"] != "far"]


@pytest.mark.slow
@needs_sanitizer
@pytest.mark.parametrize(
    "op", dict.fromkeys(cases[0].partition("[")[0] for cases in PATHS.values())
)
def test_memcheck_finds_nothing_on_any_path(op):
    paths = [case for cases in PATHS.values() for case in cases if case.startswith(f"{op}[")]
    wild = product(paths[::4], ["cuda"], INDICES.get(op, ()), (-7, 2**31 - 1))
    calls = [*product(paths, ["cuda"]), *wild]
    assert clean_calls("memcheck", calls) == {"cuda": len(calls)}


@pytest.mark.slow
@needs_sanitizer
@pytest.mark.parametrize("suites", ["models", "smoke edge"])
@pytest.mark.parametrize("op", [*SERVING, "attention"])
def test_memcheck_finds_nothing_in_the_suites(op, suites):
    kernels = ["triton"] * (op in SERVING) + ["cuda"] * (op in HOPPER_OPS)
    cases = cases_of(op, *suites.split())
    wild = list(product(cases[:2], ["triton"], INDICES.get(op, ()), (-7, 2**31 - 1)))
    taken = clean_calls("memcheck", [*product(cases, kernels), *wild])
    if op in SERVING:
        assert taken["triton"] == len(cases) + len(wild)
    if op in HOPPER_OPS:
        # It declines some of the edge suite's sizes, and mxfp4 with many rows.
        assert taken["cuda"] >= (len(cases) - 1 if suites == "models" else 10)
