"""Awkward sizes and options for a user's op, among those that its code takes."""

from typing import Any

from hwbench.plan.user_ops.function import Parameters, Refused
from hwbench.plan.user_ops.samples import Samples

_AROUND_BLOCKS = (1, 2, 3, 31, 64, 127, 129, 1025, 4097)
# A size may have to be a multiple of a block.
_UNITS = (1, 2, 8, 32, 128)
_MOST_ELEMENTS = 1 << 17


def edge_sizes(samples: Samples) -> dict[str, list[int]]:
    """Each list begins with a small size, which is odd and unlike the others if it can be."""
    odd, stated = samples.small(), samples.function.sizes
    most = max(_MOST_ELEMENTS, 2 * (samples.elements(odd) or 0))

    def takes(parameters: Parameters) -> bool:
        try:
            return (samples.elements(parameters) or most + 1) <= most and bool(
                samples.of(parameters)
            )
        except Refused:
            return False

    taken: set[int] = set()
    for name in stated:
        size = odd[name]
        nearby = (size | 1, (size | 1) - 2, (size | 1) + 2, size * 3 // 4, size * 3 // 2)
        fitting = (s for s in nearby if s > 2 and s not in taken and takes({**odd, name: s}))
        odd[name] = next(fitting, size)
        taken.add(odd[name])

    found = {}
    for name in stated:
        unit = next((u for u in _UNITS if takes({**odd, name: (odd[name] // u + 1) * u})), 1)
        others = sorted({stated[name], *(-(-size // unit) * unit for size in _AROUND_BLOCKS)})
        found[name] = [
            odd[name],
            *(s for s in others if s != odd[name] and takes({**odd, name: s})),
        ]
    return found


def option_cases(samples: Samples, odd: Parameters) -> list[dict[str, Any]]:
    """Each switch of the input maker, turned the other way."""
    switches = {n: not o for n, o in samples.function.options.items() if isinstance(o, bool)}
    cases = ({**odd, name: turned} for name, turned in switches.items())
    return [parameters for parameters in cases if samples.elements(parameters)]
