"""The ways in which the portable kernels share out work, each on a small shape that takes it."""

import pytest

from hwbench_portable import AttentionTile, MatmulTile, ShortAttention
from launches import chip_of, launches
from support import bench, case_of, evaluate

pytestmark = pytest.mark.sim


@pytest.fixture
def kernels_that_pass(monkeypatch):
    """Checks a case on an H100 with these limits, and gives the names of what it launches."""

    def check(case, **limits):
        on = bench("cuda", "sim", "sm_90")
        for name, value in limits.items():
            monkeypatch.setitem(on.device.limits, name, value)
        result = evaluate(case, "triton", on)
        assert (result.status, result.reason) == ("passed", "")
        return [launch["functions"][0]["name"] for launch in launches(on.device, case_of(case))]

    return check


@pytest.mark.parametrize(
    ("cols", "cores", "expected"),
    [
        (150, 2, ["_forward_kernel", "_backward_kernel"]),
        (150, 3, ["_forward_parts_kernel"] * 2 + ["_backward_parts_kernel"] * 2),
        # More blocks than a row may have parts.
        (8200, 3, ["_forward_parts_kernel"] * 2 + ["_backward_parts_kernel"] * 2),
    ],
)
def test_softmax_splits_rows_that_are_fewer_than_the_cores(
    kernels_that_pass, cols, cores, expected
):
    case = f"softmax[rows=2,cols={cols},dtype=float32,values=masked,grad=true]"
    assert kernels_that_pass(case, row_block=64, cores=cores) == expected


@pytest.mark.parametrize(("per_core", "in_halves"), [(1, True), (0, False)])
def test_matmul_and_its_gradients_by_tma(kernels_that_pass, per_core, in_halves):
    tiles = (MatmulTile(16, 32, 16, 4, 2, per_core, in_halves),)
    names = kernels_that_pass("matmul[m=40,n=72,k=56,grad=true]", matmul_tma=tiles, cores=2)
    assert names == ["_tma_kernel"] * 3


@pytest.mark.parametrize("shape", ["n=130,k=16", "n=128,k=20", "n=128,k=16,dtype=float32"])
def test_matmul_keeps_from_tma_what_it_cannot_load(kernels_that_pass, shape):
    assert kernels_that_pass(f"matmul[m=128,{shape}]") == ["_kernel"]


@pytest.mark.parametrize(
    ("shape", "columns"),
    [
        ("m=16,n=12288,k=4096", 128),
        ("m=16,n=8192,k=4096", 64),
        ("m=16,n=3072,k=1024", 32),
        ("m=2048,n=12288,k=4096", 256),
        ("m=2048,n=1024,k=3072", 128),
    ],
)
def test_matmul_narrows_its_tile_where_cores_would_idle(monkeypatch, shape, columns):
    chip = chip_of("cuda", "sm_90")
    monkeypatch.setitem(chip.limits, "cores", 132)
    (launch,) = launches(chip, case_of(f"matmul[{shape}]"))
    assert launch["arguments"]["TILE_N"] == columns


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("m=257,n=136,k=384", ["_decoding_kernel", "_tma_kernel"]),
        ("m=256,n=13,k=128,dtype=float16", ["_decoding_kernel", "_kernel"]),
        ("m=256,n=21,k=96,format=mxfp4,values=tiny,layout=sliced", ["_decoding_kernel", "_kernel"]),
        # float16 lacks the range of these weights.
        ("m=256,n=21,k=96,format=mxfp4,dtype=float16", ["_kernel"]),
        ("m=255,n=21,k=128", ["_kernel"]),
    ],
)
def test_4_bit_weights_are_decoded_once_for_many_rows(kernels_that_pass, parameters, expected):
    assert kernels_that_pass(f"w4a16_matmul[{parameters}]") == expected


@pytest.mark.parametrize("counted", [70, 69])
def test_embeddings_gradient_with_long_and_short_runs(kernels_that_pass, counted):
    case = "embedding[vocab=23,dim=130,tokens=70,grad=true]"
    assert ("_sort_kernel" in kernels_that_pass(case, counted_ids=counted)) == (counted == 70)


@pytest.mark.parametrize(
    "more", ["heads=4,kv_heads=1,grad=true", "heads=3,kv_heads=1,causal=false"]
)
@pytest.mark.parametrize(("one_loop", "programs"), [(True, 1000), (False, 5)])
def test_short_attention_with_sequences_in_turns(kernels_that_pass, more, one_loop, programs):
    short = ShortAttention(AttentionTile(32, 16, 4, 2), 64, sequences=2, one_loop=one_loop)
    case = f"attention[batch=3,seq=21,head_dim=16,{more}]"
    assert kernels_that_pass(case, attention_short=short, programs=programs)[0] == "forward_kernel"
