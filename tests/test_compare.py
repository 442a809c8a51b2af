import random
from collections import Counter

import pytest

from hwbench import UsageError
from hwbench.compare.outcome import Comparison
from hwbench.compare.sides import Side, match
from made_up import invoke, report, result, saved, timing
from support import command


def compared(old, new, threshold=5):
    sides = (Side("", report(results), results) for results in (old, new))
    return Comparison(match(*sides), threshold)


def verdicts(old, new, threshold=5):
    return [timed.change.verdict for timed in compared(old, new, threshold).timed]


def run(factors, **options):
    return [result(at, timing(100 * factor, **options)) for at, factor in enumerate(factors)]


def test_a_time_that_was_withheld_is_no_pass():
    old = [result(1, timing(100))]
    assert compared(old, [result(1)]).exit_status == 0
    lost = compared(old, [result(1, untimed="the timer read too little")])
    assert (lost.exit_status, "has lost its time" in lost.gap) == (2, True)


def test_each_verdict():
    old, new = run([1] * 12), run([1.1, 0.9, 1.05, *[1] * 9])
    assert verdicts(old, new) == ["slower", "faster", "inconclusive", *["same"] * 9]
    assert set(verdicts(old, new, threshold=20)) == {"same"}
    low, high = compared(old, new).timed[0].change.interval
    assert 1.05 < low < 1.1 < high < 1.15


@pytest.mark.parametrize(("timer", "drift"), [("profiler", 0.015), ("wall clock", 0.08)])
def test_drift_between_runs_is_not_a_change(timer, drift):
    rng = random.Random(1)
    runs = [run([rng.lognormvariate(0, drift) for _ in range(200)], timer=timer) for _ in range(4)]
    # A plain threshold would have cried wolf.
    assert any(
        b.timing.median_us > 1.05 * a.timing.median_us for a, b in zip(*runs[:2], strict=True)
    )
    for new in runs[1:]:
        assert set(verdicts(runs[0], new)) <= {"same", "inconclusive"}


def test_more_cases_widen_each_interval():
    old, new = run([1] * 500), run([1] * 500)
    few, many = (compared(old[:count], new[:count]).timed[0].change for count in (10, 500))
    assert many.interval[0] < few.interval[0] < few.interval[1] < many.interval[1]


@pytest.mark.parametrize("slowed", [20, 40])
def test_a_slowdown_of_half_or_all_is_not_taken_for_drift(slowed):
    found = Counter(verdicts(run([1] * 40), run([1.1] * slowed + [1] * (40 - slowed))))
    assert found["slower"] == slowed


def test_noisy_wandering_or_few_samples_are_inconclusive():
    old = run([1] * 3, count=400)
    wandering = timing(100, count=400)
    wandering.samples_us = [time for time in (100, 112, 112, 124) for _ in range(100)]
    new = [result(0, timing(110, noise=0.3)), result(1, wandering), result(2, timing(200, count=3))]
    assert verdicts(old, new) == ["inconclusive"] * 3


def test_the_machine_gets_the_benefit_of_the_doubt():
    old = run([1] * 10, baseline_us=300, core_mhz=(1980, 1980))
    assert set(verdicts(old, run([1.09] * 10, baseline_us=300))) == {"slower"}
    assert set(verdicts(old, run([1.09] * 10, baseline_us=327))) == {"inconclusive"}
    assert set(verdicts(old, run([1.09] * 10, core_mhz=(1800, 1830)))) == {"inconclusive"}
    assert set(verdicts(old, run([1.5] * 10, baseline_us=450))) == {"slower"}


def test_the_command_lists_every_kind_of_difference(tmp_path):
    old = [*run([1, 1]), result(2), result(3), result(4, status="failed")]
    new = [
        *run([1, 1.5], cache="warm", timer="events"),
        result(2, status="crashed"),
        result(4),
        result(5),
    ]
    files = saved(tmp_path / "old.json", old), saved(tmp_path / "new.json", new, model="H200")
    done = command("compare", *files, PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 1
    assert "torch" not in done.stderr
    for expected in [
        "the device differs: H100, then H200",
        "the cache mode differs: cold, then warm",
        "the timer differs: profiler, then events",
        "rows=2,cols=8,dtype=float16]: passed → crashed",
        "rows=4,cols=8,dtype=float16]: failed → passed",
        "Vanished\n  triton on softmax[rows=3,",
        "Added\n  triton on softmax[rows=5,",
        "1 slower, 0 faster, 1 inconclusive, 0 same; 1 newly failing",
    ]:
        assert expected in done.stdout


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (["passed"], ["passed"], 0),
        (["passed"], ["timeout"], 1),
        (["unsupported"], ["failed"], 1),
        (["passed"], ["passed", "failed"], 1),
        (["failed"], ["crashed"], 0),
        (["passed", "passed", "passed"], ["unsupported", "passed"], 1),
        (["passed", "passed"], ["unsupported"], 2),
        (["passed"], ["skipped"], 2),
    ],
)
def test_only_a_new_failure_a_lost_pass_or_an_empty_run_fails(before, after, status):
    old, new = ([result(at, status=s) for at, s in enumerate(side)] for side in (before, after))
    assert compared(old, new).exit_status == status


def test_an_unfinished_run_is_no_pass(tmp_path):
    whole = saved(tmp_path / "whole.json", [result(1), result(2)])
    part = saved(tmp_path / "part.json", [result(1)], interrupted=True)
    status, output = invoke("compare", whole, part)
    assert (status, "not a pass" in output) == (2, True)
    assert invoke("compare", part, whole)[0] == 0


def test_devices_that_shared_the_cases_are_told_to_replicate(tmp_path):
    file = saved(tmp_path / "r.json", [result(1), result(2, device="cuda:1")])
    with pytest.raises(UsageError, match="only with --replicate"):
        invoke("compare", file, "--device", 0, "--device", 1)


def test_kernels_and_devices_side_by_side(tmp_path):
    times = {("a", 0): 100, ("b", 0): 50, ("a", 1): 130, ("b", 1): 65}
    results = [result(1, timing(t), kernel=k, device=f"cuda:{d}") for (k, d), t in times.items()]
    file = saved(tmp_path / "both.json", results)
    status, output = invoke("compare", file, "--kernel", "a", "--kernel", "b")
    assert (status, "0 slower, 2 faster" in output) == (0, True)
    status, output = invoke("compare", file, "--device", "0", "--device", "cuda:1")
    assert (status, "2 slower, 0 faster" in output) == (1, True)
    # Each device meets itself, in whatever order the results come.
    assert set(verdicts(results, results[::-1])) == {"same"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give two result files"),
        (["a.json"] * 2, "two sides"),
        (["b.json"], "nothing was compared"),
        (["a.json", "--threshold", "nan"], "percentage"),
        (["--kernel", "triton", "--kernel", "tritn"], "Did you mean triton"),
        (["--device", "0", "--device", "1"], "Valid: cuda:0"),
    ],
)
def test_bad_requests(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "a.json", [result(1)]), saved(tmp_path / "b.json", [result(2)])
    with pytest.raises(UsageError, match=message):
        invoke("compare", "a.json", *options)


@pytest.mark.parametrize("spelling", ["./t.py:f", "/home/me/t.py:f", "kernels/../t.py:f"])
def test_a_kernel_is_known_however_its_path_is_spelt(spelling):
    found = compared(
        [result(1, timing(10), kernel="t.py:f")], [result(1, timing(100), kernel=spelling)]
    )
    assert ([timed.change.verdict for timed in found.timed], found.exit_status) == (["slower"], 1)


def test_a_pass_that_is_no_longer_checked_is_no_success():
    old = [result(1), result(2)]
    assert compared(old, [result(1), result(2, status="unsupported")]).exit_status == 1
    assert compared(old, [result(1)]).exit_status == 1
    assert compared([result(1), result(2, status="failed")], [result(1)]).exit_status == 0
