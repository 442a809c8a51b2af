"""The ops of one run by name: the user's own, and behind them the plugins'."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from hwbench.core.case import as_op_name
from hwbench.core.errors import UsageError, unknown
from hwbench.core.op import Op
from hwbench.core.settings import Settings
from hwbench.plan.user_ops.origins import FunctionOrigin, Origin
from hwbench.plugins.opening import open_device
from hwbench.plugins.registry import registry

if TYPE_CHECKING:
    from hwbench.plugins.user_files import UserFiles


class Catalogue:
    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings
        self.own: dict[str, Op] = {}
        self.origins: dict[str, Origin] = {}
        """Of those that a worker can load."""

    def op(self, name: str) -> Op:
        if name not in self.own and self.own and name not in registry().ops:
            raise unknown("op", name, [*self.own, *registry().ops])
        return self.own.get(name) or registry().op(name)

    def add(self, op: Op) -> str:
        """One that the caller holds. It gives the name."""
        if registry().ops.get(op.name) is not op:
            if self.own.setdefault(op.name, op) is not op:
                raise UsageError(f"two ops are called {op.name}: give one another name")
            if origin := FunctionOrigin.of(op):
                self.origins[op.name] = origin
        return op.name

    def load(self, origin: Origin) -> Op:
        try:
            op = origin.load(self._files)
        except UsageError:
            if not (self._settings and self._settings.simulated):
                raise
            # The file may hold the kernel too, and ask about the chip. Few do, and this takes time.
            self._files.emulate = open_device(self._settings)[1].emulate
            op = origin.load(self._files)
        self.own[op.name], self.origins[op.name] = op, origin
        return op

    def add_function(self, origin: FunctionOrigin) -> Op:
        """Under the first of its names that no other op has."""
        registry().import_torch()
        for name in origin.names():
            if self.origins.get(name) == replace(origin, name=name):
                return self.own[name]
            if name not in self.own and name not in registry().ops:
                return self.load(replace(origin, name=name))
        raise UsageError(f"other ops have each name that {origin.reference} could go by")

    @cached_property
    def _files(self) -> UserFiles:
        registry().import_torch()
        from hwbench.plugins.user_files import UserFiles

        return UserFiles("cpu")


@dataclass(frozen=True)
class OwnOps:
    """The options that define ops: --reference, --inputs, --problem and --size."""

    reference: str | None = None
    inputs: str | None = None
    problems: Sequence[str] = ()
    sizes: Mapping[str, object] = field(default_factory=dict)
    settings: Settings | None = None
    """Of the run that they are for."""

    def __post_init__(self) -> None:
        if not all(isinstance(name, str | None) for name in (self.reference, self.inputs)):
            raise UsageError("name functions as FILE.py:FUNCTION, or give them to hwbench.check")
        if self.reference is not None and self.problems:
            raise UsageError("give --reference or --problem, not both")
        if self.inputs is not None and not self.reference:
            raise UsageError("--inputs goes with --reference")
        if self.reference == "":
            raise UsageError("--reference is empty: name it as FILE.py:FUNCTION")
        if self.sizes and not (self.reference or self.problems):
            raise UsageError("--size goes with --problem or --reference: for an op, use --case")

    def add_reference(self, catalogue: Catalogue, ops: Sequence[str], cases: Sequence[str]) -> str:
        """Its op takes the name that --op gives, or that the cases use, or else its function's."""
        registry().import_torch()
        origin = FunctionOrigin(str(self.reference), self.inputs)
        names = [*map(as_op_name, ops), *origin.names()]
        name = next((name for name in names if name in cases), names[0])
        op = catalogue.load(replace(origin, name=name))
        for other in set(cases) - {name}:
            raise UsageError(f"--reference defines the op {name}, so a case cannot be of {other!r}")
        return op.name

    def options(self) -> dict[str, Sequence[str]]:
        return {
            "reference": [self.reference] if self.reference else [],
            "inputs": [self.inputs] if self.inputs else [],
            "problem": self.problems,
            "size": [f"{name}={size}" for name, size in self.sizes.items()],
        }


def read_sizes(given: Mapping[str, object] | str | Sequence[str]) -> dict[str, object]:
    """From a mapping, or from texts such as `batch_size=16`."""
    if isinstance(given, Mapping):
        return dict(given)
    sizes: dict[str, object] = {}
    for text in [given] if isinstance(given, str) else given:
        name, _, value = (part.strip() for part in str(text).partition("="))
        if not name or not value:
            raise UsageError(f"write --size as NAME=N, not {text!r}")
        if sizes.setdefault(name, value) != value:
            raise UsageError(f"--size gives {name} twice")
    return sizes
