"""Launching a kernel that has one block for each row."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from hwbench_portable.operands import vector_width
from hwbench_rocm.programs import ELEMENT_TYPES, HipDevice, own_program
from hwbench_rocm.targets import MOST_THREADS_A_SIDE

_THREADS = 256


def launch_on_rows(
    device: HipDevice,
    op: str,
    tensors: Sequence[Tensor | None],
    strides: Sequence[int],
    scalars: Sequence[float],
) -> None:
    """The last tensor is an output. The kernel gets its width after the strides."""
    output = tensors[-1]
    assert output is not None
    rows, cols = output.shape
    if rows > (most := MOST_THREADS_A_SIDE // _THREADS):
        raise NotImplementedError(f"needs at most {most} rows")
    element, vector = ELEMENT_TYPES[output.dtype], vector_width(cols, tensors)
    device.launch(
        own_program(op, ELEMENT=element, VECTOR=vector, THREADS=_THREADS),
        [rows],
        [_THREADS],
        [*tensors, *map(np.int64, [*strides, cols]), *map(np.float32, scalars)],
    )
