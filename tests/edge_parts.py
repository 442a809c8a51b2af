"""The edge suites in parts of a few cases each, so that test processes share them evenly."""

import pytest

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


def assert_status(case, result, *expected):
    """Only a far layout, which spans gigabytes, may be skipped for want of memory."""
    allowed = (*expected, "skipped") if case["layout"] == "far" else expected
    assert result.status in allowed, (case.id, result.kernel, result.reason)
