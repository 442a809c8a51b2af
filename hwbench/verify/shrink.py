"""Looks for the smallest case that a kernel still fails."""

import math
import time
from collections.abc import Callable

from hwbench.core.case import Case
from hwbench.core.errors import UsageError
from hwbench.core.op import Op
from hwbench.plan.cases import resolve_case

# Whether the kernel fails the case; None if it did not say, or if time has run out.
Fails = Callable[[Case], bool | None]
# How far to look for a size that the op allows, such as a whole number of blocks.
_LONGEST_GAP = 1024


def shrink(op: Op, case: Case, fails: Fails, deadline: float = math.inf) -> tuple[Case, list[str]]:
    """The smallest failing case found, and the conditions that the failure turned out to need."""
    conditions: list[str] = []

    def fails_with(**changes: object) -> bool | None:
        if time.monotonic() > deadline:
            return None
        try:
            return fails(resolve_case(op, {**case.parameters, **changes}))
        except UsageError:
            return None

    def changed(**changes: object) -> Case:
        return resolve_case(op, {**case.parameters, **changes})

    def allowed(name: str, size: int) -> bool:
        try:
            # A user's op runs its code to say, so this search has to end with the time too.
            if time.monotonic() < deadline:
                changed(**{name: size})
        except UsageError:
            return False
        return True

    for name, default in op.defaults.items():
        if name in op.sizes or name == "dtype" or case[name] == default:
            continue
        outcome = fails_with(**{name: default})
        if outcome:
            case = changed(**{name: default})
        elif outcome is False:
            conditions.append(f"needs {name}={str(case[name]).lower()}")

    dtypes = op.all_options["dtype"]
    assert isinstance(dtypes, tuple)
    by_dtype = {name: name == case["dtype"] or fails_with(dtype=name) for name in dtypes}
    if False in by_dtype.values() and None not in by_dtype.values():
        conditions.append(f"only in {' and '.join(name for name in dtypes if by_dtype[name])}")

    for name in op.sizes:
        passing, size = 0, 1
        while passing + 1 < case[name]:
            onward = range(size, min(case[name], size + _LONGEST_GAP))
            size = next((larger for larger in onward if allowed(name, larger)), size)
            if fails_with(**{name: size}):
                case = changed(**{name: size})
            else:
                passing = size
            # Doubling first keeps the trials small, and so quick, when the case is huge.
            size = min(2 * passing + 1, (passing + case[name]) // 2)
    return case, conditions
