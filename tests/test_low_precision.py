"""FP8 and FP4: what is stored in them is not computed or summed in them."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import hwbench
from bounding import Bound, drawn
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry
from hwbench.verify.buffers import HUGE_GUARD, NAN_GUARD, UNWRITTEN, Buffer, place
from hwbench.worker.bench import Bench
from support import evaluate

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FP8)
def test_poison_is_nan_and_the_huge_guard_is_finite(dtype):
    buffer = Buffer(place((4,), "contiguous"), dtype, "cpu")
    buffer.guard(NAN_GUARD)
    assert buffer.tensor.float().isnan().all()
    buffer.guard(HUGE_GUARD)
    assert 300 < buffer.tensor.float().min() < torch.inf
    buffer.fill(UNWRITTEN)
    assert buffer.tensor.float().isnan().all()
    assert buffer.stray_write() is None


def in_blocks(scales, width):
    return scales.float().repeat_interleave(width, -1)


def per_tensor(a, b, scale_a, scale_b):
    return (a.float() @ b.float().T * scale_a * scale_b).bfloat16()


def by_torch(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16)


def per_block(a, b, scale_a, scale_b):
    a, b = a.float() * in_blocks(scale_a, 128), b.float() * in_blocks(scale_b, 128)
    return (a @ b.T).bfloat16()


def packed_fp4(a, b, scale_a, scale_b):
    def unpacked(packed, scales):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
        return torch.cat([sizes, -sizes])[codes] * in_blocks(scales.view(torch.float8_e4m3fn), 16)

    return (unpacked(a, scale_a) @ unpacked(b, scale_b).T).bfloat16()


def operands(formula, dtype):
    a, b = drawn([(32, 256), (48, 256)], torch.float32)
    if formula is packed_fp4:
        scales = [(x[:, :16].abs() + 0.1).to(FP8[0]).view(torch.uint8) for x in (a, b)]
        return [(x[:, :128] * 1e4).long().to(torch.uint8) for x in (a, b)] + scales
    scales = [x[:, :2].abs() if formula is per_block else x[0, 0].abs() for x in (a, b)]
    return [a.to(dtype), b.to(dtype), *scales]


@pytest.mark.parametrize(
    ("formula", "dtype"),
    [*product([per_tensor, by_torch, per_block], FP8), (packed_fp4, None)],
)
def test_a_product_scaled_by_two_percent_fails(formula, dtype):
    bound = Bound(formula, operands(formula, dtype))
    right = bound.outputs_of(formula)["y0"]
    assert bound.complaint({"y0": right}) == ""
    assert bound.complaint({"y0": (right.float() * 1.02).bfloat16()})


LEVELS = torch.arange(16.0) - 8


@pytest.mark.parametrize(
    ("other", "may_be_fp8"),
    [
        (lambda x, codes: x, False),
        (lambda x, codes: x[codes[:, 0].long()], False),
        (lambda x, codes: x.to(FP8[0]), True),
        (lambda x, codes: x.round(), True),
        (lambda x, codes: codes - 8, True),
        (lambda x, codes: x[:, :1] * (codes - 8), True),
        (lambda x, codes: LEVELS[codes.long()], True),
    ],
)
def test_only_two_operands_of_eight_bits_may_be_summed_as_fp8_tensor_cores_do(other, may_be_fp8):
    x, w = drawn([(32, 256), (48, 256)], torch.float16)
    codes = (x.view(torch.int16) & 15).to(torch.int8)

    def formula(x, w, codes):
        return other(x, codes).float() @ w.float().T

    bound = Bound(formula, [x, w.to(FP8[0]), codes])
    assert bound.against(formula) == ""
    assert (bound.against(lambda *given: formula(*given) * 0.997) == "") == may_be_fp8


def test_operands_may_be_dequantised_to_bfloat16_but_not_back_to_fp8():
    def through(dtype):
        def kernel(a, b, scale_a, scale_b):
            a, b = a.float() * in_blocks(scale_a, 128), b.float() * in_blocks(scale_b, 128)
            return (a.to(dtype).float() @ b.to(dtype).float().T).bfloat16()

        return kernel

    bound = Bound(per_block, operands(per_block, FP8[0]))
    assert bound.against(through(torch.bfloat16)) == ""
    assert bound.against(through(FP8[0]))


@pytest.mark.parametrize("dtype", FP8)
def test_a_cast_to_fp8_is_held_to_the_nearest_value(dtype):
    def quantised(x, scale=1.0):
        return (x.float() / x.float().abs().amax(-1, keepdim=True) * 400 * scale).to(dtype)

    bound = Bound(quantised, drawn([(32, 256)], torch.bfloat16))
    assert bound.against(quantised) == ""
    assert bound.against(lambda x: quantised(x, 1 + 1e-7)) == ""
    assert bound.against(lambda x: quantised(x, 0.999))


def test_a_product_that_quantises_its_own_operands_is_as_tight():
    def formula(a, b):
        scales = [x.float().abs().amax(-1, keepdim=True) / 448 for x in (a, b)]
        codes = [(x / scale).to(FP8[0]) for x, scale in zip((a, b), scales, strict=True)]
        return per_tensor(*codes, scales[0], scales[1].T)

    bound = Bound(formula, drawn([(32, 256), (48, 256)], torch.bfloat16))
    assert bound.against(formula) == ""
    assert bound.against(lambda a, b: (formula(a, b).float() * 1.02).bfloat16())


def test_an_assignment_into_fp8_rounds():
    def cached(x):
        cache = torch.zeros(4, 64, dtype=FP8[0])
        cache[1:3] = x * 1.3
        return cache.float()

    bound = Bound(cached, drawn([(2, 64)], torch.float32))
    assert bound.against(cached) == ""
    assert bound.against(lambda x: cached(x) * 1.001)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_an_op_whose_dtype_is_fp8_computes_in_float32(monkeypatch, dtype):
    op = replace(
        registry().op("matmul"),
        name="fp8",
        options={"dtype": (dtype,), "tf32": False},
        outputs=lambda case: {"c": hwbench.Output((case["m"], case["n"]), "bfloat16")},
    )
    monkeypatch.setitem(registry().ops, "fp8", op)
    on, case = Bench(Settings("cpu")), "fp8[m=32,n=32,k=256]"
    assert evaluate(case, lambda a, b: (a.float() @ b.float()).bfloat16(), on).reason == ""
    scaled = evaluate(case, lambda a, b: (a.float() @ b.float() * 1.02).bfloat16(), on)
    assert scaled.status == "failed"


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="torch 2.8 added the dtype")
def test_fp4_in_torchs_own_dtype_is_refused_with_the_remedy():
    def inputs(rows=4):
        return {"a": torch.zeros(rows, 8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}

    with pytest.raises(hwbench.UsageError, match=r"a is FP4.*pass its bytes as uint8"):
        hwbench.Op.from_function(lambda a: a.view(torch.uint8).float(), inputs)


@pytest.mark.parametrize("dtype", FP8)
def test_codes_that_are_only_put_in_place_are_exact(dtype):
    def placed(cache, rows):
        return cache.index_put((torch.tensor([5, 2]),), rows)

    bound = Bound(placed, [x.to(dtype) for x in drawn([(8, 16), (2, 16)], torch.float32)])
    codes = bound.outputs_of(placed)["y0"].view(torch.uint8)
    assert bound.complaint({"y0": codes.view(dtype)}) == ""
    codes[5, 3] ^= 1
    assert "y0[5, 3]" in bound.complaint({"y0": codes.view(dtype)})
