"""A reference and a plain function that makes its inputs."""

import inspect
from typing import Any

import torch

from hwbench.core.case import as_op_name, unescaped
from hwbench.core.dtypes import FLOAT_DTYPES, dtype_name, torch_dtype
from hwbench.core.errors import UsageError
from hwbench.plan.user_ops.calling import Function
from hwbench.plan.user_ops.function import Parameters, UserFunction


class FunctionPair(UserFunction):
    has_gradients = True

    def __init__(self, reference: Function, inputs: Function, name: str | None = None) -> None:
        for role, function in (("reference", reference), ("inputs", inputs)):
            if not callable(function):
                raise UsageError(f"{role} must be a function, not a {type(function).__name__}")
        self.functions = reference, inputs
        self.name = as_op_name(name or getattr(reference, "__name__", type(reference).__name__))
        self.summary = (reference.__doc__ or "").strip().partition("\n")[0]
        self.sizes, self.options = {}, {}
        for parameter in inspect.signature(inputs).parameters.values():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self._add(parameter.name, parameter.default)

    def _add(self, name: str, default: Any) -> None:
        """A parameter of any other type keeps its default."""
        if default is inspect.Parameter.empty:
            raise UsageError(f"{self.name}'s input maker needs a default for {name}")
        if name == "dtype":
            if not isinstance(default, torch.dtype):
                raise UsageError(f"{self.name}'s dtype must default to one, such as torch.float16")
            first = dtype_name(default)
            others = FLOAT_DTYPES if first in FLOAT_DTYPES else ()
            self.options[name] = tuple(dict.fromkeys([first, *others]))
        elif type(default) is int and default > 0:
            self.sizes[name] = default
        elif isinstance(default, int | float | str) and name != "device":
            self.options[name] = default

    def make(self, parameters: Parameters) -> Any:
        given = {n: unescaped(v) if isinstance(v, str) else v for n, v in parameters.items()}
        if "dtype" in given:
            given["dtype"] = torch_dtype(given["dtype"])
        return self.functions[1](**given)

    def reference(self, parameters: Parameters, device: str) -> Function:
        return self.functions[0]
