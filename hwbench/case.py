"""Cases, and the ids that name them: `rms_norm[rows=32,cols=4096,dtype=float16]`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from hwbench.errors import UsageError, unknown

if TYPE_CHECKING:
    from hwbench.op import Op

MAX_SIZE = 2**40
_ID = re.compile(r"\s*(\w+)\s*(?:\[([^\[\]]*)\])?\s*")
_SIZE = re.compile(r"\+?[1-9](_?[0-9])*([eE]\+?[0-9]+)?")
_RESERVED = re.compile(r"[%,\[\]\s\x00-\x1f\x7f-\x9f\udc80-\udcff]")
_SPELLINGS = {
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    **dict.fromkeys(["fp32", "f32", "float"], "float32"),
    "bf16": "bfloat16",
    **dict.fromkeys(["yes", "on"], "true"),
    **dict.fromkeys(["no", "off"], "false"),
}


@dataclass(frozen=True)
class Case:
    """An op and a value for each of its parameters, read as `case["rows"]`."""

    id: str
    op: str
    parameters: Mapping[str, Any] = field(compare=False)

    def __getitem__(self, name: str) -> Any:
        return self.parameters[name]


def make_case(op: Op, given: Mapping[str, Any], folder: Path | None = None) -> Case:
    """The case with these parameters, as values or as text, and the defaults for the rest.

    A file that it names is looked for from `folder`.
    """
    read = {name: read_parameter(op, name, _spell(value)) for name, value in given.items()}
    if op.from_gguf and (read.get("gguf") or read.get("tensor")):
        from hwbench.real_weights import file_of, settled

        if folder and read.get("gguf"):
            read["gguf"] = escaped(str(folder / file_of(read)))
        read = settled(op, read)
    parameters = {**op.defaults, **read}
    shown = (f"{name}={text}" for name, text in shown_parameters(op, parameters).items())
    case = Case(f"{op.name}[{','.join(shown)}]", op.name, parameters)
    if op.invalid and (reason := op.invalid(case)):
        raise UsageError(f"{case.id}: {reason}")
    return case


def shown_parameters(op: Op, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Those that an id spells out: the sizes, the types, and any other away from its default."""
    changed = (name for name, value in parameters.items() if value != op.defaults[name])
    return {name: _spell(parameters[name]) for name in (*op.sizes, *op.type_options, *changed)}


def parse_case(text: str, ops: Mapping[str, Op], folder: Path | None = None) -> Case:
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
    return make_case(ops[match[1]], given, folder)


def escaped(text: str) -> str:
    """As it stands in an id: what would break one is written as in a URL, such as %2C."""
    return _RESERVED.sub(lambda found: quote(found[0], errors="surrogateescape"), text)


def unescaped(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_parameter(op: Op, name: str, text: str) -> Any:
    if name not in op.defaults:
        raise unknown(f"{op.name} parameter", name, op.defaults)
    if name in op.sizes:
        return read_size(name, text)
    option = op.all_options[name]
    if isinstance(option, str):
        return escaped(unescaped(text))
    if isinstance(option, tuple | bool):
        return _read_choice(name, text, (True, False) if isinstance(option, bool) else option)
    number = read_number(name, text)
    if isinstance(option, int) and not number.is_integer():
        raise UsageError(f"{name} must be a whole number, not {text!r}")
    return type(option)(number)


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


def _read_choice(name: str, text: str, choices: Sequence[Any]) -> Any:
    by_spelling = {_spell(choice).lower(): choice for choice in choices}
    spelling = text.lower().removeprefix("torch.")
    for candidate in (spelling, _SPELLINGS.get(spelling)):
        if candidate in by_spelling:
            return by_spelling[candidate]
    raise unknown(name, text, map(_spell, choices))
