"""`hwbench.record`: watches a model run, and writes the suite of the shapes that it used."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hwbench.case import Case, make_case, shown_parameters
from hwbench.errors import UsageError
from hwbench.op import Op
from hwbench.plugins import registry
from hwbench.results import replace_file, require_writable
from hwbench.suite_file import VERSION


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[Case] = Counter()
        self.left_out: Counter[str] = Counter()
        self._rules = {
            source: (op, rule)
            for op in registry().ops.values()
            for source, rule in op.recorded_from.items()
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._rules:
            op, rule = self._rules[func]
            self._count(op, lambda: rule(*args, **(kwargs or {})), result)
        return result

    def after_module(self, module: torch.nn.Module, inputs: Sequence[Any], result: Any) -> None:
        # torch's own modules call a function that is watched already.
        if type(module).forward.__module__.startswith("torch."):
            return
        for source, (op, rule) in self._rules.items():
            if isinstance(source, str) and type(module).__name__.lower().endswith(source.lower()):
                self._count(op, lambda rule=rule: rule(module, *inputs), result)  # type: ignore[misc]

    def _count(self, op: Op, parameters: Callable[[], Any], result: Any) -> None:
        try:
            given = {"dtype": result.dtype, **parameters()}
            if op.differentiable:
                given["grad"] = result.requires_grad
            times = given.pop("calls", 1)
            self.calls[make_case(op, given)] += times
        except (NotImplementedError, UsageError, TypeError, AttributeError) as reason:
            # A call that no case describes must not stop the user's model.
            self.left_out[f"{op.name}: {' '.join(str(reason).split())}"] += 1

    def suite(self) -> str:
        lines = [f"version: {VERSION}", "cases:"]
        for case, calls in self.calls.most_common():
            shown = shown_parameters(registry().op(case.op), case.parameters)
            pairs = ", ".join(f"{name}: {text}" for name, text in shown.items())
            lines.append(f"  - {{op: {case.op}, {pairs}, calls: {calls}}}")
        lines += [f"# Left out ({count}x) {why}" for why, count in self.left_out.items()]
        return "\n".join(lines) + "\n"


@contextmanager
def recording(path: Path) -> Iterator[None]:
    require_writable(path)
    watcher = _Watcher()
    with torch.nn.modules.module.register_module_forward_hook(watcher.after_module), watcher:
        yield
    if not watcher.calls:
        reasons = "".join(f"; left out {why}" for why in watcher.left_out)
        raise UsageError(f"nothing was recorded, so {path} was not written{reasons}")
    replace_file(path, watcher.suite())
