"""The built-in suites. Every op's `edge` suite gets the same hard layouts and values."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, product

from hwbench.core.case import Case
from hwbench.core.errors import UsageError
from hwbench.core.hard_cases import Parameters, hard_cases
from hwbench.core.op import Op
from hwbench.core.parameters import make_case

SUITES = ("smoke", "edge", "typical", "models", "sweep")


def suite_cases(op: Op, suite: str) -> list[Case]:
    own = op.suites.get(suite, op.suites.get("models", ()) if suite == "typical" else ())
    if suite != "edge":
        return list(dict.fromkeys(make_case(op, parameters) for parameters in own))
    cases = []
    for parameters in _common_edges(op):
        # The op may rule some out, such as a size of 1 where it has to be even.
        with suppress(UsageError):
            cases.append(make_case(op, parameters))
    for given in own:
        sized = given.keys() & op.sizes.keys()
        cases += [make_case(op, {**shape, **given}) for shape in ([{}] if sized else _shapes(op))]
    odd, rounded, _, long_rounded = _shapes(op)
    cases += hard_cases(op, odd, rounded, long_rounded)
    return list(dict.fromkeys(cases))


def _shapes(op: Op) -> list[Parameters]:
    """Odd and round, then both again but long. A kernel may have a path for each."""
    odd = {name: sizes[0] for name, sizes in op.edge_sizes.items()}
    rounded = {name: 1 << (size - 1).bit_length() for name, size in odd.items()}
    if not odd:
        return [odd] * 4
    length, axis = max((max(sizes), name) for name, sizes in op.edge_sizes.items())
    half = 1 << (length // 2).bit_length() >> 1
    return [odd, rounded, {**odd, axis: length}, {**rounded, axis: max(half, 1)}]


def _common_edges(op: Op) -> Iterator[Parameters]:
    dtypes, values, layouts = (op.choices(name) for name in ("dtype", "values", "layout"))
    odd, rounded, long_odd, long_rounded = _shapes(op)
    rotating_dtype = cycle(dtypes)

    yield dict.fromkeys(odd, 1)
    for name, sizes in op.edge_sizes.items():
        for size in sizes[1:]:
            yield {**odd, name: size, "dtype": next(rotating_dtype)}
    for shape, pattern, dtype in product((odd, rounded), values, dtypes):
        yield {**shape, "dtype": dtype, "values": pattern}
    for pattern in values:
        # The first dtype is the one that overflows, and the last shows the smallest errors.
        yield {**long_odd, "dtype": dtypes[0 if pattern == "large" else -1], "values": pattern}
        yield from ({**long_rounded, "dtype": dtypes[at], "values": pattern} for at in (0, -1))
    for layout in layouts[1:]:
        if layout == "far":
            # Three rows are the fewest whose last offset passes 2^31.
            far = {next(iter(op.sizes)): 3, "layout": layout}
            yield from ({**shape, **far} for shape in (odd, rounded))
            continue
        yield {**odd, "dtype": dtypes[-1], "layout": layout}
        yield from ({**shape, "layout": layout} for shape in (rounded, long_rounded))
    if op.differentiable:
        for shape, dtype in product((odd, rounded), dtypes):
            yield {**shape, "dtype": dtype, "grad": True}
        for pattern in (pattern for pattern in values if pattern in ("tiny", "offset")):
            yield {**odd, "dtype": dtypes[-1], "values": pattern, "grad": True}
        for layout in layouts[1:3]:
            yield {**odd, "layout": layout, "grad": True}
    # A kernel may check one tensor's layout, and assume that the others have the same.
    for name, sizes in op.tensor_shapes.items() if len(op.tensor_shapes) > 1 else ():
        incoming = {} if name in op.argument_names else {"grad": True}
        for layout in ("misaligned", "strided", "sliced")[: len(sizes) + 1] if sizes else ():
            yield {**rounded, "layout": layout, "only": name, **incoming}
