"""The launch plan of the CUDA C++ quantised products, which needs no GPU."""

import random

import pytest

from hwbench_cuda.kernels.formats import block_alignment
from hwbench_cuda.kernels.product_plan import Product, alignment_of, plan
from hwbench_cuda.kernels.quant_matmul import shared_bytes, tiling
from hwbench_cuda.kernels.quant_matvec import PROGRAM, STREAMED
from hwbench_cuda.kernels.streamed_plan import plan_stream
from hwbench_portable.quant_formats import FORMATS

# Multiprocessors and shared memory of an H100, an A100 and an RTX 3090.
CHIPS = [(132, 232448), (108, 166912), (82, 101376)]


def format_and_k(draw):
    format = draw.choice(list(FORMATS.values()))
    return format.name, format.block_values * draw.randint(1, 28672 // format.block_values)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_plan_fits_the_chip_and_covers_the_work(chip):
    draw = random.Random(0)
    for _ in range(500):
        format, k = format_and_k(draw)
        rows, columns = int(2 ** draw.uniform(0, 18)), draw.randint(1, 20)
        product = Product(format, rows, k, columns, 2, draw.choice([1, 3, 200]), rows % 2 == 0)
        fast, plain = (plan(PROGRAM, product, per_column, *chip) for per_column in (False, True))
        tiles, run, longer = fast.sharing
        assert plain.sharing == fast.sharing
        assert fast.shared_bytes <= chip[1]
        assert fast.columns in (1, 2, 4, 8, 16)
        assert (fast.blocks - 1) * tiles * 16 < rows <= fast.blocks * tiles * 16
        assert run * fast.threads // 32 + longer >= tiles * -(-k // 512)
        assert plain.blocks * plain.threads >= 2 * rows


@pytest.mark.parametrize("chip", CHIPS)
def test_a_streamed_plan_fits_the_chip_and_gives_each_unit_a_thread(chip):
    draw = random.Random(0)
    for _ in range(500):
        format, k = format_and_k(draw)
        rows, units = int(2 ** draw.uniform(0, 24)), -(-k // 256)
        product = Product(format, rows, k, draw.randint(1, 2), 2, draw.choice([1, 3, 200]))
        chosen = plan_stream(STREAMED, product, *chip)
        if chosen is None:
            assert chip == CHIPS[-1]
            continue
        _, parts, block_rows, step_rows, over_units = chosen.streaming["numbers"][0].tolist()
        assert chosen.shared_bytes <= chip[1]
        assert (chosen.blocks - 1) * block_rows < rows <= chosen.blocks * block_rows
        assert 32 * parts == k and 0 < step_rows * units <= chosen.threads
        assert all(n * over_units >> 20 == n // units for n in range(chosen.threads + 1))


def test_a_row_with_more_units_than_threads_is_not_streamed():
    assert plan_stream(STREAMED, Product("Q2_0", 9, 131072, 1, 2), *CHIPS[0]) is None


@pytest.mark.parametrize("format", FORMATS)
def test_a_large_layer_takes_eight_columns_in_one_pass_on_an_h100(format):
    assert plan(PROGRAM, Product(format, 28672, 8192, 8, 2), False, *CHIPS[0]).columns == 8


@pytest.mark.parametrize("format", FORMATS)
def test_a_prompts_tile_fits_the_smallest_chip(format):
    assert shared_bytes(format, 4, block_alignment(format)) <= CHIPS[-1][1]


def test_k_is_cut_into_slices_only_where_blocks_are_few():
    assert tiling("Q4_K", row_tiles=96, units=16, cols=512, multiprocessors=132) == (4, 16)
    assert tiling("Q4_K", row_tiles=32, units=48, cols=32, multiprocessors=132)[1] <= 12


def test_columns_that_cannot_fit_are_declined():
    with pytest.raises(NotImplementedError, match="262144 values do not fit"):
        plan(PROGRAM, Product("Q2_0", 16, 262144, 1, 2), False, *CHIPS[0])


def test_wide_reads_need_the_address_the_stride_and_the_unit_to_allow_them():
    assert alignment_of("IQ4_NL", 512, 1440) == 16
    assert alignment_of("IQ4_NL", 512, 360) == 8
    assert alignment_of("IQ4_NL", 514, 1440) == 2
    assert alignment_of("Q6_K", 512, 3360) == 4
    assert alignment_of("MXFP4", 512, 17) == 1
    assert alignment_of("IQ4_XS", 512, 1360) == 8
    assert alignment_of("IQ2_XXS", 512, 2112) == 2
