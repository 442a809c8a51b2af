"""Patterns that match case ids: `softmax[cols>4096,dtype=float16|bfloat16]`."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hwbench.core.case import unescaped
from hwbench.core.errors import UsageError, unknown
from hwbench.core.op import Op
from hwbench.core.parameters import (
    SPELLINGS,
    is_whole,
    read_number,
    read_parameter,
    read_size,
    refuse_thousands_point,
)
from hwbench.results.case_ids import is_type, spelled_out

_PATTERN = re.compile(r"\s*([\w*]+)\s*(?:\[([^\[\]]*)\])?\s*")
_CONDITION = re.compile(r"(\w+)\s*(?:%\s*(\w+)\s*)?(<=|>=|!=|==|=|<|>)\s*([^<>=].*)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class _Condition:
    name: str
    divisor: int | None
    """If there is one, the condition is on the remainder."""
    sign: str
    values: tuple[str, ...]

    @property
    def is_numeric(self) -> bool:
        return self.divisor is not None or self.sign in _ORDERS

    @property
    def names_one_value(self) -> bool:
        plain = self.sign == "=" and not self.is_numeric
        return plain and len(self.values) == 1 and "*" not in self.values[0]

    def holds(self, value: Any) -> bool:
        found = _canonical(str(value))
        if self.is_numeric:
            if not isinstance(found, float):
                return False
            found = found % self.divisor if self.divisor else found
            if self.sign in _ORDERS:
                return bool(_ORDERS[self.sign](found, float(self.values[0])))
        equal = any(
            fits(text.lower(), str(value).lower()) if "*" in text else _canonical(text) == found
            for text in self.values
        )
        return equal == (self.sign == "=")


class CasePattern:
    def __init__(self, text: str) -> None:
        if not (match := _PATTERN.fullmatch(text)):
            raise UsageError(f"malformed pattern {text!r}: write it as op[name=value,name>number]")
        self.text, self.op = str(text), match[1]
        items = list(filter(None, map(str.strip, (match[2] or "").split(","))))
        self._conditions = [_condition(item) for item in items if item != "*"]
        self._may_be_an_id = not ("*" in items or "*" in self.op) and all(
            condition.names_one_value for condition in self._conditions
        )

    def matches(self, case: str, defaults: Mapping[str, Any]) -> bool:
        """`defaults` are those of the case's op, which its id leaves out."""
        if not fits(self.op, case.partition("[")[0]):
            return False
        spelled = spelled_out(case)
        values = {**defaults, **spelled}
        if not all(c.name in values and c.holds(values[c.name]) for c in self._conditions):
            return False
        # A pasted id is that one case, and not the same sizes with other layouts or gradients.
        named = {condition.name for condition in self._conditions}
        is_an_id = self._may_be_an_id and bool(named) and named >= _in_every_id(list(spelled))
        return named >= spelled.keys() or not is_an_id

    def require_valid(self, op: Op) -> None:
        for condition in self._conditions:
            name = condition.name
            if name not in op.defaults:
                raise unknown(f"{op.name} parameter", name, op.defaults)
            if not condition.is_numeric:
                for text in (text for text in condition.values if "*" not in text):
                    read_parameter(op, name, text)
            elif type(op.defaults[name]) not in (int, float):
                raise UsageError(f"{name} is not a number: compare it with = or !=")
            elif is_whole(op, name):
                refuse_thousands_point(name, condition.values[0])


def fits(pattern: str, text: str) -> bool:
    """Only `*` is special: brackets and question marks are common in ids and names."""
    first, *others = pattern.split("*")
    if not others or not text.startswith(first):
        return pattern == text
    rest = text.removeprefix(first)
    for part in filter(None, others[:-1]):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return rest.endswith(others[-1])


def _condition(item: str) -> _Condition:
    match = _CONDITION.fullmatch(item)
    if not match or not all(values := tuple(map(str.strip, match[4].split("|")))):
        raise UsageError(
            f"malformed condition {item!r}: write name=value, name=one|other or name>number"
        )
    divisor = read_size("a divisor", match[2]) if match[2] else None
    condition = _Condition(match[1], divisor, match[3].replace("==", "="), values)
    if condition.sign in _ORDERS and len(values) > 1:
        raise UsageError(f"{item!r} needs one number after {condition.sign}")
    for text in values if condition.is_numeric else ():
        read_number(f"what {condition.name} is compared with", text)
    return condition


def _in_every_id(names: list[str]) -> set[str]:
    """An id begins with its op's sizes and types."""
    last = max((at for at, name in enumerate(names) if is_type(name)), default=len(names))
    return set(names[: last + 1])


@lru_cache(maxsize=4096)
def _canonical(text: str) -> str | float:
    spelling = unescaped(text).lower().removeprefix("torch.")
    try:
        return float(spelling)
    except ValueError:
        return SPELLINGS.get(spelling, spelling)
