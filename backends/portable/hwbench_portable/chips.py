"""A chip as data: what its Triton compiler allows, and how the portable kernels launch on it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from hwbench import Unavailable

if TYPE_CHECKING:
    from hwbench_portable.compiler import Compiler


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    depth: int = 128
    """The most of head_dim that one `tl.dot` sums over. Less needs fewer registers."""


class Limits(TypedDict):
    programs: int
    """The largest grid to launch. Each program takes its share in a grid-stride loop."""
    cores: int
    """SMs, compute units or vector cores."""
    row_block: int
    """The most elements of a row that one program holds at a time."""
    lanes: int
    """Threads in a warp or wave."""
    matmul_tile: tuple[int, int, int]
    """m, n and k, for 16-bit operands."""
    matmul_stages: int
    attention_forward: AttentionTile
    attention_dq: AttentionTile
    attention_dkv: AttentionTile
    """Each for 16-bit operands."""
    copy_engine: bool
    """Whether the chip has TMA, which loads a tile through a tensor descriptor."""
    narrowest_block: int
    """The chip pads a block's last axis to about this many elements, which takes room."""
    least_gathered: int
    """The fewest rows that the compiler can load at once through a block of indices."""
    counts_from_zero: bool
    """Whether the compiler needs a loop that works out its tile by division to start at 0."""


# For a backend that states none: small enough for any chip that Triton supports.
MODEST_LIMITS = Limits(
    programs=65535,
    cores=64,
    row_block=4096,
    lanes=32,
    matmul_tile=(64, 64, 32),
    matmul_stages=2,
    attention_forward=AttentionTile(64, 64, warps=4, stages=1),
    attention_dq=AttentionTile(64, 32, warps=4, stages=1),
    attention_dkv=AttentionTile(32, 64, warps=4, stages=1),
    copy_engine=False,
    narrowest_block=1,
    least_gathered=1,
    counts_from_zero=False,
)


@dataclass(frozen=True)
class Chip:
    name: str
    limits: Limits
    max_grid: tuple[int, int, int]
    max_programs: int | None = None
    """A limit on the product of the grid's sides."""
    missing_dtypes: tuple[str, ...] = ()
    """In Triton's spelling. "fp8" stands for all of that kind."""
    dot_precisions: tuple[str, ...] = ("ieee",)
    """What `tl.dot` may do with float32 operands, default first."""
    compiler: "Compiler | None" = None
    """It is shown each launch before the interpreter runs it."""


def require_triton(compiled: bool = False) -> None:
    if find_spec("triton") is None:
        raise Unavailable("Triton is not installed: install hwbench-kernels[sim], or triton itself")
    if compiled and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Unavailable("TRITON_INTERPRET is set, so Triton would not use the device: unset it")


def triton_version() -> Mapping[str, str]:
    """Nothing where Triton is absent or does not load: its kernels then say so themselves."""
    try:
        import triton
    except Exception:
        return {}
    return {"triton": triton.__version__}
