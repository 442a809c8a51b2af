"""FlashInfer Trace's definitions, workloads and solutions, and SOL-ExecBench's too."""

import json
import keyword
import os
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from hwbench.core.errors import UsageError

MOST_BYTES = 64 << 20
PYTHON_LANGUAGES = {"python", "pytorch", "triton", "cute_dsl", "cutile", "tilelang"}
_Model = TypeVar("_Model", bound=BaseModel)


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError("it cannot be a name in Python")
    return name


def _relative(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or not path.isprintable() or path.startswith("/") or ".." in parts:
        raise ValueError(f"{path!r} leads outside its folder: give a relative path with no `..`")
    return path


_Name = Annotated[str, AfterValidator(_identifier)]
_Path = Annotated[str, AfterValidator(_relative)]
_Size = Annotated[int, Field(ge=0, le=2**40)]


class Axis(BaseModel):
    type: Literal["const", "var", "expr"]
    value: _Size | None = None
    expression: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = {"const": "value", "expr": "expression"}.get(self.type)
        if needed and getattr(self, needed) is None:
            raise ValueError(f"an axis of type {self.type} needs `{needed}`")
        return self


class TensorSpec(BaseModel):
    shape: list[str | _Size] | None
    """None for a Python number."""
    dtype: str


class Definition(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    axes: dict[_Name, Axis]
    inputs: Annotated[dict[_Name, TensorSpec], Field(min_length=1)]
    outputs: Annotated[dict[_Name, TensorSpec], Field(min_length=1)]
    reference: str
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        for name, spec in (*self.inputs.items(), *self.outputs.items()):
            for axis in map(str, spec.shape or ()):
                if axis not in self.axes and not axis.isdecimal():
                    raise ValueError(f"{name} has the axis {axis!r}, which `axes` lacks")
        if both := self.inputs.keys() & self.outputs.keys():
            raise ValueError(f"{min(both)} is both an input and an output")
        return self


class WorkloadInput(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: _Path | None = None
    tensor_key: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for needed in {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(
            self.type, ()
        ):
            if getattr(self, needed) is None:
                raise ValueError(f"an input of type {self.type} needs `{needed}`")
        return self


class Workload(BaseModel):
    uuid: Annotated[str, Field(min_length=1)]
    axes: dict[str, _Size]
    inputs: dict[str, WorkloadInput]


class SourceFile(BaseModel):
    path: _Path
    content: str


class BuildSpec(BaseModel):
    language: str | None = None
    languages: list[str] = []
    entry_point: Annotated[str, Field(pattern=r"^[^:]+::\w+$")]
    destination_passing_style: bool = True


class Solution(BaseModel):
    definition: str
    spec: BuildSpec
    sources: Annotated[list[SourceFile], Field(min_length=1)]

    @property
    def entry(self) -> tuple[PurePosixPath, str]:
        file, _, function = self.spec.entry_point.partition("::")
        return PurePosixPath(file), function

    @property
    def other_languages(self) -> list[str]:
        """Those of its languages that need a compiler's build."""
        named = filter(None, [self.spec.language, *self.spec.languages])
        return [language for language in named if language.lower() not in PYTHON_LANGUAGES]

    @model_validator(mode="after")
    def _has_its_entry(self) -> Self:
        paths = [PurePosixPath(source.path) for source in self.sources]
        if self.entry[0] not in paths:
            raise ValueError(f"the entry point's file, {self.entry[0]}, is not among the sources")
        if len(set(paths)) < len(paths):
            raise ValueError("two of its sources have the same path")
        return self


def read_definition(path: Path) -> Definition:
    return _validated(Definition, _parsed(_text(path), path), path)


def read_solution(path: Path) -> Solution:
    return _validated(Solution, _parsed(_text(path), path), path)


def is_definition(path: Path) -> bool:
    """Of a JSON file in a folder, which may hold solutions and results too."""
    return "axes" in _keys_in(path)


def is_solution(path: Path) -> bool:
    return "sources" in _keys_in(path)


def _keys_in(path: Path) -> list[str]:
    fields = _parsed(_text(path), path)
    return list(fields) if isinstance(fields, dict) else []


def data_folder(definition: Path) -> Path:
    """The folder that holds `definitions/`, or else the definition's own."""
    folders = (folder.parent for folder in definition.parents[:2] if folder.name == "definitions")
    return next(folders, definition.parent)


def workload_file(path: Path, name: str) -> Path | None:
    """Beside the definition, or in the same place under `workloads/`."""
    root = data_folder(path)
    within = Path(*path.parent.relative_to(root).parts[1:])
    stems = dict.fromkeys([path.stem, Path(name).name])
    folders = root / "workloads" / within, path.parent
    places = [folder / f"{stem}.jsonl" for folder in folders for stem in stems]
    found = next(filter(os.path.lexists, [*places, path.with_name("workload.jsonl")]), None)
    return found and file_inside(root, str(found.relative_to(root)))


def read_workloads(path: Path, definition: Definition) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}:{number}"
        fields = _parsed(line, place)
        # FlashInfer Trace wraps each in a trace that has no solution.
        if isinstance(fields, dict) and "workload" in fields:
            if fields.get("definition", definition.name) != definition.name:
                raise UsageError(f"{place}: it is not a workload of {definition.name}")
            fields = fields["workload"]
        workload = _validated(Workload, fields, place)
        if fault := _misfit(workload, definition):
            raise UsageError(f"{place}: {fault}")
        if workloads.setdefault(workload.uuid, workload) != workload:
            raise UsageError(f"{place}: another workload has the uuid {workload.uuid}")
    if not workloads:
        raise UsageError(f"{path} holds no workload")
    return list(workloads.values())


def file_inside(folder: Path, name: str) -> Path:
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise UsageError(f"{folder / name} is a link that leads outside {folder}: copy it in")
    return folder / name


def _misfit(workload: Workload, definition: Definition) -> str | None:
    for name, axis in definition.axes.items():
        if axis.type == "var" and name not in workload.axes:
            return f"it does not give the axis {name}"
        if axis.type == "const" and workload.axes.get(name, axis.value) != axis.value:
            return f"{name} is {axis.value} in the definition"
    unknown = workload.axes.keys() - definition.axes.keys()
    if unknown := unknown | (workload.inputs.keys() - definition.inputs.keys()):
        return f"the definition has no {min(unknown)}"
    for name, given in workload.inputs.items():
        is_number = definition.inputs[name].shape is None
        if given.type == ("safetensors" if is_number else "scalar"):
            return (
                f"{name} is a {'number' if is_number else 'tensor'}, so it cannot be {given.type}"
            )
        if given.type == "custom" and not definition.custom_inputs_entrypoint:
            return f"{name} is custom, and the definition has no custom_inputs_entrypoint"
    return None


def _text(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is not a regular file of at most {MOST_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as that") from None


def _parsed(text: str, place: object) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} is given twice")
        fields[key] = value
    return fields


def _validated(model: type[_Model], fields: Any, place: object) -> _Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or f"as a {model.__name__.lower()}"
        raise UsageError(
            f"{place}: {where}: {first['msg'].removeprefix('Value error, ')}"
        ) from None
