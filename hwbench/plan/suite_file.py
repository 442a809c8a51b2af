"""Reads a suite from YAML. docs/suites.md describes the format."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from pathlib import Path

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from hwbench.core.backend import is_user_kernel
from hwbench.core.case import Case
from hwbench.core.errors import UsageError, unknown
from hwbench.core.parameters import read_number, read_parameter, read_size
from hwbench.core.settings import Tolerance
from hwbench.formats.yaml_file import TOLERANCE_KEYS, Fields, YamlReader, composed, items_of
from hwbench.plan.cases import parse_case, resolve_case
from hwbench.plugins.registry import registry

VERSION = 1
MOST_CASES = 100_000
_SHARED_KEYS = ("kernels", *TOLERANCE_KEYS)
_ENTRY_KEYS = ("op", "calls", *_SHARED_KEYS)
_MOST_KERNELS = 100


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


def read_suite(path: Path) -> list[PlannedCase]:
    # A name that the system refuses is reported when the file is read.
    with suppress(OSError):
        if not path.is_file():
            beside = sorted(map(str, path.parent.glob("*.y*ml")))
            raise unknown("suite file", str(path), beside[:20])
    with composed(path, "suite file") as root:
        return _Reader(path).requests(root)


class _Reader(YamlReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._sweeps_seen: dict[Node, list[tuple[Node, str]]] = {}
        self._values_left = 10 * MOST_CASES

    def requests(self, root: Node) -> list[PlannedCase]:
        top = self._fields(root)
        if "version" in top and self._text(top["version"][1]) != str(VERSION):
            raise self._error(top["version"][1], f"this hwbench reads suites of version {VERSION}")
        self._only(top, "key", ["version", "cases", *_SHARED_KEYS])
        listed = top["cases"][1] if "cases" in top else root
        if not isinstance(listed, SequenceNode) or not listed.value:
            raise self._error(listed, "a suite needs `cases:` with a list of at least one entry")

        count = 0
        for entry in listed.value:
            fields = {} if isinstance(entry, ScalarNode) else self._fields(entry)
            swept = (node for name, (_, node) in fields.items() if name not in _ENTRY_KEYS)
            count += math.prod(len(self._sweep(node)) for node in swept)
            if count > MOST_CASES:
                raise self._too_many(entry)
        shared = {name: top[name] for name in _SHARED_KEYS if name in top}
        return [request for entry in listed.value for request in self._entry(entry, shared)]

    def _entry(self, entry: Node, shared: Fields) -> Iterator[PlannedCase]:
        if isinstance(entry, ScalarNode):
            fields, text = shared, self._text(entry)
            with self._at(entry):
                cases = [parse_case(text, self.path.parent)]
        else:
            fields = {**shared, **self._fields(entry)}
            cases = self._cases(entry, fields)
        if "calls" in fields:
            calls = self._text(fields["calls"][1])
            with self._at(fields["calls"][1]):
                read_size("calls", calls)
        kernels, tolerance = self._kernels(fields), self._tolerance(fields)
        return (PlannedCase(case, True, kernels, tolerance, named=True) for case in cases)

    def _cases(self, entry: Node, fields: Fields) -> list[Case]:
        if "op" not in fields:
            raise self._error(entry, f"this entry needs `op:`, one of {', '.join(registry().ops)}")
        name = self._text(fields["op"][1])
        with self._at(fields["op"][1]):
            op = registry().op(name)
        self._only(fields, f"{op.name} parameter", [*op.sizes, *op.all_options, *_ENTRY_KEYS])
        sweeps = {n: self._sweep(node) for n, (_, node) in fields.items() if n not in _ENTRY_KEYS}
        for name, sweep in sweeps.items():
            for node, text in sweep:
                with self._at(node):
                    read_parameter(op, name, text)
        texts = ([text for _, text in sweep] for sweep in sweeps.values())
        with self._at(entry):
            rows = (dict(zip(sweeps, row, strict=True)) for row in product(*texts))
            return [resolve_case(op, given, self.path.parent) for given in rows]

    def _kernels(self, fields: Fields) -> tuple[tuple[str, str], ...]:
        if "kernels" not in fields:
            return ()
        node = fields["kernels"][1]
        items = items_of(node)
        if not 0 < len(items) <= _MOST_KERNELS:
            raise self._error(node, f"list from 1 to {_MOST_KERNELS} kernels")
        return tuple((self._beside_file(self._text(item)), self._place(item)) for item in items)

    def _beside_file(self, kernel: str) -> str:
        if is_user_kernel(kernel) and ".py:" in kernel:
            return str(self.path.parent / Path(kernel).expanduser())
        return kernel

    def _sweep(self, node: Node) -> list[tuple[Node, str]]:
        """A value, a range, or a list of those."""
        if node not in self._sweeps_seen:
            items = items_of(node)
            values: list[tuple[Node, str]] = []
            for item in items:
                texts = self._range(item) if isinstance(item, MappingNode) else [self._text(item)]
                for text in texts:
                    values.append((item, text))
                    self._values_left -= 1
                    if len(values) > MOST_CASES or self._values_left < 0:
                        raise self._too_many(item)
            if not values:
                raise self._error(node, "this list is empty")
            self._sweeps_seen[node] = values
        return self._sweeps_seen[node]

    def _range(self, node: Node) -> Iterator[str]:
        fields = self._fields(node)
        self._only(fields, "range key", ["from", "to", "step", "times"])
        numbers = {}
        for name, (_, value) in fields.items():
            text = self._text(value)
            with self._at(value):
                # Decimals, so that steps of 0.1 reach their end.
                numbers[name] = Decimal(repr(read_number(name, text)))
        if not {"from", "to"} <= numbers.keys() or {"step", "times"} <= numbers.keys():
            raise self._error(node, "a range has `from`, `to`, and either `step` or `times`")
        at, end = numbers["from"], numbers["to"]
        step, times = numbers.get("step", 0 if "times" in numbers else 1), numbers.get("times", 1)
        if at > end or at * times + step <= at or times <= 0:
            raise self._error(node, "this range does not rise from `from` to `to`")
        while at <= end:
            yield str(int(at) if at == at.to_integral_value() else at)
            at = at * times + step

    def _too_many(self, node: Node) -> UsageError:
        return self._error(node, f"the suite expands to more than {MOST_CASES:,} cases")
