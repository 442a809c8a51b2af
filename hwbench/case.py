"""Cases, and the ids that name them: `rms_norm[rows=32,cols=4096,dtype=float16]`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hwbench.errors import UsageError, unknown

if TYPE_CHECKING:
    from hwbench.op import Op, Option

MAX_SIZE = 2**40
_ID = re.compile(r"\s*(\w+)\s*(?:\[([^\[\]]*)\])?\s*")
_SPELLINGS = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass(frozen=True)
class Case:
    """An op and a value for each of its parameters, read as `case["rows"]`."""

    id: str
    op: str
    parameters: Mapping[str, Any] = field(compare=False)

    def __getitem__(self, name: str) -> Any:
        return self.parameters[name]


def make_case(op: Op, given: Mapping[str, Any]) -> Case:
    """The case with these parameters, as values or as text, and the defaults for the rest."""
    options = op.all_options
    defaults = {**op.sizes, **{name: _default(option) for name, option in options.items()}}
    parameters = dict(defaults)
    for name, value in given.items():
        if name not in defaults:
            raise unknown(f"{op.name} parameter", name, defaults)
        text = _spell(value)
        parameters[name] = (
            _read_size(name, text) if name in op.sizes else _read_option(name, text, options[name])
        )
    shown = [
        f"{name}={_spell(value)}"
        for name, value in parameters.items()
        if name in op.sizes or name == "dtype" or value != defaults[name]
    ]
    return Case(f"{op.name}[{','.join(shown)}]", op.name, parameters)


def parse_case(text: str, ops: Mapping[str, Op]) -> Case:
    malformed = UsageError(f"malformed case id {text!r}: write it as op[name=value,name=value]")
    match = _ID.fullmatch(text)
    if not match:
        raise malformed
    if match[1] not in ops:
        raise unknown("op", match[1], ops)
    given: dict[str, str] = {}
    for item in filter(str.strip, (match[2] or "").split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise malformed
        if name in given:
            raise UsageError(f"case id {text!r} gives {name} twice")
        given[name] = value
    return make_case(ops[match[1]], given)


def _default(option: Option) -> Any:
    return option[0] if isinstance(option, tuple) else option


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _read_size(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,13}", text) or not 1 <= int(text) <= MAX_SIZE:
        raise UsageError(f"{name} must be a whole number from 1 to 2^40, not {text!r}")
    return int(text)


def _read_option(name: str, text: str, option: Option) -> Any:
    if isinstance(option, tuple | bool):
        choices = (True, False) if isinstance(option, bool) else option
        by_spelling = {_spell(choice).lower(): choice for choice in choices}
        spelling = text.lower().removeprefix("torch.")
        spelling = _SPELLINGS.get(spelling, spelling)
        if spelling not in by_spelling:
            raise unknown(name, text, map(_spell, choices))
        return by_spelling[spelling]
    try:
        number = type(option)(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        kind = "whole" if isinstance(option, int) else "finite"
        raise UsageError(f"{name} must be a {kind} number, not {text!r}")
    return number
