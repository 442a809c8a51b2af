from torch import Tensor

from hwbench_portable.operands import decline_gradients, dense_rows, matrix_shape, require
from hwbench_rocm.kernels.rows import launch_on_rows
from hwbench_rocm.programs import HipDevice


def rms_norm(device: HipDevice, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    shape = matrix_shape(x)
    require(device, (x, shape), (weight, shape[1:]))
    decline_gradients(x, weight)
    x, y = dense_rows(x), x.new_empty(shape)
    launch_on_rows(device, "rms_norm", [x, dense_rows(weight), y], [x.stride(0)], [eps])
    return y
