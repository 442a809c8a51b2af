"""A kernel that only reads, to find how fast a device can. torch's sum is slow on small sizes."""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device


@triton.jit
def _kernel(vector: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> None:
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = vector + tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(at)
        # The vector holds no negative number, but the compiler cannot know, so the load stays.
        tl.store(at, values, mask=values < 0)


def readers(device: Device) -> list[Callable[[Tensor], object]]:
    def read(vector: Tensor, block: int) -> None:
        block = min(block, len(vector))
        blocks = len(vector) // block
        _kernel[(min(blocks, device.limits["programs"]),)](vector, blocks, block, num_warps=8)

    return [partial(read, block=block) for block in (2048, 8192)]
