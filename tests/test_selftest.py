"""Every op's mutants die and its honest variants live, and the self-test that says so is right."""

from dataclasses import replace

import pytest
import torch

import selftest_code
from hwbench.core.settings import Settings
from hwbench.plugins.registry import registry
from hwbench.runner.selftest import selftest
from support import case_of, evaluate, softmax

FEW_SEEDS, ALL_SEEDS = 2, 20
# They start first, so that no process is left alone with one at the end.
LONGEST = ("swin_stage", "attention", "matmul", "sum_lstm", "sample", "rope")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(registry().ops, key=lambda name: name not in LONGEST))
def test_mutants_die_and_variants_live(name, record):
    op = registry().op(name)
    with record.in_full(f"{name}: self-test", selftest_code.entry_for(op)) as whole:
        assert (
            selftest(op, Settings("cpu"), range(ALL_SEEDS if whole else FEW_SEEDS)).complaints == []
        )


def test_an_ops_digest_covers_what_it_imports_and_no_other_op():
    def covered(op):
        return {file.stem for file in selftest_code.op_files(registry().op(op))}

    assert {"swin_stage", "softmax"} & covered("softmax") == {"softmax"}
    assert {"sample", "_kept_set", "_frequencies"} <= covered("sample")
    assert {"compare", "rounding", "suites"} <= {f.stem for f in selftest_code.judge_files()}


@pytest.fixture
def two_cases(monkeypatch):
    cases = [case_of(f"softmax[rows=2,cols={cols}]") for cols in (3, 4)]
    monkeypatch.setattr("hwbench.runner.selftest.suite_cases", lambda *_: cases)
    return cases


def tried(mutants=(), variants=(), seeds=(0,)):
    op = replace(registry().op("softmax"), mutants=mutants, variants=variants)
    return selftest(op, Settings("cpu"), seeds)


def doubled(x):
    return softmax(x) * 2


def changes_its_input(x):
    y = softmax(x)
    x.zero_()
    return y


def crashes(x):
    raise ValueError("no good")


def declines(x):
    raise NotImplementedError


def test_it_reports_survivors_and_false_alarms(two_cases):
    first = two_cases[0].id
    *found, too_few = tried([softmax, crashes], [doubled, crashes, declines]).complaints
    assert [complaint.partition(" with seed 0: ")[0] for complaint in found] == [
        "mutant softmax survived",
        "mutant crashes survived",
        f"variant doubled: failed on {first}",
        f"variant crashes: crashed on {first}",
        "variant declines: it passed no case",
    ]
    assert "4 mutants and 2 variants" in too_few


def test_it_says_how_near_the_variants_came_to_the_bound(two_cases):
    ratios = [evaluate(case.id, softmax).error_ratio for case in two_cases]
    assert tried(variants=[softmax]).largest_ratio == max(ratios) > 0


def test_right_values_save_neither_a_mutant_nor_a_variant(two_cases):
    outcome = tried([changes_its_input], [changes_its_input], seeds=[0, 1])
    assert outcome.killed_by == {"changes_its_input": two_cases[0].id}
    assert "changed its input x" in outcome.false_alarms["changes_its_input"]


@pytest.mark.parametrize("draw", [0, 1])
def test_a_variant_is_judged_on_both_draws_of_a_later_seed(two_cases, draw):
    seen, unlucky = [], []

    def variant(x):
        if not any(torch.equal(x, earlier) for earlier in seen):
            seen.append(x.clone())
        return doubled(x) if any(torch.equal(x, one) for one in unlucky) else softmax(x)

    assert tried(variants=[variant], seeds=[7]).false_alarms == {"variant": None}
    unlucky.append(seen[draw])
    assert "with seed 7" in tried(variants=[variant], seeds=[0, 7]).false_alarms["variant"]


@pytest.mark.parametrize(("later", "survives"), [("right", True), ("wrong elsewhere", False)])
def test_a_mutant_has_to_die_on_every_seed_but_on_any_case(two_cases, later, survives):
    wrong_at = []

    def fickle(x):
        return doubled(x) if x.shape[1] in wrong_at else softmax(x)

    def seeds():
        wrong_at[:] = [4]
        yield 0
        wrong_at[:] = [] if later == "right" else [3]
        yield 1

    killed_by = tried([fickle], seeds=seeds()).killed_by
    assert killed_by == {"fickle": None if survives else two_cases[1].id}
