"""Takes the place of Triton's JIT: each launch is bound, shown to the chip's compiler, and run."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, MockTensor

from hwbench import KernelFault
from hwbench_portable.chips import MissingDtype, triton_dtype
from hwbench_portable.compiler.description import constexprs, describe, unspecialised
from hwbench_portable.simulator.autotuning import Tuning, tensors_in
from hwbench_portable.simulator.monitor import Monitor
from hwbench_portable.simulator.streams import Streams

Execute = Callable[[Any, dict[str, Any], tuple[int, ...]], None]
LAUNCHERS = (JITFunction, InterpretedFunction, Autotuner)
"""The classes whose `run` is replaced."""
_BUILT_IN = "hwbench_portable.triton_kernels."


def redirect_launches(monitor: Monitor, execute: Execute) -> None:
    """The caller restores `LAUNCHERS`."""

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Compiled:
        for hook in getattr(kernel, "pre_run_hooks", ()):
            hook(*args, **kwargs)
        signature = inspect.signature(kernel.fn)
        options = {name: kwargs.pop(name) for name in kwargs.keys() - signature.parameters.keys()}
        bound = signature.bind(*map(_unmocked, args), **kwargs)
        bound.apply_defaults()
        arguments, name = bound.arguments, kernel.fn.__name__

        def compiled() -> Compiled:
            build = monitor.compiler_check(
                partial(describe, kernel, arguments, options),
                _configuration(kernel, arguments, options),
            )
            if build is None:
                monitor.launch_options(options)
            return Compiled(kernel, arguments, options, build, monitor.streams)

        if warmup:
            return compiled()
        sides = tuple(int(side) for side in (grid(dict(arguments)) if callable(grid) else grid))
        tensors = dict(tensors_in(arguments))
        try:
            with torch._C.DisableTorchFunction():
                monitor.launch(name, sides, tensors, by_engine=True, warps=options.get("num_warps"))
                for tensor in tensors.values():
                    monitor.use_dtype(triton_dtype(tensor.dtype))
                result = compiled()
                execute(kernel, arguments, sides)
        except MissingDtype as missing:
            # Its author did not write it for this chip, and the chip's vendor cannot mend it.
            if not kernel.fn.__module__.startswith(_BUILT_IN):
                raise
            monitor.fault = None
            raise NotImplementedError(str(missing)) from None
        return result

    tuning = Tuning(monitor)
    JITFunction.run = InterpretedFunction.run = launch
    Autotuner.run = lambda tuner, *args, **kwargs: tuning.run(tuner, args, kwargs)


class Compiled:
    """What a launch or `warmup` returns. Launchers read its figures, and launch it again."""

    def __init__(
        self,
        kernel: Any,
        arguments: dict[str, Any],
        options: dict[str, Any],
        build: Mapping[str, Any] | None,
        streams: Streams,
    ) -> None:
        self.name, self._streams = kernel.fn.__name__, streams
        self._kernel, self._options, self._build = kernel, options, build or {}
        self.constants = {name: arguments[name] for name in constexprs(kernel)}
        self._assumed = dict(_assumptions(kernel, arguments))

    @property
    def n_regs(self) -> int:
        return self._figure("registers")

    @property
    def n_spills(self) -> int:
        return self._figure("spills")

    @property
    def metadata(self) -> SimpleNamespace:
        return SimpleNamespace(name=self.name, shared=self._figure("shared_bytes"), **self._options)

    def _init_handles(self) -> None:
        """On a device this loads the code."""

    def _figure(self, name: str) -> int:
        if name not in self._build:
            raise NotImplementedError(f"it reads the {name} of {self.name}, which no compiler gave")
        return self._build[name]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def run(*args: Any, stream: int | None = None) -> None:
            names = list(inspect.signature(self._kernel.fn).parameters)
            # Triton 3.2 leaves the constants out. Later releases take them, and ignore them.
            if len(args) < len(names):
                names = [name for name in names if name not in self.constants]
            arguments = {**dict(zip(names, args, strict=True)), **self.constants}
            holding = dict(_assumptions(self._kernel, arguments))
            for assumption in (known for known in self._assumed if known not in holding):
                raise KernelFault(
                    f"{self.name} was compiled for a launch in which {assumption}, "
                    "and is used for one in which that is not so"
                )
            if stream is not None and stream not in self._streams.live:
                raise TypeError(f"stream must be the handle of a stream, not {stream!r}")
            with self._streams.on(None if stream is None else self._streams.live[stream]):
                self._kernel.run(grid=grid, warmup=False, **arguments, **self._options)

        return run


def _assumptions(kernel: Any, arguments: Mapping[str, Any]) -> Iterator[tuple[str, None]]:
    """What the JIT builds into the code, apart from the constants."""
    free = {*constexprs(kernel), *unspecialised(kernel)}
    unaligned = {*free, *unspecialised(kernel, "do_not_specialize_on_alignment")}
    for name, value in arguments.items():
        if is_tensor := isinstance(value, torch.Tensor):
            yield f"{name} is {value.dtype}", None
        elif type(value) is not int:
            continue
        elif value == 1 and name not in free:
            yield f"{name} is 1", None
        if name not in unaligned and (value.data_ptr() if is_tensor else value) % 16 == 0:
            yield f"{name} is divisible by 16", None


def _unmocked(argument: Any) -> Any:
    """`warmup` takes a dtype in a tensor's place."""
    return torch.empty(0, dtype=argument.dtype) if isinstance(argument, MockTensor) else argument


def _configuration(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    chosen = {name: arguments[name] for name in constexprs(kernel)} | dict(sorted(options.items()))
    return ", ".join(f"{name}={getattr(v, '__name__', v)}" for name, v in chosen.items())
