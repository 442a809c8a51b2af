"""A FlashInfer Trace or SOL-ExecBench definition as a user's function, with its workloads."""

import linecache
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hwbench.core.case import as_op_name, escaped, unescaped
from hwbench.core.dtypes import DTYPES, torch_dtype
from hwbench.core.errors import UsageError, describe
from hwbench.core.op import MADE, Input, Output
from hwbench.formats import flashinfer
from hwbench.formats.flashinfer import TensorSpec, Workload, WorkloadInput
from hwbench.plan.user_ops.calling import AdaptedKernel, Convention, Function
from hwbench.plan.user_ops.devices import OnDevice
from hwbench.plan.user_ops.function import Parameters, Refused, Sample, UserFunction
from hwbench.plan.user_ops.solutions import TakesOutputs
from hwbench.plan.user_ops.values import KEPT
from hwbench.plan.user_ops.work import Work

_AXIS_WITHOUT_WORKLOADS = 16
_RANDOM = WorkloadInput(type="random")


class DefinedProblem(UserFunction):
    is_benchmark = True

    def __init__(self, path: Path) -> None:
        path = path.absolute()
        self._definition = definition = flashinfer.read_definition(path)
        self.name, self.summary = as_op_name(definition.name), definition.description or ""
        for name, spec in {**definition.inputs, **definition.outputs}.items():
            if spec.dtype not in DTYPES:
                raise UsageError(f"{path}: {name} is {spec.dtype}, and not {', '.join(DTYPES)}")
        self._folder = flashinfer.data_folder(path)
        file = flashinfer.workload_file(path, definition.name)
        workloads = flashinfer.read_workloads(file, definition) if file else []
        self._workloads = {workload.uuid: workload for workload in workloads}
        self.hint = "" if file else ". It has no workload file, so its axes and inputs are made up"
        self._code = _executed(definition.reference, path)
        variable = [name for name, axis in definition.axes.items() if axis.type == "var"]
        # The smallest is the default, on which the reference is tried out.
        least = min(
            workloads, key=lambda w: (0 in w.axes.values(), sum(w.axes.values())), default=None
        )
        self.sizes = {n: least.axes[n] if least else _AXIS_WITHOUT_WORKLOADS for n in variable}
        self.options = self._numbers(least)
        if any(map(_has_own_data, workloads)):
            self.options["workload"] = escaped(least.uuid) if least else ""

    def stated_cases(self) -> list[dict[str, Any]]:
        return [
            {
                **{name: workload.axes[name] for name in self.sizes},
                **self._numbers(workload),
                **({"workload": escaped(uuid)} if "workload" in self.options else {}),
            }
            for uuid, workload in self._workloads.items()
        ] or [{}]

    def declared(self, parameters: Parameters) -> Sample:
        axes, definition = self._axes(parameters), self._definition
        for name, source in self._sources(parameters).items():
            if source.type == "safetensors":
                self._stored(name, source, axes, "meta")
        arguments = {
            name: parameters[name] if s.shape is None else Input(_shape(s, axes), s.dtype, MADE)
            for name, s in definition.inputs.items()
        }
        outputs = {name: Output(_shape(s, axes), s.dtype) for name, s in definition.outputs.items()}
        return Sample(arguments, outputs, Convention(tuple(arguments), positional=True), Work())

    def make(self, parameters: Parameters) -> Any:
        axes, sources = self._axes(parameters), self._sources(parameters)
        device, custom = torch.empty(0).device, {}
        if any(source.type == "custom" for source in sources.values()):
            numbers = {name: parameters[name] for name in self._numbers(None)}
            make_custom = self._code[str(self._definition.custom_inputs_entrypoint)]
            custom = make_custom({**axes, **numbers}, device)
        made = {}
        for name, spec in self._definition.inputs.items():
            source = sources.get(name, _RANDOM)
            if spec.shape is None:
                made[name] = parameters[name]
            elif source.type == "random":
                made[name] = _random(_shape(spec, axes), torch_dtype(spec.dtype))
            else:
                is_custom = source.type == "custom"
                made[name] = custom[name] if is_custom else self._stored(name, source, axes, device)
                setattr(made[name], KEPT, True)
                self._require_as_declared(name, made[name].shape, made[name].dtype, axes)
        return made

    def reference(self, parameters: Parameters, device: str) -> Function:
        return self._run

    def adapted(self, kernel: Function, sample: Sample, device: str) -> AdaptedKernel:
        outputs = list(sample.outputs)
        if isinstance(kernel, TakesOutputs):
            everything = Convention((*sample.convention.names, *outputs), positional=True)
            return AdaptedKernel(kernel.function, everything, outputs, (), fills=True)
        return AdaptedKernel(kernel, sample.convention, outputs, ())

    def _run(self, *positional: Any, **keywords: Any) -> Any:
        """With its outputs in the definition's order and dtypes."""
        inputs, outputs = self._definition.inputs, self._definition.outputs
        returned = self._code["run"](*positional, *(keywords[n] for n in inputs if n in keywords))
        if isinstance(returned, Mapping):
            returned = [returned[name] for name in outputs]
        values = returned if isinstance(returned, tuple | list) else [returned]
        if len(values) != len(outputs) or not all(isinstance(v, Tensor) for v in values):
            raise TypeError(f"run must return a tensor for each of {', '.join(outputs)}")
        pairs = zip(values, outputs.values(), strict=True)
        return tuple(value.to(torch_dtype(spec.dtype)) for value, spec in pairs)

    def _numbers(self, workload: Workload | None) -> dict[str, Any]:
        """The inputs that are Python numbers. One that no workload gives is 1."""
        numbers = {}
        for name, spec in self._definition.inputs.items():
            if spec.shape is None:
                kind = bool if spec.dtype == "bool" else float if "float" in spec.dtype else int
                given = workload.inputs.get(name, _RANDOM).value if workload else None
                numbers[name] = kind(1 if given is None else given)
        return numbers

    def _sources(self, parameters: Parameters) -> Mapping[str, WorkloadInput]:
        if "workload" not in self.options:
            return {}
        if (uuid := unescaped(parameters["workload"])) not in self._workloads:
            raise Refused(f"there is no workload {uuid}")
        return self._workloads[uuid].inputs

    def _axes(self, parameters: Parameters) -> dict[str, int]:
        definition = self._definition
        axes = {n: axis.value or 0 for n, axis in definition.axes.items() if axis.type == "const"}
        axes |= {name: parameters[name] for name in self.sizes}
        for name, axis in definition.axes.items():
            if axis.type == "expr":
                try:
                    axes[name] = int(eval(str(axis.expression), {"__builtins__": {}}, dict(axes)))
                except Exception as error:
                    raise Refused(f"the axis {name} has no value: {describe(error)}") from None
        for constraint in definition.constraints or ():
            holds = True
            # Some speak of the inputs' values, which the reference checks, and some are prose.
            with suppress(Exception):
                holds = eval(constraint, {"__builtins__": {}}, dict(axes))
            if not holds:
                raise Refused(f"the definition needs {constraint}")
        return axes

    def _stored(
        self, name: str, source: WorkloadInput, axes: Mapping[str, int], device: str | torch.device
    ) -> Tensor:
        path = flashinfer.file_inside(self._folder, str(source.path))
        spec = self._definition.inputs[name]
        if not path.is_file():
            raise Refused(f"{path} is missing")
        try:
            with OnDevice("cpu"), safe_open(path, "pt") as file:
                part = file.get_slice(str(source.tensor_key))
                dtype = next(n for n, d in DTYPES.items() if d.in_safetensors == part.get_dtype())
                self._require_as_declared(name, part.get_shape(), torch_dtype(dtype), axes)
                if str(device) != "meta":
                    return file.get_tensor(str(source.tensor_key)).clone()
        except (SafetensorError, OSError, StopIteration) as error:
            hint = ". Has `git lfs pull` been run?" * (path.stat().st_size < 200)
            raise Refused(f"cannot read {source.tensor_key} from {path}: {error}{hint}") from None
        return torch.empty(_shape(spec, axes), dtype=torch_dtype(spec.dtype), device="meta")

    def _require_as_declared(
        self, name: str, shape: Any, dtype: torch.dtype, axes: Mapping[str, int]
    ) -> None:
        spec = self._definition.inputs[name]
        found, wanted = (dtype, list(shape)), (torch_dtype(spec.dtype), list(_shape(spec, axes)))
        if found != wanted:
            raise Refused(f"the workload's {name} is {found}, and these axes need {wanted}")


def _has_own_data(workload: Workload) -> bool:
    return any(source.type in ("safetensors", "custom") for source in workload.inputs.values())


def _shape(spec: TensorSpec, axes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(axes[axis] if axis in axes else int(axis) for axis in map(str, spec.shape or ()))


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        drawn = torch.randn(shape)
        return (drawn.clamp(-2, 2) if dtype.itemsize == 1 else drawn).to(dtype)
    if dtype == torch.bool:
        return torch.randint(2, shape).bool()
    info = torch.iinfo(dtype)
    return torch.randint(max(info.min, -1024), min(info.max + 1, 1024), shape).to(dtype)


def _executed(source: str, path: Path) -> dict[str, Any]:
    # Under a name by which a traceback finds its lines.
    name, names = f"{path}:reference", {"__name__": "hwbench_definition"}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    try:
        with OnDevice("cpu"):
            exec(compile(source, name, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path}: its reference does not load: {describe(error)}") from None
    if not callable(names.get("run")):
        raise UsageError(f"{path}: its reference does not define run")
    return names
