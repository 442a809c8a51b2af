"""The part of the `edge` suite that follows from an op's sizes, tensors and scalars alone."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import cycle
from typing import Any

from hwbench.core.case import Case
from hwbench.core.lists import flattened
from hwbench.core.op import Op, Output, gradient_of
from hwbench.core.parameters import make_case
from hwbench.core.specials import SPECIALS_OF

Parameters = dict[str, Any]

# Past 2^8, 2^10, 2^13 and 2^16, and by enough to show in a mean.
_LENGTHS = (260, 1100, 8800, 70_000)
# Enough for 70,001 rows of four. A case grows wider only while it has half as many.
_MOST_ELEMENTS = 300_000
_MOST_TENSORS = 64
# A size may have to be a multiple of a block.
_UNITS = tuple(1 << power for power in range(9))


def hard_cases(op: Op, odd: Parameters, rounded: Parameters, long: Parameters) -> Iterator[Case]:
    """The shapes are an odd one, a round one, which the most kernels take, and a long one."""
    for parameters in (
        *_special_values(op, rounded),
        *_hard_gradients(op, odd, rounded, long),
        *_histories(op, odd, rounded),
        *({**rounded, name: 0, **way} for name in op.emptiable for way in _directions(op)),
    ):
        if case := _tried(op, parameters):
            yield case
    yield from long_cases(op)


def _special_values(op: Op, shape: Parameters) -> Iterator[Parameters]:
    if "special" not in op.common_options:
        return
    dtypes = op.choices("dtype")
    taken = {name: SPECIALS_OF[domain] for name, domain in op.domains.items()}
    rotating = cycle(dtypes)
    for way in _directions(op):
        if sum("zeros" in specials for specials in taken.values()) > 1:
            yield {**shape, **way, "dtype": next(rotating), "special": "zeros"}
        if any("holes" in specials for specials in taken.values()):
            yield {**shape, **way, "dtype": next(rotating), "special": "holes"}
        for name, specials in taken.items():
            for special in (special for special in specials if special != "holes"):
                at_limits = special in ("huge", "small")
                for dtype in (
                    _dtypes_for(op, name, special, bool(way)) if at_limits else [next(rotating)]
                ):
                    yield {**shape, **way, "dtype": dtype, "special": special, "only": name}
        # Beside tiny values, an eps of 0 differs from the default that might take its place.
        tiny = {"values": "tiny"} if "tiny" in op.choices("values") else {}
        for name in op.scalars:
            yield {**shape, **way, **tiny, "dtype": dtypes[-1], "special": "zeros", "only": name}


def _dtypes_for(op: Op, name: str, special: str, with_gradients: bool) -> list[str]:
    """float16 has limits of its own, and a wider dtype may be passed through it."""
    dtypes = op.choices("dtype")
    others = [dtype for dtype in dtypes if dtype != "float16"]
    wide = [dtype for dtype in others if dtype in (others[0], "bfloat16")]
    # Honest kernels round intermediates to float16 that a huge gain overflows, and whose
    # gradients underflow beside subnormals.
    too_hard = len(op.tensor_shapes[name]) < 2 if special == "huge" else with_gradients
    return wide if too_hard or "float16" not in dtypes else ["float16", *wide]


def _hard_gradients(
    op: Op, odd: Parameters, rounded: Parameters, long: Parameters
) -> Iterator[Parameters]:
    if not op.differentiable:
        return
    dtypes, rotating = op.choices("dtype"), cycle(op.choices("dtype"))
    for values in op.choices("values")[1:]:
        # Whether a NaN reaches a gradient depends on how it is multiplied by zero on the way.
        # Tiny values are with the other gradient cases, in a dtype that they do not underflow.
        if values not in ("nan", "inf", "tiny"):
            for dtype in dtypes if values == "large" else [next(rotating)]:
                yield {**rounded, "dtype": dtype, "values": values, "grad": True}
    for name in map(gradient_of, op.output_names if "special" in op.common_options else ()):
        # Masked tokens send back zeros, and the others gradients of all sizes.
        for special, dtype in (("holes", dtypes[0]), ("spread", dtypes[-1])):
            yield {**rounded, "dtype": dtype, "grad": True, "special": special, "only": name}
    if "incoming" in op.common_options:
        yield {**odd, "dtype": dtypes[-1], "grad": True, "incoming": "expanded"}
        outputs = flattened(op.outputs(case)) if (case := _tried(op, rounded)) else {}
        has_rows = any(len(spec.shape) > 1 and spec.shape[0] > 1 for spec in outputs.values())
        for incoming in ("expanded", *["same_rows"] * has_rows, "scaled"):
            yield {**rounded, "grad": True, "incoming": incoming}
        # Along a long axis, shares are small enough to underflow before they are scaled.
        yield {**long, "grad": True, "incoming": "scaled"}
        yield {**rounded, "dtype": dtypes[1 % len(dtypes)], "grad": True, "incoming": "scaled"}


def _histories(op: Op, odd: Parameters, rounded: Parameters) -> Iterator[Parameters]:
    if "history" not in op.common_options:
        return
    dtypes = op.choices("dtype")
    yield {**odd, "dtype": dtypes[-1], "history": "varied"}
    yield {**rounded, "history": "varied", **_directions(op)[-1]}
    if op.differentiable:
        yield {**odd, "dtype": dtypes[-1], "grad": True, "history": "interleaved"}
        yield from ({**rounded, "dtype": d, "grad": True, "history": "interleaved"} for d in dtypes)


def neighbours(op: Op, case: Case) -> Iterator[tuple[str, Case]]:
    """For each parameter that a kernel can see, a case that differs from this one in it alone."""
    plain = {**case.parameters, "history": "none"}
    usual = _as_seen(op, case)
    for name in (*op.sizes, "dtype", *(name for name in op.options if name != "dtype")):
        for value in _other_values(op, name, case[name]):
            if other := _tried(op, {**plain, name: value}):
                if _as_seen(op, other) != usual:
                    yield name, other
                break


def cases_called(op: Op, case: Case) -> int:
    """How many cases a kernel meets in this one, each of which it may have to compile for."""
    return 1 + len(list(neighbours(op, case))) if op.common(case, "history") == "varied" else 1


def _other_values(op: Op, name: str, value: Any) -> list[Any]:
    others: list[Any]
    if name in op.sizes:
        others = sorted(op.edge_sizes.get(name, ()), key=lambda size: abs(size - value))
    elif isinstance(option := op.all_options[name], tuple | bool):
        others = [False, True] if isinstance(option, bool) else list(option)
    else:
        others = [given[name] for suite in op.suites.values() for given in suite if name in given]
        others += [option] if isinstance(option, str) else [option, value * 2, value // 2 + 1]
    return [other for other in others if other != value]


def _as_seen(op: Op, case: Case) -> dict[str, Any]:
    given = flattened(op.arguments(case))
    return {n: (a.shape, a.dtype) if isinstance(a, Output) else a for n, a in given.items()}


@cache
def long_cases(op: Op) -> tuple[Case, ...]:
    """Each size in turn is as long as is affordable, and the others are short."""
    least = _least_sizes(op)
    cases = []
    for name in least:
        stated = op.long_shapes.get(name)
        case = _tried(op, {**least, **stated}) if stated else _longest(op, least, name)
        if case is None:
            continue
        # Where it can, another size grows too: a softmax over one element is always 1.
        for other in (other for other in least if least[other] == 1 and other != name):
            wider = _tried(op, {**case.parameters, other: 2})
            case = wider if wider and _is_affordable(op, wider, _MOST_ELEMENTS // 2) else case
        for way in _directions(op) if _is_affordable(op, case) else [{}]:
            if min(case[name], 2**16) > _longest_listed(op, name, bool(way)):
                cases.append(make_case(op, {**case.parameters, **way}))
    return tuple(cases)


def _longest(op: Op, least: Parameters, name: str) -> Case | None:
    longest = None
    for length in _LENGTHS:
        found = _first(op, ({**least, name: length // unit * unit + unit} for unit in _UNITS))
        if not (found and _is_affordable(op, found)):
            break
        longest = found
    return longest


def _least_sizes(op: Op) -> Parameters:
    least = {name: sizes[0] for name, sizes in op.edge_sizes.items()}
    # Twice, since one size may have to shrink before another can.
    for name in [*least, *least]:
        smaller = ({**least, name: size} for size in sorted(op.edge_sizes[name]))
        least[name] = found[name] if (found := _first(op, smaller)) else least[name]
    return least


def _longest_listed(op: Op, name: str, with_gradients: bool) -> int:
    own = [given for given in op.suites.get("edge", ()) if given.get("grad") or not with_gradients]
    return max([0 if with_gradients else max(op.edge_sizes[name]), *(g.get(name, 0) for g in own)])


def _is_affordable(op: Op, case: Case, most: int = _MOST_ELEMENTS) -> bool:
    given = [*flattened(op.arguments(case)).values(), *flattened(op.outputs(case)).values()]
    sizes = [spec.numel for spec in given if isinstance(spec, Output)]
    inside = op.largest_intermediate(case) if op.largest_intermediate else 0
    return len(sizes) <= _MOST_TENSORS and max(inside, *sizes, sum(sizes) // 4) <= most


def _directions(op: Op) -> list[Parameters]:
    """Forwards alone too, since a kernel may decline gradients, or take another path for them."""
    return [{}, {"grad": True}] if op.differentiable else [{}]


def _first(op: Op, candidates: Iterator[Parameters]) -> Case | None:
    return next(filter(None, (_tried(op, parameters) for parameters in candidates)), None)


def _tried(op: Op, parameters: Mapping[str, Any]) -> Case | None:
    """None if the op rules the case out. Its author never listed it, so any error does that."""
    try:
        case = make_case(op, parameters)
        op.arguments(op.as_called(case))
    except Exception:
        return None
    return case
