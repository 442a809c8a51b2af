"""The serving ops: their definitions by hand, bad input, and a model that decodes through them."""

import math
from itertools import accumulate

import numpy as np
import pytest
import torch

import hwbench
from edge_parts import assert_status
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench.timing.trials import least_traffic
from hwbench.verify.chunks import Chunks
from hwbench.verify.problem import Problem
from hwbench_models.config import Config
from hwbench_models.paged_decoder import PagedDecoder
from hwbench_models.transformer import References, Transformer, random_weights
from support import arguments_of, bench, case_of, evaluate

FP8 = torch.float8_e4m3fn
PLACES = [
    pytest.param({"name": "cpu"}, id="torch"),
    pytest.param({"name": "cuda", "mode": "sim"}, id="simulated", marks=pytest.mark.sim),
    pytest.param({"name": "cuda"}, id="cuda", marks=pytest.mark.cuda),
]
ATTENTION = "paged_attention[batch=3,length=40,heads=4,kv_heads=2,head_dim=16,page_size=4"
APPEND = "append_kv[tokens=4,kv_heads=2,head_dim=16,page_size=4"
NORM = "add_rms_norm[rows=3,cols=16"


@pytest.fixture(params=PLACES)
def backend(request):
    return hwbench.open_backend(**request.param)


def indices(numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def called(backend, op, given):
    """On copies of the tensors. Gives what it returned and the tensors as it left them."""
    moved = {
        n: x.to(backend.device, copy=True) if torch.is_tensor(x) else x for n, x in given.items()
    }
    returned = getattr(backend.ops, op)(**moved)
    return [x.cpu() for x in returned or ()], {
        n: x.cpu() for n, x in moved.items() if torch.is_tensor(x)
    }


def test_paged_attention_by_hand():
    # Pages of two slots. The sequence has pages 2 and 0, and the second has no token.
    k = torch.tensor([3.0, math.nan, math.nan, math.nan, 1.0, 2.0]).view(3, 2, 1, 1)
    o, lse = hwbench.reference(
        "paged_attention",
        q=torch.tensor([1.0, 2.0, 5.0]).view(3, 1, 1),
        k_cache=k.to(FP8),
        v_cache=(k * 2).to(FP8),
        page_table=indices([[2, 0], [1, 1]]),
        kv_lengths=indices([3, 0]),
        q_starts=indices([0, 2, 3]),
        scale=0.5,
        k_scale=2.0,
        v_scale=5.0,
        window=2,
    )
    e = math.exp
    totals = [e(1) + e(2), e(4) + e(6)]
    wanted = [(10 * e(1) + 20 * e(2)) / totals[0], (20 * e(4) + 30 * e(6)) / totals[1], 0]
    assert o.flatten().tolist() == pytest.approx(wanted, rel=1e-14)
    assert lse.flatten().tolist() == pytest.approx([*map(math.log, totals), -math.inf], rel=1e-14)


def test_append_kv_and_add_rms_norm_by_hand():
    rows, cache = torch.tensor([2.1, 7.0, -5000.0]).view(3, 1, 1), torch.ones(2, 2, 1, 1).to(FP8)
    caches = hwbench.reference(
        "append_kv",
        k=rows,
        v=rows,
        k_cache=cache,
        v_cache=cache,
        slots=indices([2, -1, 1]),
        k_scale=2.0,
        v_scale=0.5,
    )
    assert [x.float().flatten().tolist() for x in caches] == [[1, -448, 1, 1], [1, -448, 4, 1]]
    x, residual, weight = torch.tensor([[[1.0, 5.0]], [[2.0, -1.0]], [[1.0, -2.0]]])
    found = hwbench.reference("add_rms_norm", x=x, residual=residual, weight=weight[0], eps=3.5)
    assert [x.tolist() for x in found] == [[[0.75, -2.0]], [[3.0, 4.0]]]


@pytest.mark.parametrize(
    "options", ["queries=5,mixed=true,idle=true", "queries=3,window=24,shared=true,ragged=false"]
)
def test_the_cache_and_the_floor_are_as_the_batch_says(options):
    case = case_of(f"{ATTENTION},{options}]")
    given, pairs, seen, held = arguments_of(case.id), 0, set(), set()
    for table, length, count in zip(
        given["page_table"].tolist(), given["kv_lengths"], given["q_starts"].diff(), strict=True
    ):
        slots = [table[at // 4] * 4 + at % 4 for at in range(length)]
        held.update(slots)
        for end in range(max(length - count, 0), length):
            visible = slots[: end + 1][-case["window"] :]
            pairs += len(visible)
            seen.update(visible)
    assert {*given["v_cache"][:, :, 0, 0].flatten().isfinite().nonzero()[:, 0].tolist()} == held
    op = registry().op(case.op)
    assert op.arguments(case)["k_cache"].elements_read == len(seen) * 2 * 16
    assert op.flops(case) == 4 * pairs * 4 * 16


def test_the_floor_of_append_kv_counts_only_its_rows():
    problem = Problem(registry().op("append_kv"), case_of(f"{APPEND}]"), 0, bench().device)
    moved = 2 * int((problem.values(0)["slots"] >= 0).sum()) * 2 * 16 * 2
    assert least_traffic(problem) == (moved + 4 * 4, moved)


def test_sequences_one_by_one_and_chunks_give_the_answer_of_the_whole(monkeypatch):
    case = case_of("paged_attention[batch=5,length=70,queries=9,mixed=true,idle=true,head_dim=64]")
    problem = Problem(registry().op(case.op), case, 0, bench().device)
    monkeypatch.setattr("hwbench_references._padded_sequences._MOST_PADDED", 1 << 30)
    whole = hwbench.reference(case.op, **arguments_of(case.id))
    # The sequence with nine queries goes alone, and two of the others together.
    monkeypatch.setattr("hwbench_references._padded_sequences._MOST_PADDED", 4000)
    specs = {**problem.inputs, **problem.judged}
    problem.answers.chunks = Chunks(specs, problem.op.independent_axes, 0, wanted_elements=1)
    assert len(list(problem.answers.chunks)) == 2
    pieces = list(problem.expected(0))
    for name, wanted in zip(problem.judged, whole, strict=True):
        torch.testing.assert_close(torch.cat([e.value for n, _, e in pieces if n == name]), wanted)


@pytest.mark.parametrize("kept", ["kv_lengths", "q_starts"])
def test_a_plan_that_is_kept_from_the_first_call_fails(kept):
    op, plan = registry().op("paged_attention"), {}

    def kernel(**given):
        return op.variants[0](**given | {kept: plan.setdefault(kept, given[kept].clone())})

    case = next(c for c in suite_cases(op, "edge") if c["varying"] and c["mixed"])
    assert evaluate(case.id, kernel).reason.startswith("right at first, wrong on a call with fresh")


@pytest.mark.parametrize("op", ["append_kv", "paged_attention"])
def test_the_edge_suite_uses_a_page_beyond_32_bits(op):
    op = registry().op(op)
    case = next(
        c for c in suite_cases(op, "edge") if (c["layout"], c["only"]) == ("far", "k_cache")
    )
    problem = Problem(op, case, 0, bench().device)
    given = problem.values(0)
    pages = given["slots"] // case["page_size"] if "slots" in given else given["page_table"]
    assert int(pages.max()) * problem.placement("k_cache").strides[0] >= 2**31


def test_the_reference_takes_freed_pages_and_rows_that_no_sequence_owns():
    given = arguments_of(f"{ATTENTION},ragged=false,window=7]")
    usual = hwbench.reference("paged_attention", **given)
    given["page_table"][:, :8] = 1 << 20
    given["v_cache"][given["page_table"][:, 8], 0] = math.nan
    given |= {"q": given["q"][[0, 0, 1, 2, 0, 0]], "q_starts": given["q_starts"] + 1}
    o, lse = hwbench.reference("paged_attention", **given)
    torch.testing.assert_close((o[1:4], lse[1:4]), usual)
    assert not o[[0, 4, 5]].any() and lse[[0, 4, 5]].isneginf().all()


@pytest.mark.sim
@pytest.mark.parametrize("op", ["append_kv", "paged_attention"])
def test_fp8_passes_where_the_chip_has_it(op):
    cases = [c for c in suite_cases(registry().op(op), "edge") if c["cache_format"] == "fp8"]
    for case in cases:
        assert_status(case, evaluate(case.id, "triton", bench("cuda", "sim", "sm_90")), "passed")
    assert evaluate(cases[0].id, "triton", bench("cuda", "sim", "sm_80")).status == "unsupported"


@pytest.mark.sim
@pytest.mark.parametrize(
    ("where", "parameters"),
    [
        # More pieces than the merge takes at once.
        ("cuda sim sm_90", "batch=1,length=4500,heads=2,head_dim=16,dtype=float32"),
        # Several decode tiles to a sequence, which are cut between shares.
        ("cuda sim sm_90", "batch=2,length=300,queries=9,heads=7,head_dim=16,window=150"),
        # Prefill's loop with no mask, between two with one.
        ("cuda sim sm_90", "batch=1,length=500,queries=70,heads=7,head_dim=16,window=250"),
        # Products in slices.
        ("rocm sim gfx1100", "queries=40,head_dim=80,mixed=true,dtype=bfloat16,cache_format=fp8"),
    ],
)
def test_the_paths_that_only_some_chips_take(where, parameters):
    case = f"paged_attention[kv_heads=1,{parameters}]"
    result = evaluate(case, "triton", bench(*where.split()))
    assert result.status == "passed", result.reason


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bfloat16_queries_outside_float16_meet_an_fp8_cache(backend, size):
    given = arguments_of(f"{ATTENTION},dtype=bfloat16,cache_format=fp8]")
    usual, _ = called(backend, "paged_attention", given)
    given |= {"q": given["q"] * size, "scale": given["scale"] / size}
    torch.testing.assert_close(called(backend, "paged_attention", given)[0], usual)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        (NORM, "residual", lambda x: x[:2], "rows is 2 in residual, and 3 in x"),
        (NORM, "weight", torch.Tensor.float, "weight must be torch.float16, not torch.float32"),
        (NORM, "x", lambda x: x[:1].expand(3, -1), "x is changed in place"),
        (NORM, "x", lambda x: x.as_strided(x.shape, (8, 1)), "must not .* overlap itself"),
        (NORM, "x", lambda x: x[None], r"x must be \[rows, cols\]"),
        (NORM, "eps", lambda _: -1, "eps must be"),
        (APPEND, "slots", lambda x: x[:3], "tokens is 3 in slots, and 4 in k"),
        (APPEND, "slots", torch.Tensor.long, "slots must be torch.int32"),
        (APPEND, "slots", torch.Tensor.tolist, "slots must be a tensor"),
        (APPEND, "v_cache", lambda x: x.to(FP8), "v_cache must be torch.float16"),
        (APPEND, "v_cache", lambda x: x[1:], "pages is 3 in v_cache, and 4 in k_cache"),
        (APPEND, "k_scale", lambda _: 0.5, "k_scale must be 1 for a cache that is not FP8"),
        (f"{APPEND},cache_format=fp8", "v_scale", lambda _: 0, "v_scale must be a positive"),
        (APPEND, "k_scale", torch.tensor, "k_scale must be a Python number, not a Tensor"),
        (ATTENTION, "q", lambda x: x[:, :3], "3 heads are no multiple of the caches' 2"),
        (ATTENTION, "q", lambda x: x[..., :8], "head_dim is 16 in k_cache, and 8 in q"),
        (ATTENTION, "q", torch.Tensor.float, "k_cache must be torch.float32 or torch.float8"),
        (ATTENTION, "q_starts", lambda x: x[1:], "q_starts must have 4 entries, not 3"),
        (ATTENTION, "kv_lengths", lambda x: x[1:], "sequences is 2 in kv_lengths"),
        (ATTENTION, "page_table", lambda x: x[:, :0], "page_table must not be empty"),
        (ATTENTION, "window", lambda _: -1, "window must be"),
        (ATTENTION, "window", lambda _: 2**63, "window must be"),
        (ATTENTION, "scale", lambda _: math.nan, "scale must be a finite number"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_arguments_that_disagree_are_named(backend, case, name, change, message):
    given = backend.arguments(f"{case}]")
    with pytest.raises(hwbench.UsageError, match=message):
        getattr(backend.ops, case.partition("[")[0])(**given | {name: change(given[name])})


def test_one_tensor_cannot_be_both_that_are_written(backend):
    given = backend.arguments(f"{NORM}]")
    with pytest.raises(hwbench.UsageError, match="must be apart"):
        backend.ops.add_rms_norm(**given | {"residual": given["x"]})
    rows = torch.cat([given["x"], given["residual"]])
    with pytest.raises(hwbench.UsageError, match="must be apart"):
        backend.ops.add_rms_norm(**given | {"x": rows[:-1], "residual": rows[1:]})
    wanted = given["x"].float() + given["residual"]
    x, residual = torch.stack([given["x"], given["residual"]], 1).unbind(1)
    backend.ops.add_rms_norm(**given | {"x": x, "residual": residual})
    assert torch.equal(residual, wanted.to(residual))


def test_numpys_numbers_count_as_pythons(backend):
    given = arguments_of(f"{ATTENTION},cache_format=fp8]")
    numbers = {"k_scale": np.float16(1e-4), "scale": np.float16(30.1), "window": np.int64(9)}
    wanted, _ = called(
        backend, "paged_attention", given | {n: x.item() for n, x in numbers.items()}
    )
    assert all(map(torch.equal, called(backend, "paged_attention", given | numbers)[0], wanted))


@pytest.mark.parametrize(("case", "name"), [(NORM, "x"), (NORM, "residual"), (APPEND, "v_cache")])
def test_autograd_learns_of_what_is_changed_in_place(backend, case, name):
    given, op = backend.arguments(f"{case}]"), getattr(backend.ops, case.partition("[")[0])
    loss = (torch.ones_like(given[name], requires_grad=True) * given[name]).sum()
    op(**given)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        op(**given | {name: given[name].clone()})


def test_add_rms_norm_under_autograd_changes_both_tensors_or_neither():
    backend = hwbench.open_backend("cpu")
    given = backend.arguments(f"{NORM}]")
    given["weight"].requires_grad_()
    before = given["residual"].clone()
    with pytest.raises(RuntimeError, match="view"):
        backend.ops.add_rms_norm(**given | {"x": torch.stack([given["x"]] * 2).unbind()[0]})
    assert torch.equal(given["residual"], before)
    backend.ops.add_rms_norm(**given)
    given["x"].sum().backward()
    normed = torch.nn.functional.rms_norm(given["residual"], [16], eps=given["eps"])
    torch.testing.assert_close(given["weight"].grad, normed.sum(0), atol=1e-2, rtol=1e-2)


def test_fp8_rounds_once_beside_a_tie(backend):
    given = arguments_of(f"{APPEND},dtype=float32,cache_format=fp8]")
    near = torch.tensor([17 + 2**-14, 17, 19 - 2**-14, -17 - 2**-14]).repeat(4, 2, 4)
    given |= {"k": near, "k_scale": 1.0, "slots": indices([0, 1, 2, 3])}
    stored = called(backend, "append_kv", given)[1]["k_cache"].float()
    assert stored[0, 0, 0, :4].tolist() == [18, 16, 18, -18]


@pytest.mark.parametrize("last", [15, 16])
def test_a_slot_outside_the_cache_is_skipped(backend, last):
    given = arguments_of(f"{APPEND}]") | {"slots": indices([-2, 2**31 - 1, -(2**31), last])}
    _, after = called(backend, "append_kv", given)
    for name in "kv":
        wanted = given[f"{name}_cache"].clone()
        wanted.flatten(0, 1)[last:] = given[name][3]
        assert torch.equal(after[f"{name}_cache"], wanted)


@pytest.mark.parametrize(
    ("queries", "name", "at", "value"),
    [
        (1, "page_table", (1, 3), -1),
        (1, "page_table", (1, 9), 2**31 - 1),
        (1, "kv_lengths", 1, 45),
        (70, "page_table", (1, 0), 1 << 20),
        (70, "kv_lengths", 1, 2**31 - 1),
    ],
)
def test_a_page_outside_the_cache_gives_nan_in_its_sequence_alone(
    backend, queries, name, at, value
):
    text = f"{ATTENTION},queries={queries},mixed=true,ragged=false]"
    given = arguments_of(text if queries == 1 else text.replace("length=40", "length=80"))
    usual, _ = called(backend, "paged_attention", given)
    given[name][at] = value
    own = slice(*given["q_starts"][1:3])
    for found, wanted in zip(called(backend, "paged_attention", given)[0], usual, strict=True):
        wanted[own] = math.nan
        torch.testing.assert_close(found, wanted, equal_nan=True)


def test_pages_behind_the_window_may_have_been_freed(backend):
    given = arguments_of(f"{ATTENTION},ragged=false,window=7]")
    usual, _ = called(backend, "paged_attention", given)
    given["page_table"][:, :8] = -1
    torch.testing.assert_close(called(backend, "paged_attention", given)[0], usual)


def test_rows_that_no_sequence_owns_and_starts_that_make_no_sense(backend):
    given = arguments_of(f"{ATTENTION}]")
    usual, _ = called(backend, "paged_attention", given)
    padded = {"q": given["q"][[0, 0, 1, 2, 0, 0]], "q_starts": given["q_starts"] + 1}
    o, lse = called(backend, "paged_attention", given | padded)[0]
    torch.testing.assert_close([o[1:4], lse[1:4]], usual)
    assert not o[[0, 4, 5]].any() and lse[[0, 4, 5]].isneginf().all()
    wild = {"q_starts": indices([-9, 2**31 - 1, 3, 3]), "kv_lengths": indices([-5, 40, 40])}
    o, lse = called(backend, "paged_attention", given | wild)[0]
    assert not o.any() and lse.isneginf().all()


def test_views_of_one_head_major_cache(backend):
    given = backend.arguments(f"{ATTENTION}]")
    usual = backend.ops.paged_attention(**given)
    both = torch.stack([given["k_cache"], given["v_cache"]], 1).transpose(2, 3).contiguous()
    k_cache, v_cache = both.transpose(2, 3).unbind(1)
    found = backend.ops.paged_attention(**given | {"k_cache": k_cache, "v_cache": v_cache})
    assert all(map(torch.equal, found, usual))


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["triton", "torch"])
def test_a_captured_graph_follows_the_lengths(kernel):
    backend = hwbench.open_backend("cuda", kernel=kernel)
    given = backend.arguments("paged_attention[batch=8,length=2000,ragged=false]")
    backend.ops.paged_attention(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = backend.ops.paged_attention(**given)
    given["kv_lengths"].copy_(indices([2000, 0, 1, 77, 1999, 640, 3, 1024]))
    graph.replay()
    torch.testing.assert_close(captured, backend.ops.paged_attention(**given))


def test_the_model_decodes_through_the_cache_to_the_same_tokens(backend):
    config = Config(vocab=50, n_heads=4, num_kv_heads=2)
    weights = random_weights(config, torch.Generator().manual_seed(0))
    plain = Transformer(config, weights, References())
    on_device = {name: tensor.to(backend.device) for name, tensor in weights.items()}
    decoder = PagedDecoder(Transformer(config, on_device, backend.ops), 2, longest=12, page_size=4)
    # The second prompt comes late and in two chunks, while the first sequence is decoding.
    texts, arriving = [[], []], [[[7, 1, 30]], [[], [4, 9, 9, 2, 41], [5, 18]]]
    following, generated = [None, None], set()
    for step in range(6):
        chunks = [
            parts[step] if step < len(parts) else [token]
            for parts, token in zip(arriving, following, strict=True)
        ]
        logits = decoder.step(chunks).cpu()
        for at, end in enumerate(accumulate(map(len, chunks))):
            texts[at] += chunks[at]
            if chunks[at]:
                wanted = plain.logits(torch.tensor([texts[at]]))[-1]
                torch.testing.assert_close(logits[end - 1].double(), wanted, rtol=0, atol=2e-5)
                following[at] = int(logits[end - 1].argmax())
                assert following[at] == wanted.argmax()
                generated.add(following[at])
    assert decoder.lengths == [8, 10] and len(generated) > 3
    with pytest.raises(hwbench.UsageError, match="would have 13 tokens, of 12"):
        decoder.step([[], [1, 2, 3]])
