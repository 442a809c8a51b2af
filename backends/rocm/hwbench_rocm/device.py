"""An AMD device, with HIP kernels compiled by hipRTC and launched on torch's stream."""

from collections.abc import Sequence

import torch

from hwbench_portable.accelerator import TritonDevice
from hwbench_portable.parameters import parameter_checks, types_of
from hwbench_rocm import runtime
from hwbench_rocm.programs import Argument, HipDevice, HipProgram, Sides
from hwbench_rocm.targets import Target


class RocmDevice(TritonDevice, HipDevice):
    def __init__(self, index: int | None) -> None:
        # On ROCm, torch calls the device "cuda".
        super().__init__("cuda", index)
        self.target = Target(self.properties.gcnArchName.partition(":")[0])
        self.details = {**self.details, "hip": str(torch.version.hip), "target": self.target.name}
        self.limits = self.target.limits(self.properties.multi_processor_count)
        # torch reports only the L2.
        behind = self.target.infinity_cache_bytes(self.properties.total_memory)
        self.cache_bytes = max(self.cache_bytes, behind)
        self._functions: dict[HipProgram, runtime.Function] = {}
        self._checked: set[tuple[HipProgram, tuple[str, ...]]] = set()

    def require_compiler(self) -> None:
        runtime.library("hiprtc")

    def build(self, program: HipProgram) -> runtime.Function:
        if program not in self._functions:
            compiled = runtime.compile_program(program, self.target.name)
            with self.module.device(self.index):
                self._functions[program] = runtime.Function(*compiled)
        return self._functions[program]

    def require_parameters(self, program: HipProgram, arguments: Sequence[Argument]) -> None:
        if (program, types := types_of(arguments)) not in self._checked:
            checks = parameter_checks(program.entry, types)
            runtime.compile_program(program, self.target.name, checks)
            self._checked.add((program, types))

    def start(
        self,
        program: HipProgram,
        grid: Sides,
        block: Sides,
        arguments: Sequence[Argument],
        lds: int,
    ) -> None:
        stream = self.module.current_stream(self.index).cuda_stream
        with self.module.device(self.index):
            self.build(program).launch(grid, block, arguments, lds, stream)
