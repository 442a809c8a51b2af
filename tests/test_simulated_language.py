"""The engine's answers against torch's, for the parts of Triton that kernels use today."""

import math
from collections import namedtuple

import pytest
import torch

import hwbench
from simulating import fault_of, simulated

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")
pytestmark = pytest.mark.sim

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def needs(owner, name):
    return pytest.mark.skipif(not hasattr(owner, name), reason=f"this Triton has no {name}")


def assert_same(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def cast_kernel(x, y, N: tl.constexpr, ROUNDING: tl.constexpr = None):
    at = tl.arange(0, N)
    tl.store(y + at, tl.load(x + at).to(y.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def cast(x, dtype, rounding=None):
    y = torch.empty(len(x), dtype=dtype)
    with simulated():
        cast_kernel[(1,)](x, y, len(x), rounding)
    return y


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_is_read_exactly_and_rounded_to_nearest_even_with_saturation(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(cast(codes, torch.float32), codes)
    values, largest = codes.float().nan_to_num(0, 0, 0).sort().values, torch.finfo(dtype).max
    halfway = (values + values.roll(1)) / 2
    x = torch.cat([values, halfway, halfway * 1.001, halfway * 0.999])
    x[:4] = torch.tensor([math.inf, -3 * largest, math.nan, -1e-30])
    assert_same(cast(x, dtype), x.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_rounding_towards_zero(dtype):
    step = torch.finfo(dtype).eps
    x = torch.tensor([1 + 0.9 * step, -1 - 1.9 * step, 1 + step, 3.4e38])
    assert cast(x, dtype, "rtz").tolist() == [1, -1 - step, 1 + step, torch.finfo(dtype).max]


def test_floats_saturate_as_integers():
    x = torch.tensor([-2.9, 3e9, -math.inf, math.nan])
    assert cast(x, torch.int32).tolist() == [-2, 2**31 - 1, -(2**31), 0]


@triton.jit
def tile_at(pointer, ROWS: tl.constexpr, COLS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def dot_kernel(a, b, c, PRECISION: tl.constexpr = "ieee"):
    left, right = tl.load(tile_at(a, 16, 32)), tl.load(tile_at(b, 32, 16))
    tl.store(tile_at(c, 16, 16), tl.dot(left, right, input_precision=PRECISION))


@pytest.mark.parametrize("dtype", [*FP8[:2], torch.int8], ids=str)
def test_products_of_bytes(dtype):
    a, b = torch.randint(-7, 8, (2, 512)).to(dtype)
    c = torch.zeros(16, 16)
    with simulated():
        dot_kernel[(1,)](a, b, c)
    assert_same(c, a.float().view(16, 32) @ b.float().view(32, 16))


@needs(triton._C.libtriton.ir.INPUT_PRECISION, "BF16x3")
def test_each_precision_of_a_product_keeps_its_own_bits():
    a, c = torch.full((16, 32), 1 + 2**-9 + 2**-12 + 2**-20), torch.zeros(16, 16)
    for precision, lost in {"ieee": 0, "bf16x3": 2**-20, "tf32": 2**-20 + 2**-12}.items():
        with simulated():
            dot_kernel[(1,)](a, torch.eye(32, 16), c, precision)
        assert_same(c, a[:, :16] - lost)


@triton.jit
def scaled_kernel(a, a_scale, b, b_scale, c):
    left, right = tl.load(tile_at(a, 16, 32)), tl.load(tile_at(b, 64, 16))
    scales = tl.load(tile_at(a_scale, 16, 2)), tl.load(tile_at(b_scale, 16, 2))
    tl.store(tile_at(c, 16, 16), tl.dot_scaled(left, scales[0], "e2m1", right, scales[1], "e4m3"))


def test_a_scaled_product_of_fp4_and_fp8():
    codes, b = torch.randint(16, (16, 64)), torch.randint(-7, 8, (64, 16)).float()
    a = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    packed, c = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), torch.zeros(16, 16)
    scales = torch.randint(125, 130, (2, 16, 2), dtype=torch.uint8)
    with simulated():
        scaled_kernel[(1,)](packed, scales[0], b.to(FP8[0]), scales[1], c)
    factors = (2.0 ** (scales - 127.0)).repeat_interleave(32, -1)
    assert_same(c, (a * factors[0]) @ (b * factors[1].T))


@triton.jit
def unary_kernel(x, y, FUNCTION: tl.constexpr, SECOND: tl.constexpr):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(y + tl.arange(0, 4), FUNCTION(values) if SECOND is None else FUNCTION(values, SECOND))


def from_libdevice(name, x, second=None):
    y = torch.zeros(4, dtype=torch.float64)
    with simulated():
        unary_kernel[(1,)](torch.tensor(x), y, getattr(libdevice, name), second)
    return y.tolist()


@pytest.mark.parametrize(
    ("name", "second", "reference"),
    [
        *(
            (n, None, getattr(math, n))
            for n in ("tanh", "asin", "expm1", "log1p", "erfc", "lgamma")
        ),
        ("tgamma", None, math.gamma),
        ("fast_expf", None, math.exp),
        ("cospi", None, lambda x: math.cos(math.pi * x)),
        ("normcdf", None, lambda x: (1 + math.erf(x / 2**0.5)) / 2),
        ("j0", None, lambda x: torch.special.bessel_j0(torch.tensor(x)).item()),
        ("pow", 3, lambda x: x**3),
        ("atan2", -2.0, lambda x: math.atan2(x, -2)),
        ("remainder", 0.25, lambda x: math.remainder(x, 0.25)),
        ("fast_dividef", 3.0, lambda x: x / 3),
    ],
)
def test_libdevices_functions(name, second, reference):
    x = [-0.875, -0.25, 0.125, 0.75]
    assert from_libdevice(name, x, second) == pytest.approx(list(map(reference, x)), rel=1e-6)


def test_libdevices_roundings_and_bits():
    x = [-2.5, -0.5, 1.5, 2.5]
    assert from_libdevice("round", x) == [-3, -1, 2, 3]
    assert from_libdevice("llrint", x) == from_libdevice("float2int_rn", x) == [-2, 0, 2, 2]
    assert from_libdevice("float2int_rd", x) == [-3, -1, 1, 2]
    assert from_libdevice("add_ru", [1.0, -1, 1, 1], 1e-12)[:2] == [1 + 2**-23, -1 + 2**-24]
    assert from_libdevice("float_as_int", [1.0] * 4)[0] == 0x3F800000
    assert from_libdevice("popc", [0, 7, -1, 8]) == [0, 3, 64, 1]
    assert from_libdevice("clz", [0, 7, -1, 8]) == [64, 61, 0, 60]
    assert from_libdevice("ffs", [0, 7, -2, 8]) == [0, 1, 2, 4]


@triton.jit
def block_pointer_kernel(x, y, rows, CHECKED: tl.constexpr, PADDING: tl.constexpr):
    source = tl.make_block_ptr(x, (rows, 6), (6, 1), (tl.program_id(0) * 4, 0), (4, 4), (1, 0))
    total = tl.zeros((4, 4), tl.float32)
    for _ in range(2):
        total += tl.load(source, boundary_check=CHECKED, padding_option=PADDING)
        source = tl.advance(source, (0, 4))
    sums = tl.make_block_ptr(y, (rows,), (1,), (tl.program_id(0) * 4,), (4,), (0,))
    tl.store(sums, tl.sum(total, 1).to(sums.dtype.element_ty), boundary_check=(0,))


def test_block_pointers():
    x, y = torch.arange(42.0).view(7, 6), torch.zeros(7)
    with simulated(y=y):
        block_pointer_kernel[(2,)](x, y, 7, (0, 1), "zero")
    assert_same(y, x.sum(1))
    assert "out of bounds" in fault_of(lambda: block_pointer_kernel[(2,)](x, y, 7, (1,), "zero"))
    assert "undefined" in fault_of(lambda: block_pointer_kernel[(2,)](x, y, 7, (0, 1), ""), y=y)


@triton.jit
def descriptor_kernel(source, y, totals, rows, stride):
    target = tl.make_tensor_descriptor(y, [rows, 6], [stride, 1], [4, 8])
    tile = source.load([tl.program_id(0) * 4, 0])
    target.store([tl.program_id(0) * 4, 0], tile + 1)
    tl.make_tensor_descriptor(totals, [4, 8], [8, 1], [4, 8]).atomic_add([0, 0], tile)


@needs(tl, "make_tensor_descriptor")
def test_tensor_descriptors_made_on_the_host_and_in_the_kernel():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, y, totals = torch.arange(56.0).view(7, 8), torch.zeros(7, 8), torch.zeros(4, 8)
    source = TensorDescriptor.from_tensor(x, [4, 8])
    with simulated(y=y):
        descriptor_kernel[(2,)](source, y, totals, 7, 8)
    assert_same(y, (x + 1) * (torch.arange(8) < 6))
    assert_same(totals, x[:4] + torch.cat([x[4:], torch.zeros(1, 8)]))
    assert "out of bounds" in fault_of(lambda: descriptor_kernel[(2,)](source, y, totals, 8, 8))
    assert "stride is no" in fault_of(lambda: descriptor_kernel[(2,)](source, y, totals, 7, 6))


@triton.jit
def atomics_kernel(x, total, extremes):
    value = tl.load(x + tl.program_id(0))
    tl.atomic_add(total, value)
    tl.atomic_max(extremes, value.to(tl.float32))
    tl.atomic_min(extremes + 1, value.to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_an_atomic_sum_is_rounded_at_each_addition(dtype):
    if dtype == torch.bfloat16 and triton.__version__ < "3.4":
        pytest.skip("this Triton has no bfloat16 atomics")
    x, total, extremes = torch.randn(64).to(dtype), torch.zeros(1, dtype=dtype), torch.zeros(2)
    with simulated():
        atomics_kernel[(64,)](x, total, extremes)
    assert (total.item(), *extremes.tolist()) == (sum(x).item(), x.max().item(), x.min().item())


@triton.jit
def recurrence(gain, value, next_gain, next_value):
    return gain * next_gain, value * next_gain + next_value


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def blocks_kernel(x, out):
    values = tl.load(tile_at(x + tl.program_id(0) * 32, 4, 8))
    even, odd = tl.split(values.reshape(4, 4, 2))
    results = (
        tl.associative_scan((tl.full((4, 8), 2, tl.float32), values), 1, recurrence)[1],
        tl.cumsum(values, 0, reverse=True),
        tl.reduce(values, 1, larger, keep_dims=True),
        values.argmin(0)[None, :],
        tl.sort(values, descending=True),
        tl.flip(values, 1),
        tl.join(odd, even).reshape(4, 8),
        values.T.reshape(4, 8),
        tl.gather(values, tl.arange(0, 32).reshape(4, 8) * 3 % 8, 1),
        tl.histogram(values.to(tl.int32).ravel(), 8)[None, :],
        (values.to(tl.int32) - 4) // 3 * 10 + (values.to(tl.int32) - 4) % 3,
        values > 1 and not values > 5 and tl.program_id(0) == 1,
    )
    for at in tl.static_range(len(results)):
        tl.store(tile_at(out + (at * 2 + tl.program_id(0)) * 32, 4, 8), results[at])


@pytest.mark.filterwarnings("ignore")
def test_scans_reductions_and_rearrangements_of_a_batch():
    x, out = torch.randint(9, (2, 4, 8)).float(), torch.zeros(12, 2, 4, 8)
    with simulated(out=out):
        blocks_kernel[(2,)](x, out)
    powers = 2.0 ** torch.arange(8)
    expected = [
        (x / powers).cumsum(2) * powers,
        x.flip(1).cumsum(1).flip(1),
        x.amax(2, keepdim=True),
        x.argmin(1, keepdim=True),
        x.sort(descending=True).values,
        x.flip(2),
        x.view(2, 4, 4, 2).flip(3).view(2, 4, 8),
        x.mT.reshape(2, 4, 8),
        x[..., torch.arange(8) * 3 % 8],
        (x.view(2, 32, 1) == torch.arange(8)).sum(1, keepdim=True),
        ((x - 4) / 3).trunc() * 10 + (x - 4).fmod(3),
        (x > 1) & (x <= 5) & torch.tensor([False, True]).view(2, 1, 1),
    ]
    for got, wanted in zip(out, expected, strict=True):
        assert_same(got, wanted.expand_as(got))


@triton.jit
def collatz_kernel(steps, visits):
    own = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    tl.store(steps + own, tl.load(steps + own) + 100)
    tl.atomic_add(visits, 1)
    if own % 7 == 6:
        return
    value = own + 1
    while value != 1:
        value = value // 2 if value % 2 == 0 else 3 * value + 1
        tl.store(steps + own, tl.load(steps + own) + 1)


def test_programs_that_part_ways_each_run_exactly_once():
    def count(value):
        return 0 if value == 1 else 1 + count(3 * value + 1 if value % 2 else value // 2)

    steps, visits = torch.zeros(24, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with simulated() as seen:
        collatz_kernel[(6, 4)](steps, visits)
    counts = [count(own + 1) * (own % 7 != 6) for own in range(24)]
    assert (steps.tolist(), visits.item()) == ([100 + n for n in counts], 24)
    assert seen.bytes_stored == 4 * (48 + sum(counts))


@triton.jit
def checking_kernel(x, N: tl.constexpr):
    tl.static_assert(N > 1, "N is too small")
    tl.assume(tl.program_id(0) < N)
    if tl.program_id(0) == 1:
        tl.device_print("x", tl.load(x + tl.arange(0, 2)))


def test_assertions_and_printing(capsys):
    x = torch.tensor([1.5, 2.5], dtype=torch.bfloat16)
    assert "N is too small" in fault_of(lambda: checking_kernel[(1,)](x, 1))
    assert "false in program (2, 0, 0)" in fault_of(lambda: checking_kernel[(3,)](x, 2))
    with simulated():
        checking_kernel[(2,)](x, 2)
    assert capsys.readouterr().out == "program (1, 0, 0) x [1.5 2.5]\n"


@triton.jit
def unsigned_kernel(x):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(x + at, tl.load(x + at).to(tl.uint32, bitcast=True) + 1)


def test_what_one_chip_allows_another_still_refuses():
    x = torch.zeros(8, dtype=torch.int32)
    with simulated("cuda"):
        unsigned_kernel[(2,)](x)
    assert x.tolist() == [1] * 8
    with pytest.raises(hwbench.KernelFault, match="uint32"), simulated("npu"):
        unsigned_kernel[(2,)](x)


def test_every_function_of_libdevice_is_known():
    from hwbench_portable.simulator.engine.libdevice import function_named, lacking

    names = [name for name, member in vars(libdevice).items() if callable(member)]
    assert len(names) > 190
    missing = {name for name in names if getattr(function_named(name), "func", None) is lacking}
    assert missing == {"rcp64h"}


@triton.jit
def random_kernel(out):
    words = tl.randint4x(0, tl.program_id(0) + tl.zeros((1,), tl.int32))
    for at in tl.static_range(4):
        tl.store(out + tl.program_id(0) * 4 + at + tl.arange(0, 1), words[at])


def test_philox_gives_its_published_answer():
    out = torch.zeros(2, 4, dtype=torch.int32)
    with simulated():
        random_kernel[(2,)](out)
    assert out[0].view(torch.uint32).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert not torch.equal(*out)


@triton.jit
def rows_kernel(x, y, rows):
    source = tl.make_tensor_descriptor(x, [8, 8], [8, 1], [1, 8])
    target = tl.make_tensor_descriptor(y, [8, 8], [8, 1], [1, 8])
    at = tl.arange(0, 8)
    gathered = source.gather(tl.load(rows + at), 0)
    target.scatter(tl.map_elementwise(larger, gathered, tl.full((8, 8), 20, tl.float32)), 7 - at, 0)


@needs(tl, "map_elementwise")
def test_a_descriptor_gathers_and_scatters_rows():
    x, y, rows = torch.arange(64.0).view(8, 8), torch.zeros(8, 8), torch.randperm(8).int()
    with simulated(y=y):
        rows_kernel[(1,)](x, y, rows)
    assert_same(y, x[rows].clamp(min=20).flip(0))


@triton.jit
def polling_kernel(flag, x):
    if tl.program_id(0) == 0:
        tl.atomic_poll(flag, 1)
        tl.store(x + 1, tl.load(x) + tl.atomic_load(flag) + tl.atomic_poll(flag, 5, timeout_ns=9))
    else:
        tl.store(x, 2)
        tl.atomic_store(flag, 1)


@needs(tl, "atomic_poll")
def test_polling_waits_for_an_atomic_store():
    flag, x = torch.zeros(1, dtype=torch.int32), torch.zeros(2)
    with simulated():
        polling_kernel[(2,)](flag, x)
    assert x.tolist() == [2, 3]


@needs(tl.core, "_aggregate")
def test_aggregates_named_tuples_and_enclosed_names():
    @tl.core._aggregate
    class Row:
        start: tl.tensor
        length: tl.constexpr

        @triton.constexpr_function
        def __init__(self, start, length):
            self.start, self.length = start, tl.constexpr(length)

        @triton.jit
        def total(self):
            return tl.sum(tl.load(self.start + tl.arange(0, self.length)))

    @triton.jit
    def kernel(given):
        tl.store(given.y, Row(given.x, 4).total() * given.scale)

    given = namedtuple("Given", "x y scale")(torch.arange(4.0), torch.zeros(1), 0.5)
    with simulated():
        kernel[(1,)](given)
    assert given.y.item() == 3
