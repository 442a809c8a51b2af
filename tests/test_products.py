"""quantize_fp8, scaled_matmul, w4a16_matmul, route and moe."""

import math

import pytest
import torch

import hwbench
from hwbench.core.settings import Tolerance
from hwbench.plugins.registry import registry
from hwbench_references import _fp8, moe, quantize_fp8, scaled_matmul
from support import arguments_of, bench, case_of, evaluate

FP8 = torch.float8_e4m3fn
FP8_MOE = "moe[tokens=4,experts=3,hidden=256,ff=256,format=fp8]"


@pytest.fixture(params=["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def ops(request):
    """The torch kernels, and the Triton ones."""
    if request.param == "cpu":
        return hwbench.open_backend("cpu").ops
    return hwbench.open_backend("cuda", mode="sim", target="sm_90").ops


def test_quantize_fp8_and_scaled_matmul_by_hand():
    x = torch.zeros(1, 256)
    x[0, :4] = torch.tensor([-896, 35, 2.0**-8, 34])
    codes, scales = hwbench.reference("quantize_fp8", x=x)
    assert (codes[0, :4].tolist(), scales.tolist()) == ([-448, 18, 2.0**-9, 16], [[2, 0]])
    assert not codes[0, 4:].any()

    a, b = torch.ones(1, 256).to(FP8), torch.full((129, 256), 0.5).to(FP8)
    scales = {"a_scales": torch.tensor([[1.0, 10]]), "b_scales": torch.tensor([[2.0, 3], [5, 7]])}
    c = hwbench.reference("scaled_matmul", a=a, b=b, **scales)
    assert c.tolist() == [[64 * 32] * 128 + [64 * 75]]


@pytest.mark.parametrize(
    ("format", "group", "scale", "expected"),
    [
        ("int4", 128, torch.tensor([[0.5]]), [-3.5, 3.5]),
        ("mxfp4", 32, torch.tensor([[129]], dtype=torch.uint8), [2, -24]),
    ],
)
def test_the_low_nibble_comes_first(format, group, scale, expected):
    codes = torch.full((1, group // 2), 0xF1, dtype=torch.uint8)
    a = torch.eye(2, group)
    c = hwbench.reference("w4a16_matmul", a=a, codes=codes, scales=scale, format=format)
    assert c[:, 0].tolist() == expected


def test_route_and_moe_by_hand():
    logits = torch.tensor([[1.0, 3, 1, 5]], dtype=torch.float64).log()
    weights, ids = hwbench.reference("route", logits=logits, top_k=3, renormalise=False)
    assert (weights[0].tolist(), ids.tolist()) == (pytest.approx([0.5, 0.3, 0.1]), [[3, 1, 0]])

    y = hwbench.reference(
        "moe",
        x=torch.tensor([[2.0]]),
        w_gate_up=torch.tensor([[[9.0], [9]], [[0.5], [3]]]),
        w_down=torch.tensor([[[9.0]], [[7]]]),
        weights=torch.tensor([[9, 0.25]]),
        ids=torch.tensor([[-1, 1]]),
        **dict.fromkeys(["x_scales", "gate_up_scales", "down_scales"]),
    )
    assert y.item() == pytest.approx(0.25 * 7 * 6 / (1 + math.exp(-1)))


@pytest.mark.parametrize(("length", "measured"), [(128, 1.3e-4), (4096, 1.3e-3)])
def test_the_model_of_hopper_errs_as_cublaslt_did_on_an_h100(length, measured):
    given = arguments_of("scaled_matmul[m=24,n=32,k=4096]")
    a, b = given["a"], given["b"]
    exact = a.double() @ b.double().T
    error = (_fp8.tensor_core_sums(a, b, length).sum(-1) - exact).norm() / exact.norm()
    assert error.item() == pytest.approx(measured, rel=0.2)


def scaled(kernel):
    return lambda **arguments: (kernel(**arguments).float() * 1.01).bfloat16()


def one_element_off(kernel, share):
    def wrong(**arguments):
        out = kernel(**arguments)
        out[1, 7] += out[1].float().square().mean().sqrt() * share
        return out

    return wrong


@pytest.mark.parametrize(
    ("case", "share"),
    [
        ("scaled_matmul[m=4,n=128,k=4096]", 0.03),
        ("w4a16_matmul[m=16,n=128,k=1024]", 0.05),
        ("moe[tokens=16,experts=8,top_k=8,hidden=128,ff=128]", 0.1),
        (FP8_MOE, 0.05),
    ],
)
def test_a_product_that_is_scaled_or_has_one_wrong_element_fails(case, share):
    right = bench().function(case_of(case).op, "torch")
    assert evaluate(case, right).status == "passed"
    assert evaluate(case, scaled(right)).status == "failed"
    assert "[1, 7]" in evaluate(case, one_element_off(right, share)).reason


@pytest.mark.parametrize("case", ["moe[tokens=16,experts=8,top_k=8,hidden=128,ff=128]", FP8_MOE])
def test_a_users_tolerance_replaces_the_check_on_moes_scale(case):
    wrong = scaled(moe.in_float32)
    assert evaluate(case, wrong).status == "failed"
    on = bench(tolerance=Tolerance(rtol=0.05, atol=0.05))
    assert evaluate(case, wrong, on).status == "passed"


def test_moes_check_on_scale_allows_for_roundings_that_repeat():
    """Over a million elements luck evens out, and only the bias of silu in bfloat16 is left."""
    case = "moe[tokens=8192,experts=2,top_k=2,hidden=128,ff=64]"
    assert evaluate(case, moe.bfloat16_between_all_steps).status == "passed"
    assert evaluate(case, lambda **given: moe._layer(given, gain=1.001)).status == "failed"


@pytest.mark.parametrize(("scale", "status"), [(1e-4 / 448, "passed"), (math.nan, "failed")])
def test_a_group_of_zeros_may_have_a_tiny_scale(scale, status):
    def kernel(x):
        codes, scales = quantize_fp8.by_division(x)
        return codes, scales.masked_fill(scales == 0, scale)

    assert evaluate("quantize_fp8[values=zeros]", kernel).status == status


def test_a_sum_that_stays_in_the_tensor_core_fails_on_usual_values():
    case = "scaled_matmul[m=8,n=64,k=4096,scale_format=row]"
    assert evaluate(case, scaled_matmul.as_on_hopper).status == "passed"
    assert evaluate(case, scaled_matmul.sum_never_leaves_the_tensor_core).status == "failed"


def test_a_code_may_differ_only_at_a_tie():
    def ties_away_from_zero(x):
        codes, scales = _fp8.in_codes(x.float())
        return (codes * (1 + 2.0**-22)).flatten(1).to(FP8), scales[..., 0]

    def one_code_moved(x):
        codes, scales = quantize_fp8.by_division(x)
        codes.view(torch.uint8)[0, 5] ^= 1
        return codes, scales

    halfway = "quantize_fp8[values=halfway]"
    x = arguments_of(halfway)["x"]
    assert (ties_away_from_zero(x)[0].float() != quantize_fp8.by_division(x)[0].float()).any()
    assert evaluate(halfway, ties_away_from_zero).status == "passed"
    assert "codes[0, 5]" in evaluate("quantize_fp8[dtype=float32]", one_code_moved).reason


def test_a_code_of_the_middle_that_is_far_from_a_tie_may_not_flip():
    def operand(middle, expert):
        codes, scales = _fp8.quantised(middle)
        codes.view(torch.uint8)[0, middle[0].abs().argmax()] -= 1
        return moe.Matrix(codes, scales)

    result = evaluate(FP8_MOE, lambda **arguments: moe._layer(arguments, operand=operand))
    assert result.status == "failed"


@pytest.mark.parametrize("routing", registry().op("moe").choices("routing"))
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_bytes_and_flops_count_only_what_is_used(routing, tokens):
    case = f"moe[tokens={tokens},experts=24,top_k=4,hidden=2,ff=1,routing={routing}]"
    ids = arguments_of(case)["ids"]
    specs = moe.OP.arguments(case_of(case))
    assert specs["w_down"].elements_read == 2 * len(ids[ids >= 0].unique())
    assert specs["x"].elements_read == 2 * (ids >= 0).any(1).sum()
    assert moe.OP.flops(case_of(case)) == 12 * (ids >= 0).sum()
    assert all(len(row[row >= 0].unique()) == (row >= 0).sum() for row in ids)


def cut(name, *index):
    return lambda given: {name: given[name][index]}


ALL = slice(None)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("quantize_fp8", cut("x", ALL, slice(100)), "k must be a multiple of 128"),
        ("scaled_matmul", cut("b_scales", slice(1)), r"\[16, 4\] and \[2, 4\] for blocks"),
        ("scaled_matmul", lambda g: {"a_scales": g["a_scales"].T}, r"not \[4, 16\] and"),
        ("scaled_matmul", lambda g: {n: g[n][:, :500] for n in "ab"}, "multiple of 128, not 500"),
        ("scaled_matmul", cut("b", ALL, slice(384)), "k is 384 in b, and 512 in a"),
        ("scaled_matmul", lambda g: {"a": g["a"].bfloat16()}, "a must be torch.float8_e4m3fn"),
        ("w4a16_matmul[n=8]", cut("scales", ALL, slice(3)), r"must be \[8, 16\], not \[8, 3\]"),
        ("w4a16_matmul[n=8]", cut("a", ALL, slice(96)), "k in int4 must be a multiple of 128"),
        ("w4a16_matmul[n=8]", cut("codes", ALL, slice(64)), "1024 bytes a row, not 64"),
        ("w4a16_matmul[n=8]", lambda _: {"format": "mxfp"}, "Did you mean mxfp4"),
        ("route", lambda _: {"top_k": 129}, "from 1 to the 128 experts"),
        ("moe", cut("w_gate_up", ALL, slice(64)), "128 rows, not 64"),
        ("moe", lambda g: {"ids": g["ids"].long()}, "ids must be torch.int32"),
        ("moe", lambda g: {"x_scales": g["weights"]}, "must be None for bfloat16"),
        (FP8_MOE, lambda _: {"down_scales": None}, "FP8 needs"),
        (FP8_MOE, cut("gate_up_scales", ALL, slice(2)), r"must be \[3, 4, 2\], not \[3, 2, 2\]"),
    ],
)
def test_bad_input_is_named(ops, case, change, message):
    given = arguments_of(case)
    with pytest.raises(hwbench.UsageError, match=message):
        getattr(ops, case_of(case).op)(**{**given, **change(given)})


@pytest.mark.parametrize("case", ["moe[tokens=4]", "moe[tokens=1]", FP8_MOE])
@pytest.mark.parametrize("bad", [-2, 8, 2**31 - 1, -(2**31)])
def test_an_id_out_of_range_spoils_its_own_token_alone(ops, case, bad):
    """The simulator would fail an access outside a tensor."""
    given = arguments_of(case)
    right = ops.moe(**given)
    given["ids"][0, 1] = bad
    y = ops.moe(**given)
    assert y[0].isnan().all()
    torch.testing.assert_close(y[1:], right[1:])


def test_a_token_may_name_an_expert_twice_and_a_dropped_weight_may_be_nan(ops):
    given = arguments_of("moe[tokens=40,top_k=3,hidden=16,ff=16]")
    given["ids"][:] = torch.tensor([5, -1, 5])
    given["weights"][:, 1] = torch.nan
    exact = hwbench.reference("moe", **given)
    assert (ops.moe(**given) - exact).norm() < 0.01 * exact.norm()


def test_route_gives_distinct_experts_whatever_the_logits(ops):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[nan] * 3, [-inf] * 3, [1, -nan, inf], [-0.0, 0.0, -0.0]])
    weights, ids = ops.route(logits=logits, top_k=3, renormalise=True)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [1, 2, 0], [0, 1, 2]]
    assert weights.isnan().all(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("byte", "size"), [(103, 2.0**14), (150, 2.0**-14), (255, 1)])
def test_mxfp4_weights_may_be_outside_float16s_range(ops, dtype, byte, size):
    given = {
        "a": (torch.eye(32) * size * 1.001).to(dtype),
        "codes": torch.arange(256, dtype=torch.uint8).view(16, 16),
        "scales": torch.full((16, 1), byte, dtype=torch.uint8),
        "format": "mxfp4",
    }
    exact = hwbench.reference("w4a16_matmul", **given).to(dtype)
    torch.testing.assert_close(ops.w4a16_matmul(**given), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("case", "missing"),
    [
        *((case, "float8") for case in ("quantize_fp8", "scaled_matmul", FP8_MOE)),
        ("w4a16_matmul[n=8,format=mxfp4,dtype=float16]", "bfloat16"),
    ],
)
def test_a_chip_that_lacks_a_dtype_declines_what_would_make_it(case, missing):
    device, op = hwbench.Device(), case_of(case).op
    device.name, device.limits = "chip", {"missing_dtypes": (missing,)}
    kernels = registry().kernels(registry().backend("cpu"))
    kernel = next(k for k in kernels if (k.op, k.name) == (op, "torch")).load(device)
    with pytest.raises(NotImplementedError, match=f"chip does not have {missing}"):
        kernel(**arguments_of(case))
