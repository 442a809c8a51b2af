"""argmax and sample: what the judge catches, and the kernels on rows with a known answer."""

import math
from collections import Counter

import pytest
import torch

import hwbench
from hwbench.core.settings import Tolerance
from hwbench.core.suites import suite_cases
from hwbench_references import sample
from support import bench, evaluate

KERNELS = [
    pytest.param((("cpu",), "torch"), id="torch"),
    pytest.param((("npu", "sim"), "triton"), id="simulated", marks=pytest.mark.sim),
    pytest.param((("cuda",), "torch"), id="cuda-torch", marks=pytest.mark.cuda),
    pytest.param((("cuda",), "triton"), id="cuda-triton", marks=pytest.mark.cuda),
    pytest.param((("cuda",), "cuda"), id="cuda-cuda", marks=pytest.mark.cuda),
]
MUTANTS = {mutant.__name__: mutant for mutant in sample.MUTANTS}
KEEP_ALL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
JUST_UNDER_1 = 1 - 2**-24
# A program holds a short row whole, and a long one in chunks.
SHORT, LONG = 40, 4200
EACH_METHOD = ["top_k=0,top_p=1", "top_k=0", "top_k=50", "top_k=1000"]


def called(kernel, op, **arguments):
    place, name = kernel
    on = bench(*place)
    for key in arguments.keys() & {"logits", "uniform"}:
        arguments[key] = arguments[key].to(on.device.torch_device)
    with on.device.observe():
        return on.function(op, name)(**arguments).tolist()


def drawn(kernel, row, uniform, **settings):
    arguments = {"logits": row.repeat(len(uniform), 1), "uniform": torch.as_tensor(uniform)}
    return called(kernel, "sample", **arguments, **{**KEEP_ALL, **settings})


def row_of(vocab, probabilities):
    """Every other token has a logit of -inf."""
    row = torch.full((vocab,), -math.inf)
    row[list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    return row


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, {0, 1, 3, 4}),
        ({"top_k": 99}, {0, 1, 3, 4}),
        ({"top_k": 2}, {3, 1}),
        ({"top_p": 0.5}, {3, 1}),
        ({"top_p": 0.7}, {3, 1, 4}),
        # Renormalised, the first two hold 0.72.
        ({"top_k": 3, "top_p": 0.7}, {3, 1}),
        ({"temperature": 0.25, "top_p": 0.7}, {3}),
        ({"temperature": 0}, {3}),
    ],
    ids=str,
)
def test_the_reference_keeps_what_the_definition_says(settings, kept):
    logits = row_of(6, {0: 0.1, 1: 0.25, 3: 0.4, 4: 0.25}).repeat(50, 1)
    arguments = {"logits": logits, "uniform": torch.linspace(0, JUST_UNDER_1, 50)}
    assert set(hwbench.reference("sample", **arguments, **KEEP_ALL | settings).tolist()) == kept


@pytest.mark.parametrize(
    ("mutant", "finding"),
    [
        ("kept_set_one_too_large", "one token too large"),
        ("kept_set_one_too_small", "too small by one token"),
        ("temperature_a_tenth_high", "too flat"),
        ("temperature_a_tenth_low", "too sharp"),
    ],
)
def test_the_smoke_suite_catches(mutant, finding):
    results = [evaluate(case.id, MUTANTS[mutant]) for case in suite_cases(sample.OP, "smoke")]
    assert any(result.status == "failed" and finding in result.reason for result in results)


@pytest.mark.parametrize("mutant", ["kept_set_one_too_large", "kept_set_one_too_small"])
@pytest.mark.parametrize("unused", [{"top_k": 0}, {"top_p": 1.0}], ids=["top_p", "top_k"])
def test_the_edge_suite_catches_it_on_long_rows_too(mutant, unused):
    cases = [
        case
        for case in suite_cases(sample.OP, "edge")
        if case["vocab"] > 8192 and case["rows"] > 4 and unused.items() <= case.parameters.items()
    ]
    assert "failed" in [evaluate(case.id, MUTANTS[mutant]).status for case in cases]


@pytest.mark.parametrize(
    ("applies", "slip"),
    [
        (lambda vocab, t, k, p: not k, lambda t, k: {"top_k": 64}),
        (lambda vocab, t, k, p: 32 < k <= 64, lambda t, k: {"top_k": k - 1}),
        (lambda vocab, t, k, p: k > 64, lambda t, k: {"top_k": k + 1}),
        (lambda vocab, t, k, p: k > 64, lambda t, k: {"top_k": k - 1}),
        (lambda vocab, t, k, p: t > 1, lambda t, k: {"temperature": 1.0}),
        (lambda vocab, t, k, p: k, lambda t, k: {"temperature": t * 1.1}),
        (lambda vocab, t, k, p: p < 1, lambda t, k: {"temperature": t * 0.9}),
        (lambda vocab, t, k, p: vocab > 16384, lambda t, k: {"temperature": 0}),
        (lambda vocab, t, k, p: vocab > 4096 and not k and p == 1, lambda t, k: {"temperature": 0}),
    ],
)
def test_the_edge_suite_catches_a_slip_on_one_path(applies, slip):
    def kernel(logits, uniform, temperature, top_k, top_p):
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        return sample.reference(logits.float(), uniform, **settings | slip(temperature, top_k))

    names = ("vocab", "temperature", "top_k", "top_p")
    cases = [case for case in suite_cases(sample.OP, "edge") if case["rows"] >= 32]
    on_the_path = [case for case in cases[::-1] if applies(*(case[name] for name in names))]
    assert any(evaluate(case.id, kernel).status == "failed" for case in on_the_path)


@pytest.mark.parametrize(
    ("mutant", "finding"),
    [
        ("generator_of_its_own", "uniform must be the only source of randomness"),
        ("fixed_seed_in_place_of_uniform", "it ignores uniform"),
    ],
)
def test_randomness_must_come_from_uniform(mutant, finding):
    result = evaluate("sample[rows=256,vocab=4,values=runners_up]", MUTANTS[mutant])
    assert result.status == "failed"
    assert finding in result.reason


def test_a_draw_that_moves_in_a_few_rows_is_only_a_race():
    generator = torch.Generator().manual_seed(0)

    def kernel(logits, uniform, **settings):
        nudged = (uniform + torch.rand(len(uniform), generator=generator) / 100) % 1
        return sample.reference(logits, nudged, **settings)

    result = evaluate("sample[rows=1024,vocab=16]", kernel)
    assert (result.status, result.deterministic) == ("passed", False)


def test_a_kernel_may_map_uniform_in_any_way():
    for variant in sample.VARIANTS:
        assert hwbench.check("sample", variant, backend="cpu", suite="smoke").exit_status == 0


@pytest.mark.parametrize("vocab", [SHORT, LONG])
@pytest.mark.parametrize("kernel", KERNELS)
class TestKnownRows:
    @pytest.mark.parametrize(
        "settings", [{}, {"top_k": 5}, {"top_k": 10**6, "top_p": 0.9}], ids=str
    )
    def test_minus_infinity_is_never_drawn(self, kernel, vocab, settings):
        row = row_of(vocab, {7: 0.5, vocab - 3: 0.5})
        assert set(drawn(kernel, row, [0.0, JUST_UNDER_1], **settings)) <= {7, vocab - 3}

    @pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.3}], ids=str)
    def test_the_lower_index_wins_a_tie(self, kernel, vocab, settings):
        row = row_of(vocab, dict.fromkeys([3, 20, 21, vocab - 2, vocab - 1], 0.2))
        assert set(drawn(kernel, row, [0.0, 0.3, 0.7, JUST_UNDER_1], **settings)) <= {3, 20}

    def test_greedy_takes_the_first_of_the_largest(self, kernel, vocab):
        row = row_of(vocab, {2: 0.2, 9: 0.4, vocab - 1: 0.4})
        assert called(kernel, "argmax", logits=row[None]) == [9]
        assert drawn(kernel, row, [JUST_UNDER_1], temperature=0) == [9]


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_largest_vocabulary(kernel):
    row = torch.zeros(262144)
    row[-1] = 40
    assert drawn(kernel, row, [0.5], top_k=50, top_p=0.9) == [262143]


@pytest.mark.slow
@pytest.mark.sim
def test_redrawing_on_long_rows_gives_the_right_distribution():
    shares = {5: 0.36, LONG - 1: 0.18, 2100: 0.16, 9: 0.15, LONG - 9: 0.15}
    row, count = row_of(LONG, shares) / 2, 200
    uniform = torch.rand(count, generator=torch.Generator().manual_seed(0))
    seen = Counter(drawn((("npu", "sim"), "triton"), row, uniform, temperature=0.5, top_p=0.6))
    assert seen.keys() == {5, LONG - 1, 2100}
    for token, times in seen.items():
        chance = shares[token] / 0.7
        assert abs(times - count * chance) < 3 * math.sqrt(count * chance * (1 - chance))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-0.1, math.nan, math.inf, "1")),
        *(("top_p", value) for value in (0.0, 1.01, math.nan, None)),
        *(("top_k", value) for value in (-1, 2.5)),
        ("uniform", torch.zeros(3)),
    ],
    ids=str,
)
def test_settings_out_of_range_are_refused(kernel, name, value):
    arguments = {"logits": torch.zeros(2, 5), "uniform": torch.zeros(2), **KEEP_ALL, name: value}
    with pytest.raises(hwbench.UsageError, match=f"{name} must be"):
        called(kernel, "sample", **arguments)
    with pytest.raises(hwbench.UsageError, match=name):
        hwbench.reference("sample", **arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["triton", "cuda"])
@pytest.mark.parametrize("settings", EACH_METHOD)
def test_the_distribution_on_long_rows(name, settings):
    case = f"sample[rows=16384,vocab=8209,temperature=0.3,{settings}]"
    result = evaluate(case, name, bench("cuda"))
    assert result.status == "passed", result.reason


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize("settings", EACH_METHOD)
def test_the_distribution_where_a_cluster_shares_a_row(rows, settings):
    """Only a call with few rows is split, so the judge's many rows are drawn a few at a time."""
    kernel = bench("cuda").function("sample", "cuda")

    def few_at_a_time(logits, uniform, **settings):
        pieces = zip(logits.split(rows), uniform.split(rows), strict=True)
        return torch.cat([kernel(logits=x, uniform=u, **settings) for x, u in pieces])

    case = f"sample[rows=4096,vocab=33000,temperature=0.3,{settings}]"
    result = evaluate(case, few_at_a_time, bench("cuda"))
    assert result.status == "passed", result.reason


@pytest.mark.cuda
@pytest.mark.parametrize("top_k", [2, 50, 256, 257])
@pytest.mark.parametrize("levels", [3, 1000, 10**7], ids=["mostly_tied", "some_tied", "distinct"])
@pytest.mark.parametrize(("rows", "vocab"), [(8, 262144), (30, 50257), (64, 151936), (200, 9000)])
def test_the_cuda_kernel_cuts_exactly_at_top_k(rows, vocab, levels, top_k):
    """So hot that all are alike: each of the first k is drawn, and no other."""
    row = torch.randint(levels, (vocab,), generator=torch.Generator().manual_seed(0)).float()
    kept = row.sort(descending=True, stable=True).indices[:top_k]
    kernel = bench("cuda").function("sample", "cuda")
    # A token is missed by 32·top_k draws with a probability of e^-32.
    draws = torch.rand(32 * top_k // rows + 1, rows, device="cuda")
    logits = row.cuda().expand(rows, vocab)
    settings = {"temperature": 1e30, "top_k": top_k, "top_p": 1.0}
    tokens = torch.cat([kernel(logits=logits, uniform=uniform, **settings) for uniform in draws])
    assert set(tokens.tolist()) == set(kept.tolist())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["torch", "triton", "cuda"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 50}, {"top_p": 0.9}, {"temperature": 0}])
def test_sampling_does_not_wait_for_the_device(name, settings):
    kernel = bench("cuda").function("sample", name)
    logits = row_of(151936, {77: 1.0}).repeat(2, 1).cuda()
    arguments = {"logits": logits, "uniform": torch.rand(2, device="cuda"), **KEEP_ALL, **settings}
    kernel(**arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = kernel(**arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.tolist() == [77, 77]


def test_a_tolerance_does_not_pass_a_neighbouring_token():
    def off_by_one(logits):
        return logits.argmax(-1) + 1

    lenient = bench("cpu", tolerance=Tolerance(rtol=1e-2, atol=2))
    assert evaluate("argmax[rows=1,vocab=9001]", off_by_one, lenient).status == "failed"
