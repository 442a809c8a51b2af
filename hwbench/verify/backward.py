"""A forward kernel and then its backward kernel, on any device, with no autograd between them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from hwbench.core.backward import Backward
from hwbench.core.errors import Declined, KernelFault
from hwbench.core.lists import flattened, regrouped, substituted, whole_name
from hwbench.core.op import gradient_of
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import named_results


class BackwardPass:
    def __init__(self, problem: Problem, backward: Backward) -> None:
        self.problem, self._backward = problem, backward
        gradients = [gradient_of(name) for name in problem.differentiated]
        if problem.inputs.keys() & gradients:
            raise Declined(
                "a backward kernel cannot tell the two gradients of an input that changes"
            )
        self.filled = [name for name in gradients if whole_name(name) in backward.names]
        """The gradients that it receives allocated."""
        self._incoming = [n for n in map(gradient_of, problem.outputs) if n in problem.inputs]
        self._to_return = regrouped(
            {n: problem.judged[n] for n in gradients if n not in self.filled}
        )
        self._arguments: Mapping[str, Any] = {}
        self._sent: Mapping[str, Any] = {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._arguments = regrouped(
            {name: tensors[name] for name in (*self._incoming, *self.filled)}
        )
        self._sent = self.problem.device._send(self._arguments)

    def forward(
        self, kernel: Callable[..., Any], sent: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """What the kernel returned, and all that its backward kernel may take from this call."""
        state = self._backward.fresh_state()
        returned = kernel(**sent, **state)
        listed = self.problem.listed_outputs
        new = {name: spec for name, spec in listed.items() if name not in sent}
        outputs = substituted(new, _named(new, returned, "returned"))
        return returned, {**sent, **outputs, **state}

    def call(self, from_forward: Mapping[str, Any]) -> Any:
        return self._backward({**from_forward, **self._sent})

    def gradients(self, returned: Any) -> dict[str, Any]:
        returned = self.problem.device._fetch(
            self._arguments, self._sent, returned if self._to_return else None
        )
        tensors = flattened(self._arguments)
        found = _named(self._to_return, returned, "its backward kernel returned")
        return {**{name: tensors[name] for name in self.filled}, **found}


def _named(specs: Mapping[str, Any], returned: Any, who: str) -> dict[str, Any]:
    try:
        return named_results(specs, returned) if specs else {}
    except ValueError as what:
        raise KernelFault(f"{who} {what}, expected {', '.join(specs)}") from None
