from torch import Tensor

from hwbench_portable.operands import sum_lstm_operands
from hwbench_rocm.kernels.rows import launch_on_rows
from hwbench_rocm.programs import HipDevice


def sum_lstm(
    device: HipDevice,
    states: Tensor,
    z4: Tensor,
    prev_cell: Tensor,
    w_cell: Tensor | None,
    b_cell: Tensor | None,
    w_state: Tensor | None,
    b_state: Tensor | None,
    alpha: float,
    eps_cell: float,
    eps_state: float,
) -> tuple[Tensor, Tensor]:
    inputs, weights = sum_lstm_operands(
        device, states, z4, prev_cell, w_cell, b_cell, w_state, b_state
    )
    h, c = (prev_cell.new_empty(prev_cell.shape) for _ in "hc")
    strides = [tensor.stride(0) for tensor in inputs]
    scalars = [alpha, eps_cell, eps_state]
    launch_on_rows(device, "sum_lstm", [*inputs, *weights, h, c], strides, scalars)
    return h, c
