"""Reads an op's parameters as people type them, and makes the case that they describe."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hwbench.core.case import Case, escaped, unescaped
from hwbench.core.dtypes import DTYPES
from hwbench.core.errors import UsageError, unknown
from hwbench.core.op import Op

MAX_SIZE = 2**40
_SIZE = re.compile(r"\+?[1-9](_?[0-9])*([eE]\+?[0-9]+)?")
SPELLINGS = {
    **{other: name for name, dtype in DTYPES.items() for other in dtype.other_spellings},
    **dict.fromkeys(["yes", "on"], "true"),
    **dict.fromkeys(["no", "off"], "false"),
}


def make_case(op: Op, given: Mapping[str, Any]) -> Case:
    """The case with these parameters, as values or as text, and the defaults for the rest."""
    parameters = {**op.defaults, **read_parameters(op, given)}
    shown = (f"{name}={text}" for name, text in shown_parameters(op, parameters).items())
    case = Case(f"{op.name}[{','.join(shown)}]", op.name, parameters)
    if op.invalid and (reason := op.invalid(op.as_called(case))):
        raise UsageError(f"{case.id}: {reason}")
    if (special := op.common(case, "special")) and not op.made_special(case):
        raise UsageError(f"{case.id}: special={special} applies to no input that only= allows")
    return case


def shown_parameters(op: Op, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Those that an id spells out: the sizes, the types, and any other away from its default."""
    changed = (name for name, value in parameters.items() if value != op.defaults[name])
    return {name: _spell(parameters[name]) for name in (*op.sizes, *op.type_options, *changed)}


def read_parameters(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: read_parameter(op, name, _spell(value)) for name, value in given.items()}


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_parameter(op: Op, name: str, text: str) -> Any:
    if name not in op.defaults:
        raise unknown(f"{op.name} parameter", name, op.defaults)
    if name in op.sizes:
        return 0 if text == "0" and name in op.emptiable else read_size(name, text)
    option = op.all_options[name]
    if isinstance(option, str):
        return escaped(unescaped(text))
    if isinstance(option, tuple | bool):
        return read_choice(name, text, (True, False) if isinstance(option, bool) else option)
    number = read_number(name, text)
    if is_whole(op, name):
        refuse_thousands_point(name, text)
    if isinstance(option, int) and not number.is_integer():
        raise UsageError(f"{name} must be a whole number, not {text!r}")
    return type(option)(number)


def is_whole(op: Op, name: str) -> bool:
    return type(op.defaults[name]) is int


def refuse_thousands_point(name: str, text: str) -> None:
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise UsageError(
            f"{name} is a whole number, and {text} could be {float(text):g} or "
            f"{text.replace('.', '')}: write it without the point"
        )


def read_size(name: str, text: str) -> int:
    # No leading zero and no point: "024" is the end of a "1,024", and "4.096" may be 4096.
    if not _SIZE.fullmatch(text) or float(text) > MAX_SIZE:
        raise UsageError(f"{name} must be a whole number from 1 to 2^40, not {text!r}")
    return int(float(text))


def read_number(name: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{name} must be a finite number, not {text!r}")
    return number


def read_choice(name: str, text: str, choices: Sequence[Any]) -> Any:
    by_spelling = {_spell(choice).lower(): choice for choice in choices}
    spelling = text.lower().removeprefix("torch.")
    for candidate in (spelling, SPELLINGS.get(spelling)):
        if candidate in by_spelling:
            return by_spelling[candidate]
    raise unknown(name, text, map(_spell, choices))
