"""`hwbench.record`: watches a model run, and writes the suite of the shapes that it used."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from hwbench.core.case import Case
from hwbench.core.errors import UsageError
from hwbench.core.files import replace_file, require_writable
from hwbench.core.op import Op
from hwbench.core.parameters import make_case, shown_parameters
from hwbench.plan.suite_file import VERSION
from hwbench.plugins.registry import registry

_RECORDED = re.compile(rb"\s*\Z|version: \d+\s+cases:\s+- \{op: .*calls: \d+\}")


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[Case] = Counter()
        self.left_out: Counter[str] = Counter()
        self._rules: dict[Any, list[tuple[Op, Callable[..., Any]]]] = {}
        for op in registry().ops.values():
            for source, rule in op.recorded_from.items():
                self._rules.setdefault(source, []).append((op, rule))
        self._ops_seen: dict[torch.nn.Module, set[str]] = {}
        """For each module that is running, the ops that were counted inside it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for op, rule in self._rules.get(func, ()):
            self._count(op, partial(rule, *args, **(kwargs or {})), result)
        return result

    def before_module(self, module: torch.nn.Module, inputs: Sequence[Any]) -> None:
        self._ops_seen[module] = set()

    def after_module(self, module: torch.nn.Module, inputs: Sequence[Any], result: Any) -> None:
        inside, name = self._ops_seen.pop(module, set()), type(module).__name__.lower()
        for source, rules in self._rules.items():
            if isinstance(source, str) and name.endswith(source.lower()):
                for op, rule in (pair for pair in rules if pair[0].name not in inside):
                    self._count(op, partial(rule, module, _first(result)), result)

    def _count(self, op: Op, rule: Callable[[], Any], result: Any) -> None:
        for seen in self._ops_seen.values():
            seen.add(op.name)
        try:
            output, found = _first(result), rule()
            for parameters in found if isinstance(found, list) else [found]:
                given = {"dtype": output.dtype, **parameters}
                if op.differentiable:
                    given["grad"] = output.requires_grad
                times = given.pop("calls", 1)
                self.calls[make_case(op, given)] += times
        except Exception as reason:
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


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


@contextmanager
def recording(path: Path) -> Iterator[None]:
    require_writable(path)
    if path.is_file() and not _RECORDED.match(path.read_bytes()):
        raise UsageError(f"{path} is not a recorded suite: delete it, or name another file")
    watcher = _Watcher()
    with (
        register_module_forward_pre_hook(watcher.before_module),
        register_module_forward_hook(watcher.after_module),
        watcher,
    ):
        yield
    if not watcher.calls:
        reasons = "".join(f"; left out {why}" for why in watcher.left_out)
        raise UsageError(f"nothing was recorded, so {path} was not written{reasons}")
    replace_file(path, watcher.suite())
