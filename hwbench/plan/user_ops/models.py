"""A KernelBench problem as a user's function, and its solutions as kernels."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from hwbench.core.dtypes import torch_dtype
from hwbench.formats.kernelbench import ProblemFile
from hwbench.plan.user_ops.calling import AdaptedKernel, BuiltKernel, Function
from hwbench.plan.user_ops.devices import OnDevice, seeded
from hwbench.plan.user_ops.function import Parameters, Sample, UserFunction, new_and_changed

_WEIGHTS_SEED = 42
_ALIKE = 0.99


class ModelProblem(UserFunction):
    is_benchmark = is_built = True

    def __init__(self, file: ProblemFile, name: str) -> None:
        self._file, self.name, self.summary = (
            file,
            name,
            f"The KernelBench problem {file.path.name}",
        )
        self.sizes = file.sizes
        self.options = {**file.settings, "dtype": ("float32", "float16", "bfloat16")}
        self._model = lru_cache(maxsize=4)(self._reference)

    def make(self, parameters: Parameters) -> Any:
        made = self._file.executed(parameters).get_inputs()
        return tuple(_in_dtype(value, parameters) for value in made)

    def reference(self, parameters: Parameters, device: str) -> Function:
        return self._model(tuple(parameters.items()), str(torch.device(device)))

    def adapted(self, kernel: Function, sample: Sample, device: str) -> AdaptedKernel:
        def build(parameters: Parameters) -> Function:
            with self.scope():
                ours, arguments = self._constructed(parameters, "cpu"), self._arguments(parameters)
            with seeded(_WEIGHTS_SEED):
                theirs = kernel(*arguments)
            if not isinstance(theirs, nn.Module):
                raise TypeError("a solution must be a torch.nn.Module, built as Model is")
            if others := _drawn_otherwise(ours, theirs):
                with self.scope():
                    again = self._constructed(parameters, "cpu", _WEIGHTS_SEED + 1)
                _share_random_weights(others, ours, again)
            return torch.no_grad()(_settled(theirs, parameters, device).__call__)

        return BuiltKernel(build, sample.convention, *new_and_changed(sample))

    def _reference(self, items: tuple[tuple[str, Any], ...], device: str) -> nn.Module:
        # Weights are drawn on the host, so that every device has the same.
        model = self._constructed(dict(items), "meta" if device == "meta" else "cpu")
        return _settled(model, dict(items), device).requires_grad_(False)

    def _constructed(
        self, parameters: Parameters, device: str, seed: int = _WEIGHTS_SEED
    ) -> nn.Module:
        arguments = self._arguments(parameters, device)
        with OnDevice(device):
            model_class = self._file.executed(parameters).Model
            with seeded(seed):
                return model_class(*arguments)

    def _arguments(self, parameters: Parameters, device: str = "cpu") -> list[Any]:
        with seeded(_WEIGHTS_SEED), OnDevice(device):
            made = self._file.executed(parameters).get_init_inputs()
        return [_in_dtype(value, parameters) for value in made]


def _in_dtype(value: Any, parameters: Parameters) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(torch_dtype(parameters["dtype"])) if is_float else value


def _settled(model: nn.Module, parameters: Parameters, device: str) -> nn.Module:
    """In training mode, as KernelBench leaves it, but for dropout, which no kernel could match."""
    for module in model.modules():
        if isinstance(module, _DropoutNd):
            module.eval()
    return model.to(device, torch_dtype(parameters["dtype"]))


def _drawn_otherwise(ours: nn.Module, theirs: nn.Module) -> dict[str, Tensor]:
    """The seed gives equal weights only to a constructor that draws them in the same order."""
    given = ours.state_dict()
    return {
        name: weight
        for name, weight in theirs.state_dict().items()
        if name in given and given[name].shape == weight.shape and _unrelated(given[name], weight)
    }


def _unrelated(ours: Tensor, theirs: Tensor) -> bool:
    """A constructor may have scaled, shifted or transposed the same draws, or set a constant."""
    if ours.numel() < 2 or not theirs.is_floating_point():
        return False
    one, other = (tensor.flatten().double() for tensor in (ours.to(theirs), theirs))
    if torch.equal(one, other) or not (one.std() and other.std()):
        return False
    one, other = ((tensor - tensor.mean()) / tensor.std() for tensor in (one, other))
    if torch.cosine_similarity(one, other, 0).abs() > _ALIKE:
        return False
    return not torch.allclose(one.sort().values, other.sort().values, rtol=0, atol=1e-5)


@torch.no_grad()
def _share_random_weights(theirs: dict[str, Tensor], ours: nn.Module, reseeded: nn.Module) -> None:
    """What no seed changes, such as a table, is the solution's own work."""
    given, other = ours.state_dict(), reseeded.state_dict()
    for name, weight in theirs.items():
        if not torch.equal(given[name], other[name]):
            weight.copy_(given[name])
