"""One case made concrete: its tensors, its input values, and what the outputs should be."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from hwbench.core.case import Case
from hwbench.core.device import Device
from hwbench.core.dtypes import torch_dtype
from hwbench.core.errors import Unavailable, UsageError
from hwbench.core.op import Op
from hwbench.core.phases import Phase, op_code
from hwbench.plan.user_ops.op import UserOp
from hwbench.verify.answers import Answers, Piece
from hwbench.verify.degenerate import empty_answers, where_undefined
from hwbench.verify.inputs import generate, seed_of
from hwbench.verify.tensors import CaseTensors, size_in_bytes

FIRST_TIMED_DRAW = 2
"""A kernel is checked on draws 0 and 1 of the input values. Each timed call has its own."""
_COPIES_HELD = 3
_KEPT_ELEMENTS = 1 << 21
# An accelerator also keeps answers that take under 1% of its free memory, at 24 bytes an element.
_FREE_BYTES_PER_KEPT_ELEMENT = 2400


def forget_timed_draws(by_draw: dict[int, Any]) -> None:
    for draw in [draw for draw in by_draw if draw >= FIRST_TIMED_DRAW]:
        del by_draw[draw]


class Problem(CaseTensors):
    def __init__(self, op: Op, case: Case, seed: int, device: Device) -> None:
        super().__init__(op, case)
        self.seed, self.device = seed, device
        self.answers = Answers(self, device.reference_device, device.arithmetic)
        self._values: dict[int, dict[str, Tensor]] = {}
        self._expected: dict[int, list[Piece]] = {}

    def bytes_needed(self) -> int:
        """An upper estimate for checking and timing one kernel, made without allocating."""
        buffers = sum(
            self.placement(name).length * torch_dtype(spec.dtype).itemsize
            for name, spec in {**self.outputs, **self.inputs}.items()
        )
        copies = _COPIES_HELD * size_in_bytes([*self.inputs.values(), *self.judged.values()])
        return buffers + copies + (0 if self.is_empty else self.answers.workspace_bytes())

    def values(self, draw: int) -> dict[str, Tensor]:
        if draw and self._is_large:
            self._values.pop(0, None)
        if draw not in self._values:
            for held in (self._values, self._expected):
                forget_timed_draws(held)
            key, device = f"{self.case.id}/{self.seed}/{draw}", self.device
            values = self._from_file(draw) if self.op.from_gguf and self.case["gguf"] else {}
            home, portable = device.reference_device, draw < FIRST_TIMED_DRAW
            with op_code(Phase.INPUTS, f"{self.op.name}'s input maker"):
                given = self._drawn_together(key, "cpu" if portable else home)
                for name, spec in self.inputs.items():
                    if name not in values:
                        made = generate(
                            spec, f"{key}/{name}", home, portable, given.pop(name, None)
                        )
                        values[name] = made.to(device.torch_device)
            self._values[draw] = values
        return self._values[draw]

    def _drawn_together(self, key: str, device: str) -> dict[str, Tensor]:
        if not isinstance(self.op, UserOp):
            return {}
        return self.op.draw(self.op.as_called(self.case), seed_of(key), device)

    def _from_file(self, draw: int) -> dict[str, Tensor]:
        # Each draw moves the rows on by one, so that an answer left from the last call is wrong.
        return {next(iter(self.inputs)): self._stored_matrix.roll(draw, 0)}

    @cached_property
    def _stored_matrix(self) -> Tensor:
        from hwbench.plan.gguf_cases import stored_tensor

        spec = next(iter(self.inputs.values()))
        try:
            data = stored_tensor(self.case.parameters).read(size_in_bytes([spec]))
        except UsageError as error:
            # It has changed since the run was planned, or this is another machine.
            raise Unavailable(str(error)) from None
        matrix = torch.from_numpy(data).view(torch_dtype(spec.dtype)).view(spec.shape)
        return matrix.to(self.device.torch_device)

    def expected(self, draw: int, got: Mapping[str, Tensor] | None = None) -> Iterable[Piece]:
        """Small answers are kept for the next kernel. Large ones never exist whole.

        Where several answers are right, it is the one nearest to `got`, a kernel's outputs.
        """
        if self.is_empty or self.special:
            return where_undefined(self, partial(self._pieces, draw, got), got or {})
        return self._pieces(draw, got)

    def _pieces(self, draw: int, got: Mapping[str, Tensor] | None) -> Iterable[Piece]:
        if self.is_empty:
            return empty_answers(self.answers, self.values(draw))
        if self.answers.are_many:
            return self.answers.pieces(self.values(draw), got)
        if self._is_large:
            return self.answers.pieces(self.values(draw))
        if draw not in self._expected:
            self._expected[draw] = list(self.answers.pieces(self.values(draw)))
        return self._expected[draw]

    @cached_property
    def _is_large(self) -> bool:
        elements = sum(spec.numel for spec in self.judged.values())
        return elements > _KEPT_ELEMENTS and (
            self.device.reference_device == "cpu"
            or elements * _FREE_BYTES_PER_KEPT_ELEMENT > self.device.free_bytes()
        )
