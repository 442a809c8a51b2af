"""The ops on ggml's blocks: against ggml, against the `gguf` package, and at their bounds."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants

import hwbench
from hwbench.api.interface import Ops
from hwbench.verify.buffers import bits
from hwbench_portable.torch_kernels import quantised as kernels
from hwbench_references import _q8_1, expert_grouped, quant_matvec
from hwbench_references._formats import FORMATS, factored
from support import arguments_of, bench, case_of, evaluate, ggml_blocks

EXPERT = "expert_grouped[hidden=256,ff=64,groups=3,gate_format=IQ2_S,spare_groups=1]"
PLACES = [("cpu", "device"), pytest.param(("npu", "sim"), marks=pytest.mark.sim)]


@pytest.fixture(params=PLACES, ids="-".join, scope="module")
def ops(request):
    return hwbench.open_backend(request.param[0], mode=request.param[1]).ops


def by_gguf(blocks, format):
    return quants.dequantize(blocks.numpy(), GGMLQuantizationType[format])


@pytest.mark.parametrize("format", FORMATS)
def test_the_decoders_equal_ggml_bit_for_bit(ops, format):
    blocks, values = ggml_blocks(format)
    reference = hwbench.reference("dequantize", blocks=blocks, format=format)
    assert torch.equal(bits(reference), bits(values.double()))
    assert torch.equal(bits(ops.dequantize(blocks=blocks, format=format)), bits(values))


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "Q2_0"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_reference_equals_the_gguf_package_at_any_scale(format):
    given = arguments_of(f"dequantize[format={format},values=any]")
    wanted = torch.from_numpy(by_gguf(**given)).double()
    assert torch.equal(bits(hwbench.reference("dequantize", **given)), bits(wanted))


@pytest.mark.parametrize("format", ["IQ1_M", "Q2_0"])
def test_scales_are_drawn_from_the_stated_range(format):
    scales = factored(arguments_of(f"dequantize[format={format}]")["blocks"], format).scales
    assert 2**-13 <= scales.abs().min() < 2**-12
    assert 2**-7 < scales.abs().max() <= 2**-6
    assert 0.18 < (scales < 0).float().mean() < 0.32


def test_q8_1_by_hand():
    x = torch.tensor([[63.5, -0.25, 0.75, 10.1, *[0.0] * 28]])
    block = hwbench.reference("quantize_q8_1", x=x).numpy()[0]
    assert block[:4].view(np.float16).tolist() == [0.5, np.float16(74.1)]
    assert block[4:9].view(np.int8).tolist() == [127, -1, 2, 20, 0]


@pytest.mark.parametrize(("byte", "what"), [(0, "d"), (2, "s"), (9, "a code")])
def test_one_step_in_one_field_of_q8_1_fails(byte, what):
    def kernel(x):
        blocks = kernels.quantize_q8_1(x)
        blocks[1, 36 + byte] ^= 1
        return blocks

    assert f"blocks[1, {36 + byte}]" in evaluate("quantize_q8_1[k=64]", kernel).reason, what


def test_the_expert_layer_entry_by_entry():
    given = arguments_of(EXPERT)
    wanted, x = given["out"].double(), given["x"].numpy().reshape(8, -1, 36)
    x = (x[..., :2].copy().view(np.float16).astype(float) * x[..., 4:].view(np.int8)).reshape(8, -1)
    assert given["starts"].tolist() == [0, 1, 4, 8, 9]
    for entry, group in enumerate([0, 1, 1, 1, 2, 2, 2, 2]):
        gate, up, down = given["blobs"][group].split([64 * 82, 64 * 82, 256 * 36])
        g, u = (by_gguf(w.view(64, -1), "IQ2_S") @ x[given["tokens"][entry]] for w in (gate, up))
        h = (g / (1 + np.exp(-g)) * u).reshape(-1, 32)
        d = np.abs(h).max(1, keepdims=True) / 127
        h = (np.round(h / d) * d.astype(np.float16)).flatten()
        wanted[given["dest"][entry]] = torch.from_numpy(by_gguf(down.view(256, -1), "IQ4_NL") @ h)
    got = hwbench.reference("expert_grouped", **given)
    torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-10, equal_nan=True)


@pytest.mark.parametrize("format", ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"])
def test_ggmls_truncation_passes_and_a_small_bias_does_not(format):
    case = f"quant_matvec[rows=300,cols=8,format={format}]"
    given = arguments_of(case)
    exact = hwbench.reference("quant_matvec", **given)
    error = (quant_matvec.as_in_ggml(**given) - exact).abs().sum() / exact.abs().sum()
    assert 5e-6 < error < 5e-5
    assert evaluate(case, quant_matvec.as_in_ggml).status == "passed"
    assert evaluate(case, lambda **a: kernels.quant_matvec(**a) * 1.0003).status == "failed"


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_1", "Q4_K", "Q5_K", "IQ1_S"])
def test_using_the_sum_as_ggml_does_passes_and_half_way_there_does_not(format):
    def half_way(**given):
        return (quant_matvec.as_in_ggml(**given) + kernels.quant_matvec(**given)) / 2

    case = f"quant_matvec[rows=40,k=1024,cols=2,format={format}]"
    assert evaluate(case, quant_matvec.as_in_ggml).status == "passed"
    assert evaluate(case, kernels.quant_matvec).status == "passed"
    assert evaluate(case, half_way).status == "failed"


@pytest.mark.parametrize(("distance", "status"), [(1e-3, "passed"), (0.2, "failed")])
def test_a_code_in_the_middle_may_flip_only_at_a_tie(distance, status):
    flipped = []

    def rounded(steps):
        near = ((steps - steps.floor() - 0.5).abs() < distance) & (steps.abs() > 20)
        flipped.append(int(near.sum()))
        return torch.where(near, 2 * steps.floor() + 1 - steps.round(), steps.round())

    def middle(gate, up):
        return _q8_1.quantised(torch.nn.functional.silu(gate) * up, rounded)

    case = "expert_grouped[hidden=256,ff=256,groups=2,entries=16]"
    assert evaluate(case, lambda **a: expert_grouped._layer(a, middle=middle)).status == status
    assert sum(flipped) > 0


@pytest.mark.sim
@pytest.mark.parametrize(
    ("format", "byte"), [("Q8_0", 0x80), ("Q6_K", 0), ("Q5_0", 0), ("Q4_K", 255)]
)
@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_codes_overflow_no_packed_sum_in_triton(format, byte, code):
    layout = FORMATS[format]
    weights = torch.full((256 // layout.block_values, layout.block_bytes), byte, dtype=torch.uint8)
    one = torch.ones(1).half().view(torch.uint8)
    weights[:, layout.scale_at : layout.scale_at + 2] = one
    if layout.minimums:
        weights[:, 2:4] = 0
    if format == "Q6_K":
        weights[:, 192:208] = 1
    x = _q8_1.packed(torch.ones(1, 8, 1), torch.zeros(1, 8, 1), torch.full((1, 8, 32), code))
    given = {"weights": weights.view(1, -1), "x": x, "format": format}
    y = hwbench.open_backend("npu", mode="sim").ops.quant_matvec(**given)
    assert y.item() == hwbench.reference("quant_matvec", **given).item() != 0


def test_another_nan_in_a_row_that_must_keep_its_bytes_fails():
    def kernel(out, **others):
        kernels.expert_grouped(out=out, **others)
        bits(out)[out.isnan()] |= 1

    assert evaluate(EXPERT, kernel).status == "failed"


def test_no_live_group_changes_nothing(ops):
    given = arguments_of(EXPERT) | {"n_groups": torch.tensor(0)}
    before = given["out"].clone()
    assert torch.equal(bits(ops.expert_grouped(**given)), bits(before))


@pytest.mark.sim
def test_the_triton_expert_kernel_reads_no_count_on_the_host_and_no_stray_row(monkeypatch):
    given = arguments_of("expert_grouped[hidden=32,ff=32,groups=1,entries=3,gate_format=IQ4_NL]")
    spoilt, dropped, good = given["dest"][:3].tolist()
    given["tokens"][0], given["dest"][1] = 8, -1
    before, ops = given["out"].clone(), hwbench.open_backend("npu", mode="sim").ops
    with monkeypatch.context() as patch:
        for way in ("item", "tolist", "__int__", "__index__", "__bool__", "cpu"):
            patch.setattr(torch.Tensor, way, lambda _: pytest.fail("it read a tensor"))
        out = ops.expert_grouped(**given)
    assert out[spoilt].isnan().all()
    assert torch.equal(bits(out[dropped]), bits(before[dropped]))
    assert out[good].isfinite().all()


def test_operands_that_do_not_fit_are_refused(ops):
    given = arguments_of("quant_matvec[rows=2,k=512]")
    for change, message in (
        ({"format": "Q4_K_M"}, "unknown format 'Q4_K_M'"),
        ({"format": "IQ3_S"}, "a multiple of 110 bytes"),
        ({"x": given["x"][:, :36]}, "512 values, and a row of x has 32"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.quant_matvec(**given | change)
    with pytest.raises(ValueError, match="a multiple of 32"):
        ops.quantize_q8_1(x=torch.ones(2, 33))
    given = arguments_of(EXPERT)
    with pytest.raises(ValueError, match="blobs must be"):
        ops.expert_grouped(**given | {"blobs": [blob[1:] for blob in given["blobs"]]})


def test_a_kernel_that_fills_its_output_can_be_called_with_bytes_alone():
    def kernel(weights, x, format, y):
        y.copy_(kernels.quant_matvec(weights, x, format))

    ops = Ops(bench().device, [hwbench.Kernel(op="quant_matvec", name="k", load=lambda _: kernel)])
    given = arguments_of("quant_matvec[rows=3,k=256,cols=2,format=IQ1_M]")
    assert torch.equal(ops.quant_matvec(**given), kernels.quant_matvec(**given))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quant_matvec[k=300]", "k must be a multiple of 256, the block of IQ2_XXS"),
        ("dequantize[format=Q4_K_M]", "unknown format 'Q4_K_M'"),
        ("quantize_q8_1[k=33]", "multiple of 32"),
        ("expert_grouped[down_format=IQ4_XS]", "ff must be a multiple of 256"),
        ("expert_grouped[groups=1e9]", "at most 1024"),
        ("expert_grouped[spare_rows=-1]", "from 0 to 1024"),
    ],
)
def test_cases_that_make_no_sense(text, message):
    with pytest.raises(hwbench.UsageError, match=message):
        case_of(text)


def test_a_failure_shrinks_to_whole_blocks():
    def kernel(weights, x, format):
        return kernels.quant_matvec(weights[:, : 2 * 110], x[:, : 16 * 36], format)

    with pytest.raises(AssertionError, match=r"rows=1,k=768,cols=1,format=IQ3_S\]"):
        hwbench.check("quant_matvec", kernel, backend="cpu", case="quant_matvec[format=iq3_s]")


def test_chunks_of_rows_are_judged_in_their_places(monkeypatch):
    def kernel(**arguments):
        y = kernels.quant_matvec(**arguments)
        y[1, 999] += 1
        return y

    monkeypatch.setattr(kernels, "_MOST_AT_ONCE", 1 << 20)
    reason = evaluate("quant_matvec[rows=1000,cols=2]", kernel).reason
    assert "y[1, 999]" in reason
    assert "1 of 2000 elements" in reason
