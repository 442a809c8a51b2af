"""Where a user's op is defined. The parent and each worker load it from there for themselves."""

from __future__ import annotations

import inspect
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwbench.core.case import as_op_name
from hwbench.core.errors import UsageError
from hwbench.core.op import Op
from hwbench.plan.user_ops.op import UserOp

if TYPE_CHECKING:
    from hwbench.plan.user_ops.function import UserFunction
    from hwbench.plugins.user_files import UserFiles

# Every command imports this module, and the ones below it load torch. So their imports are late.


class Origin(ABC):
    def load(self, files: UserFiles) -> Op:
        from hwbench.plan.user_ops.derivation import derive_op

        return derive_op(self._function(files))

    @abstractmethod
    def _function(self, files: UserFiles) -> UserFunction: ...

    @abstractmethod
    def options(self) -> dict[str, list[str]]:
        """Those of `hwbench run` that name it."""

    def code(self) -> list[str]:
        """Its Python functions, each named as a kernel is."""
        return []

    def data(self) -> list[Path]:
        """The other files that it reads."""
        return []


@dataclass(frozen=True)
class FunctionOrigin(Origin):
    reference: str
    inputs: str | None = None
    name: str | None = None
    """Of the op, if not the function's."""

    @classmethod
    def of(cls, op: Op) -> FunctionOrigin | None:
        """If `Op.from_function` made it, from functions that another process can import."""
        from hwbench.plan.user_ops.pair import FunctionPair

        if not (isinstance(op, UserOp) and isinstance(pair := op.samples.function, FunctionPair)):
            return None
        found = [name for name in map(importable_name, pair.functions) if name]
        return cls(found[0], found[1], op.name) if len(found) == 2 else None

    def names(self) -> list[str]:
        """What its op may be called: by its function, or by its file where that name is taken."""
        source, _, function = self.reference.rpartition(":")
        stem = Path(source).stem if source.endswith(".py") else source
        return [as_op_name(name) for name in (function, stem, f"{stem}_{function}")]

    def _function(self, files: UserFiles) -> UserFunction:
        from hwbench.plan.user_ops.pair import FunctionPair

        reference, inputs = self.code()
        with _for_import(files):
            own, maker = files.load(reference, "reference"), files.source_of(inputs, "inputs")
        try:
            make = files.load(inputs, "inputs")
        except UsageError as error:
            hint = "" if self.inputs else ". Define `inputs` there, or name one with --inputs"
            raise UsageError(f"{error}{hint}") from None
        same = maker is files.source_of(reference, "reference")
        pair = FunctionPair(own.function, make.function if same else make.scoped(), self._name())
        pair.scope = own.scope
        return pair

    def _name(self) -> str:
        return self.name or self.names()[0]

    def options(self) -> dict[str, list[str]]:
        is_default = self.inputs in (None, self._default_inputs())
        return {
            "reference": [self.reference],
            "inputs": [] if is_default else [str(self.inputs)],
            "op": [] if self._name() in self.names() else [self._name()],
        }

    def code(self) -> list[str]:
        return [self.reference, self.inputs or self._default_inputs()]

    def _default_inputs(self) -> str:
        return f"{self.reference.rpartition(':')[0]}:inputs"


@dataclass(frozen=True)
class ModelOrigin(Origin):
    path: Path

    def _function(self, files: UserFiles) -> UserFunction:
        from hwbench.formats.kernelbench import ProblemFile
        from hwbench.plan.user_ops.models import ModelProblem

        problem = ModelProblem(ProblemFile(files.located(self.path)), as_op_name(self.path.stem))
        with _for_import(files):
            problem.scope = files.load(self.code()[0], "problem").scope
        return problem

    def options(self) -> dict[str, list[str]]:
        return {"problem": [str(self.path)]}

    def code(self) -> list[str]:
        return [f"{self.path}:Model"]


@dataclass(frozen=True)
class DefinitionOrigin(Origin):
    path: Path

    def _function(self, files: UserFiles) -> UserFunction:
        from hwbench.core.global_state import GlobalState
        from hwbench.plan.user_ops.definitions import DefinedProblem

        scope = GlobalState(files.torch_device).in_place
        with scope():
            problem = DefinedProblem(files.located(self.path))
        problem.scope = scope
        return problem

    def options(self) -> dict[str, list[str]]:
        return {"problem": [str(self.path)]}

    def data(self) -> list[Path]:
        from hwbench.formats import flashinfer

        path = self.path.absolute()
        definition, folder = flashinfer.read_definition(path), flashinfer.data_folder(path)
        if not (file := flashinfer.workload_file(path, definition.name)):
            return [path]
        workloads = flashinfer.read_workloads(file, definition)
        names = {source.path for w in workloads for source in w.inputs.values() if source.path}
        stored = (flashinfer.file_inside(folder, name) for name in sorted(names))
        return [path, file, *filter(Path.is_file, stored)]


def importable_name(function: Any) -> str | None:
    """FILE.py:FUNCTION, if that names this very function."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = getattr(function, "__name__", "")
    if not inspect.isfunction(function) or getattr(module, name, None) is not function:
        return None
    file = getattr(module, "__file__", None)
    return f"{file}:{name}" if file else None


def _for_import(files: UserFiles) -> AbstractContextManager[object]:
    """A process that has no device still has to import a file that puts constants on one."""
    from hwbench.plan.user_ops.devices import OnDevice

    return OnDevice("cpu") if files.torch_device == "cpu" else nullcontext()
