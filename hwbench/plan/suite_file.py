"""Reads a suite from YAML. docs/suites.md describes the format."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from hwbench.core.backend import is_user_kernel
from hwbench.core.case import Case
from hwbench.core.errors import unknown
from hwbench.core.op import Op
from hwbench.core.parameters import (
    is_whole,
    read_number,
    read_parameter,
    read_size,
    refuse_thousands_point,
)
from hwbench.core.settings import Tolerance
from hwbench.formats.yaml_file import (
    Placed,
    PlacedError,
    Scalar,
    Text,
    WithTolerance,
    YamlMap,
    YamlModel,
    at,
    listing,
    read_by,
    read_yaml,
    require_keys,
)
from hwbench.plan.cases import parse_case, resolve_case
from hwbench.plan.catalogue import Catalogue
from hwbench.plan.user_ops.origins import FunctionOrigin

VERSION = 1
MOST_CASES = 100_000


@dataclass(frozen=True)
class PlannedCase:
    """A case to run, with what its suite file said about it."""

    case: Case
    may_time: bool = True
    kernels: tuple[tuple[str, str], ...] = ()
    """Each name, with the file and line that gave it."""
    tolerance: Tolerance | None = None
    named: bool = False
    """Whether the user named this very case, which must then be checked."""
    stated: bool = False
    """Whether the author of the op or problem gave it, and it was not derived."""
    scaled_from: str | None = None
    """The sizes that they gave, where those are too large."""


# Decimals, so that steps of 0.1 reach their end.
_DECIMAL = read_by(lambda text: Decimal(repr(read_number("each part of a range", text))))


class _Range(YamlModel):
    start: Annotated[Decimal, _DECIMAL, Field(alias="from")]
    to: Annotated[Decimal, _DECIMAL]
    step: Annotated[Decimal | None, _DECIMAL] = None
    times: Annotated[Decimal | None, _DECIMAL] = None

    @classmethod
    def key_kind(cls) -> str:
        return "range key"

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.step is not None and self.times is not None:
            raise ValueError("a range has `from`, `to`, and either `step` or `times`")
        backwards = self.start > self.to or (self.times is not None and self.times <= 0)
        if backwards or self._after(self.start) <= self.start:
            raise ValueError("this range does not rise from `from` to `to`")
        return self

    def texts(self) -> Iterator[str]:
        value = self.start
        while value <= self.to:
            yield str(int(value) if value == value.to_integral_value() else value)
            value = self._after(value)

    def _after(self, value: Decimal) -> Decimal:
        if self.times is not None:
            return value * self.times
        return value + (1 if self.step is None else self.step)


_Sweep = Annotated[
    list[
        Annotated[
            Annotated[_Range, Tag("a range")] | Annotated[Text, Tag("a value")],
            Discriminator(lambda given: "a range" if isinstance(given, YamlMap) else "a value"),
        ]
    ],
    listing(range(1, MOST_CASES + 1)),
]


class _Choices(WithTolerance):
    """What an entry may say, and the top of the file for all entries."""

    kernels: Annotated[list[Text], listing(range(1, 101))] = Field(default_factory=list)


class _Entry(_Choices):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Sweep]
    """The op's parameters."""

    op: Text | None = None
    reference: Text | None = None
    inputs: Text | None = None
    calls: Annotated[int | None, read_by(partial(read_size, "calls"))] = None


class _Suite(_Choices):
    version: Text | None = None
    cases: Annotated[
        list[
            Annotated[
                Annotated[_Entry, Tag("this entry")] | Annotated[Text, Tag("an id")],
                Discriminator(lambda given: "an id" if isinstance(given, Scalar) else "this entry"),
            ]
        ],
        Field(min_length=1),
    ]

    @classmethod
    def check_version(cls, given: YamlMap) -> None:
        if (version := given[Scalar("version")]) != str(VERSION):
            raise PlacedError(version, f"this hwbench reads suites of version {VERSION}")


def read_suite(path: Path, catalogue: Catalogue | None = None) -> list[PlannedCase]:
    """The ops that its entries define are added to `catalogue`."""
    catalogue = catalogue or Catalogue()
    # A name that the system refuses is reported when the file is read.
    with suppress(OSError):
        if not path.is_file():
            beside = sorted(map(str, path.parent.glob("*.y*ml")))
            raise unknown("suite file", str(path), beside[:20])
    suite = read_yaml(path, _Suite, "suite file")
    # All are counted before any case is made.
    room, sweeps = MOST_CASES, []
    for entry in suite.cases:
        count, values = _expanded(entry, room) if isinstance(entry, _Entry) else (1, {})
        if (room := room - count) < 0:
            where = entry.given if isinstance(entry, _Entry) else entry
            raise PlacedError(where, f"the suite expands to more than {MOST_CASES:,} cases")
        sweeps.append(values)
    return [
        _planned(case, suite, entry if isinstance(entry, _Entry) else suite, path.parent)
        for entry, values in zip(suite.cases, sweeps, strict=True)
        for case in _cases(entry, values, path.parent, catalogue)
    ]


def _expanded(entry: _Entry, room: int) -> tuple[int, dict[str, list[tuple[Placed, str]]]]:
    """How many cases it has, and each parameter's values. It stops once there are too many."""
    count = 1
    values: dict[str, list[tuple[Placed, str]]] = {}
    for name, sweep in entry.__pydantic_extra__.items():
        every = (
            pair
            for item in sweep
            for pair in (
                ((item.given, text) for text in item.texts())
                if isinstance(item, _Range)
                else [(item, item)]
            )
        )
        values[name] = list(islice(every, room // count + 1))
        if (count := count * len(values[name])) > room:
            break
    return count, values


def _cases(
    entry: _Entry | Scalar,
    values: dict[str, list[tuple[Placed, str]]],
    folder: Path,
    catalogue: Catalogue,
) -> list[Case]:
    if isinstance(entry, Scalar):
        with at(entry):
            return [parse_case(entry, folder, catalogue.op)]
    op = _op_of(entry, folder, catalogue)
    known = [*op.sizes, *op.all_options, *_Entry.model_fields]
    require_keys(entry.given, f"{op.name} parameter", known)
    for name, sweep in values.items():
        _check_values(op, name, sweep)
    rows = product(*([text for _, text in sweep] for sweep in values.values()))
    with at(entry.given):
        return [resolve_case(op, dict(zip(values, row, strict=True)), folder) for row in rows]


def _op_of(entry: _Entry, folder: Path, catalogue: Catalogue) -> Op:
    if entry.op is not None and entry.reference is None and entry.inputs is None:
        with at(entry.op):
            return catalogue.op(entry.op)
    if entry.reference is None or entry.op is not None:
        raise PlacedError(entry.given, "this entry needs `op:`, or `reference:` in its place")
    inputs = entry.inputs and _located(entry.inputs, folder)
    with at(entry.reference):
        return catalogue.add_function(FunctionOrigin(_located(entry.reference, folder), inputs))


def _check_values(op: Op, name: str, sweep: list[tuple[Placed, str]]) -> None:
    for source, text in sweep:
        with at(source):
            read_parameter(op, name, text)
            if isinstance(source, YamlMap) and is_whole(op, name):
                for key in source.keys() - {"times"}:
                    refuse_thousands_point(name, source[key])


def _planned(case: Case, suite: _Suite, own: _Choices, folder: Path) -> PlannedCase:
    kernels = tuple((_located(name, folder), name.place) for name in own.kernels or suite.kernels)
    rtol = suite.rtol if own.rtol is None else own.rtol
    atol = suite.atol if own.atol is None else own.atol
    return PlannedCase(case, True, kernels, Tolerance.given(rtol, atol), named=True)


def _located(kernel: str, folder: Path) -> str:
    if is_user_kernel(kernel) and ".py:" in kernel:
        return str(folder / Path(kernel).expanduser())
    return str(kernel)
