"""Checks a user's CUDA or HIP entry point against the arguments of its launch.

A driver takes an array of addresses on trust, so the compiler is asked what they should be.
"""

from collections.abc import Sequence

import numpy as np

_PARAMETERS = """
namespace hwbench_check {
template <class T> constexpr char kind = '?';
template <class T> constexpr char kind<T*> = 'p';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 'f';
template <> constexpr char kind<int> = 'i';
template <> constexpr char kind<long> = 'i';
template <> constexpr char kind<long long> = 'i';
template <> constexpr char kind<unsigned> = 'i';
template <> constexpr char kind<unsigned long> = 'i';
template <> constexpr char kind<unsigned long long> = 'i';
template <class Function> struct Takes;
template <class... P> struct Takes<void(P...)> {
  static constexpr int count = sizeof...(P);
  static constexpr char kinds[count + 1] = {kind<P>..., 0};
  static constexpr unsigned long long sizes[count + 1] = {sizeof(P)..., 0};
};
template <class T, int At, char Kind, int Size, int Known = (At < T::count ? At : T::count)>
constexpr bool fits = At >= T::count ||
    (T::sizes[Known] == Size && (T::kinds[Known] == Kind || T::kinds[Known] == '?'));
}
"""


def types_of(arguments: Sequence[object]) -> tuple[str, ...]:
    return tuple(a.dtype.name if isinstance(a, np.generic) else "pointer" for a in arguments)


def parameter_checks(entry: str, types: Sequence[str]) -> str:
    """To follow the source. It compiles only if the entry point takes these types."""
    lines = [
        _PARAMETERS,
        f"using hwbench_entry = hwbench_check::Takes<decltype({entry})>;",
        f"static_assert(hwbench_entry::count == {len(types)},"
        f'\n"it does not have {len(types)} parameters");',
    ]
    for at, name in enumerate(types):
        kind = "p" if name == "pointer" else "f" if name.startswith("float") else "i"
        size = 8 if name == "pointer" else np.dtype(name).itemsize
        lines.append(
            f"static_assert(hwbench_check::fits<hwbench_entry, {at}, '{kind}', {size}>,"
            f'\n"parameter {at + 1} is no {name}");'
        )
    return "\n".join(lines)
