"""The edge suites in parts of a few cases each, so that test processes share them evenly."""

import pytest

from hwbench.core.hard_cases import long_cases
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry

CASES_IN_A_PART = 20


def edge_parts(ops=None, chosen=lambda place: True, marks=(), label=""):
    """Parameters for pytest. `chosen` picks cases by their place in the op's suite."""
    parts = []
    for op in ops or registry().ops:
        edges = enumerate(suite_cases(registry().op(op), "edge"))
        cases = [case for place, case in edges if chosen(place)]
        assert cases, op
        for number, first in enumerate(range(0, len(cases), CASES_IN_A_PART)):
            part = cases[first : first + CASES_IN_A_PART]
            parts.append(pytest.param(part, id=f"{op}-{label}{number}", marks=marks))
    return parts


def some_quick_and_the_rest_slow(every):
    """`make test` takes one case in `every`, and `make test-slow` the others."""
    quick = edge_parts(chosen=lambda place: place % every == 0, label="quick-")
    return quick + edge_parts(chosen=lambda place: place % every, marks=pytest.mark.slow)


def uses_fp8(case_id):
    return case_id.startswith(("quantize_fp8[", "scaled_matmul[")) or "format=fp8" in case_id


def assert_status(case, result, *expected):
    """Of one of our own kernels, which has few excuses."""
    op, allowed, simulated = registry().op(case.op), list(expected), result.mode == "sim"
    # A far layout spans gigabytes.
    if case["layout"] == "far" or (simulated and case in long_cases(op)):
        allowed.append("skipped")
    if (op.name, result.kernel) == ("attention", "triton") and case["head_dim"] > 128:
        allowed = ["unsupported"]
    if op.is_empty(case) and result.kernel != "cudnn":
        # Nothing is launched, so nothing is simulated, unless there is a norm to write.
        launches = "norm" in op.outputs(case)
        allowed = ["unsupported" if simulated and not launches else "passed"]
    if uses_fp8(case.id) and result.backend == "npu":
        allowed = ["unsupported"]
    assert result.status in allowed, (case.id, result.kernel, result.reason)
