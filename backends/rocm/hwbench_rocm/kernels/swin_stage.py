import numpy as np
from torch import Tensor

from hwbench_portable.swin_stage import prepare
from hwbench_rocm.programs import Argument, HipDevice, own_program

_WAVES = 4


def swin_stage(
    device: HipDevice, x: Tensor, colour: Tensor, shift: tuple[int, int], **weights: Tensor
) -> tuple[Tensor, ...]:
    stage = prepare(device, x, colour, shift, weights)
    arguments: list[Argument] = [*stage.inputs, *stage.outputs, *map(np.int32, stage.geometry)]
    threads = _WAVES * device.target.lanes
    device.launch(own_program("swin_stage"), [stage.windows], [threads], arguments)
    return stage.outputs
