"""A kernel of your own, to check on any machine:

hwbench run --backend npu --mode sim --kernel examples/my_softmax.py:softmax
hwbench run --backend npu --mode sim --kernel examples/my_softmax.py:leaky_softmax
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(
    x: tl.tensor, y: tl.tensor, cols: tl.tensor, PADDING: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * cols
    at = tl.arange(0, BLOCK)
    logits = tl.load(x + start + at, mask=at < cols, other=PADDING).to(tl.float32)
    powers = tl.exp(logits - tl.max(logits))
    tl.store(y + start + at, powers / tl.sum(powers), mask=at < cols)


def _launch(x: Tensor, y: Tensor, padding: float) -> None:
    rows, cols = x.shape
    # Ascend's grid ends at 65,535 programs.
    if not x.is_contiguous() or cols > 16384 or rows > 65535:
        raise NotImplementedError("needs up to 65535 contiguous rows of at most 16384")
    _kernel[(rows,)](x, y, cols, padding, triton.next_power_of_2(cols))


def softmax(x: Tensor, y: Tensor) -> None:
    """It names the output `y`, so it receives that allocated and fills it."""
    _launch(x, y, padding=float("-inf"))


def leaky_softmax(x: Tensor, y: Tensor) -> None:
    """Wrong unless the width is a power of two: the padding joins the sum."""
    _launch(x, y, padding=0.0)
