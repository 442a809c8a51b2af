"""The built-in suites. Every op's `edge` suite gets the same hard layouts and values."""

from collections.abc import Iterator
from itertools import cycle, product
from typing import Any

from hwbench.case import Case, make_case
from hwbench.op import Op

SUITES = ("smoke", "edge", "models")


def suite_cases(op: Op, suite: str) -> list[Case]:
    given = [*(_common_edges(op) if suite == "edge" else ()), *op.suites.get(suite, ())]
    return list(dict.fromkeys(make_case(op, parameters) for parameters in given))


def _common_edges(op: Op) -> Iterator[dict[str, Any]]:
    dtypes, values, layouts = (_choices(op, name) for name in ("dtype", "values", "layout"))
    base = {name: sizes[0] for name, sizes in op.edge_sizes.items()}
    rotating_dtype = cycle(dtypes)

    yield dict.fromkeys(base, 1)
    for name, sizes in op.edge_sizes.items():
        for size in sizes[1:]:
            yield {**base, name: size, "dtype": next(rotating_dtype)}
    for pattern, dtype in product(values, dtypes):
        yield {**base, "dtype": dtype, "values": pattern}
    for layout in layouts[1:]:
        if layout == "far":
            # Three rows are the fewest whose last offset passes 2^31.
            yield {**base, next(iter(op.sizes)): 3, "layout": layout}
            continue
        # Round sizes send a kernel down its vectorised path, where strides and alignment matter.
        rounded = {name: 1 << size.bit_length() for name, size in base.items()}
        yield {**rounded, "layout": layout}
        yield {**base, "dtype": dtypes[-1], "layout": layout}
    if op.differentiable:
        for dtype in dtypes:
            yield {**base, "dtype": dtype, "grad": True}
        for pattern in (pattern for pattern in values if pattern in ("tiny", "offset")):
            yield {**base, "dtype": dtypes[-1], "values": pattern, "grad": True}
        for layout in layouts[1:3]:
            yield {**base, "layout": layout, "grad": True}


def _choices(op: Op, name: str) -> tuple[str, ...]:
    choices = op.all_options[name]
    assert isinstance(choices, tuple), f"{op.name}: the option {name} must be a tuple of choices"
    return choices
