"""FP8 and FP4: what is stored in them is not computed or summed in them."""

import pytest
import torch
from hwbench.verdict.buffers import HUGE_GUARD, NAN_GUARD, UNWRITTEN, Buffer, place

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
