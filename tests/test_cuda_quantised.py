"""The CUDA C++ kernels on ggml's blocks, on a GPU."""

import pytest
import torch

from hwbench.verify.buffers import bits
from hwbench_references._formats import FORMATS
from sanitizer import clean_calls, needs_sanitizer
from support import (
    arguments_of,
    bench,
    command,
    evaluate,
    ggml_blocks,
    results_in,
)

pytestmark = pytest.mark.cuda
EXPERTS = [f"expert_grouped[hidden=256,ff=64,groups=1,entries=3,tokens={n}]" for n in (1, 8)]


def kernel(op, name="cuda"):
    return bench("cuda").function(op, name)


@pytest.mark.parametrize("format", FORMATS)
def test_the_decoder_equals_ggml_bit_for_bit(format):
    blocks, values = ggml_blocks(format)
    assert torch.equal(bits(kernel("dequantize")(blocks.cuda(), format).cpu()), bits(values))


@pytest.mark.parametrize("format", ["IQ2_XXS", "IQ3_XXS"])
def test_an_infinite_scale_decodes_to_infinities(format):
    blocks = torch.zeros(1, FORMATS[format].block_bytes, dtype=torch.uint8)
    blocks[0, :2] = torch.tensor([torch.inf]).half().view(torch.uint8)
    assert kernel("dequantize")(blocks.cuda(), format).isposinf().all()


@pytest.mark.parametrize("format", FORMATS)
def test_the_pair_is_bitwise_equal(format, tmp_path):
    cases = [
        *(f"quant_matvec[format={format},rows=67,k=2560,cols={n}]" for n in (2, 3, 8, 11, 33)),
        # Rows that do not lie back to back are not streamed.
        *(f"quant_matvec[format={format},rows=67,k=2560,cols={n},layout=sliced]" for n in (1, 2)),
        # Runs that span several tiles, and end in the middle of one.
        f"quant_matvec[format={format},rows=23001,k=2560,cols=8]",
        f"expert_grouped[gate_format={format},down_format=Q2_0]",
        # Few enough entries for the path that takes groups of one.
        f"expert_grouped[gate_format={format},groups=2]",
    ]
    pair = ("--bitwise", "--kernel", "cuda", "--kernel", "cuda-per-column")
    options = [*pair, "--test", "precision", "--jobs", 1, "--json", tmp_path / "out.json"]
    done = command("run", *options, *(word for case in cases for word in ("--case", case)))
    results = results_in(tmp_path / "out.json")
    assert [result["status"] for result in results] == ["passed"] * 2 * len(cases), done.stdout
    assert all("bitwise equal" in " ".join(result["notes"]) for result in results)


@pytest.mark.parametrize(
    "case",
    [
        "quant_matvec[format=IQ2_S,rows=40,k=28672,cols=8]",
        "quant_matvec[format=IQ4_NL,rows=40,k=57376,cols=3]",
        "quant_matvec[format=IQ4_NL,rows=40,k=81952,cols=3]",
        "quant_matvec[format=IQ4_NL,rows=40,k=163872,cols=3]",
        "quant_matvec[format=Q8_0,rows=40,k=163872,cols=3]",
        "quant_matvec[format=Q4_K,rows=40,k=28672,cols=16]",
        "quant_matvec[format=Q5_0,rows=20000,k=96,cols=200]",
        # Streamed: many rounds of blocks, a step of one row, and a row too long for a step.
        "quant_matvec[format=Q8_0,rows=4000001,k=32,cols=2]",
        "quant_matvec[format=Q6_K,rows=300,k=53248,cols=1]",
        "quant_matvec[format=Q4_K,rows=40,k=102400,cols=1]",
        "expert_grouped[hidden=32,ff=32,groups=300,entries=1,tokens=1,gate_format=IQ4_NL]",
        "expert_grouped[hidden=256,ff=14336,groups=2,entries=1,tokens=1,spare_groups=0]",
        "expert_grouped[hidden=32,ff=32,groups=300,entries=1,gate_format=IQ4_NL]",
        "expert_grouped[hidden=28672,ff=32,groups=2,entries=7,spare_groups=0]",
    ],
)
def test_what_needs_fewer_columns_fewer_warps_or_more_launches(case):
    allowed = ["passed"] if bench("cuda").device.capability == (9, 0) else ["passed", "unsupported"]
    for name in ("cuda", "cuda-per-column"):
        result = evaluate(case, name, bench("cuda"))
        assert result.status in allowed, result.reason


@pytest.mark.parametrize("format", FORMATS)
def test_one_token_is_streamed_through_both_ops(format):
    for case in (
        f"quant_matvec[format={format},rows=9001,k=2560]",
        f"expert_grouped[gate_format={format},down_format={format},ff=256,groups=3,tokens=1]",
    ):
        result = evaluate(case, "cuda", bench("cuda"))
        assert result.status == "passed", result.reason


def test_columns_too_long_for_shared_memory_are_declined():
    result = evaluate("quant_matvec[rows=2,k=262144]", "cuda", bench("cuda"))
    assert result.status == "unsupported"
    assert "do not fit in shared memory" in result.reason


@pytest.mark.parametrize("case", EXPERTS)
@pytest.mark.parametrize("name", ["cuda", "cuda-per-column"])
def test_the_expert_kernel_waits_for_no_count_and_touches_no_stray_row(name, case):
    given = arguments_of(case, bench("cuda"))
    spoilt, dropped, good = given["dest"][:3].tolist()
    before = given["out"].clone()
    wanted = kernel("expert_grouped", name)(**given | {"out": before.clone()})
    given["tokens"][0], given["dest"][1] = 8, -1
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = kernel("expert_grouped", name)(**given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out[spoilt].isnan().all()
    assert torch.equal(bits(out[dropped]), bits(before[dropped]))
    assert torch.equal(out[good], wanted[good])


@pytest.mark.parametrize("case", EXPERTS)
def test_a_captured_expert_layer_follows_the_counts_on_the_device(case):
    given = arguments_of(case, bench("cuda"))
    before, graph = given["out"].clone(), torch.cuda.CUDAGraph()
    wanted = kernel("expert_grouped")(**given | {"out": before.clone()})
    with torch.cuda.graph(graph):
        kernel("expert_grouped")(**given)
    for groups, expected in ((0, before), (1, wanted)):
        given["n_groups"].fill_(groups)
        graph.replay()
        assert torch.equal(bits(given["out"]), bits(expected))


@pytest.mark.slow
@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("first", range(0, len(FORMATS), 3))
def test_compute_sanitizer_finds_nothing(tool, first):
    calls = [("quantize_q8_1[rows=3,k=96]", "cuda")]
    for format in list(FORMATS)[first : first + 3]:
        values = FORMATS[format].block_values
        shapes = [(32, 2560, 16), (19, 9216 + values, 1), (1, values, 8), (161, 768 + values, 33)]
        shapes += [(200, 12 * values, cols) for cols in (2, 3)] + [(1, values, 1), (9001, 2048, 1)]
        cases = [f"quant_matvec[format={format},rows={n},k={k},cols={m}]" for n, k, m in shapes]
        cases += [f"quant_matvec[format={format},k=512,cols={n},layout=sliced]" for n in (1, 2)]
        for more in ("groups=2", "groups=9", "groups=3,tokens=1"):
            cases.append(f"expert_grouped[hidden=1280,ff=64,{more},gate_format={format}]")
        calls.append((f"dequantize[format={format},rows=3,k={3 * values}]", "cuda"))
        calls += [(case, name) for case in cases for name in ("cuda", "cuda-per-column")]
    assert sum(clean_calls(tool, calls).values()) == len(calls)
