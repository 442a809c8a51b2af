"""A chip as data: what its Triton compiler allows, and how the portable kernels launch on it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from hwbench import KernelFault, Unavailable, UsageError

if TYPE_CHECKING:
    from hwbench_portable.compiler import Compiler

# torch's name and Triton's. "fp8" stands for all of that kind.
_DTYPES = {
    **{f"float{bits}": f"fp{bits}" for bits in (8, 16, 64)},
    "bfloat16": "bf16",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}


class MissingDtype(KernelFault):
    """A kernel uses a dtype that the chip does not have."""


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    per_core: int = 0
    """With TMA: how many persistent programs a core gets. 0 gives each tile a program."""
    stored_in_halves: bool = False
    """With TMA: a tile of c then needs half the shared memory on its way out."""


class ProductTile(NamedTuple):
    rows: int
    """Of activations."""
    columns: int
    """Of the result, which are rows of weights."""
    depth: int
    warps: int
    stages: int
    up_to: int = 0
    """The most rows that it is chosen for. The last tile of a list takes all that are left."""
    per_core: int = 2
    """A dense product's k is split while it has at most this many programs a core."""


class ProductTiles(NamedTuple):
    """All that tunes scaled_matmul, w4a16_matmul and moe. In FP8, `depth` must divide 128."""

    fp8: tuple[ProductTile, ...]
    w4a16: tuple[ProductTile, ...]
    experts: tuple[ProductTile, ...]
    fp8_experts: tuple[ProductTile, ...]
    """These two are chosen by the mean number of rows that an expert gets."""
    swapped_below: int = 0
    """With fewer rows in a tile, the weights are the left operand, which wgmma needs 64 rows of."""
    least_depth: int = 512
    """The least of k that is worth a program."""
    decoded_from: int | None = None
    """From this many rows, w4a16_matmul decodes its weights once, and then calls matmul."""

    @classmethod
    def alike(cls, *tiles: ProductTile) -> "ProductTiles":
        return cls(tiles, tiles, tiles, tiles)


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    depth: int = 128
    """The most of head_dim that one `tl.dot` sums over. Less needs fewer registers."""


class ShortAttention(NamedTuple):
    """The forward pass on short sequences, where starting a tile costs as much as its keys do."""

    tile: AttentionTile
    up_to: int
    """The longest sequence that it is for."""
    sequences: int = 1
    """How many take turns, so that all of their longest tiles start first."""
    one_loop: bool = False
    """Whether the masked keys share the others' loop, whose pipeline then fills only once."""


class PagedTiles(NamedTuple):
    """All that tunes paged_attention. A tile's `queries` count the heads of a group one by one.

    The tiles are for 16-bit heads of up to 128, and shrink for larger ones.
    """

    decode: AttentionTile
    prefill: AttentionTile
    most_decode_rows: int
    """A sequence with more queries than this gets prefill tiles, and its keys are not split."""
    programs_per_core: int
    """How many programs with a decode tile one core holds at once."""
    least_steps: int
    """The fewest tiles of keys that are worth a program."""
    indices: int = 256
    """How many lengths, or entries of a page table, a program looks through at once."""
    starting_steps: int = 1
    """What starting on a tile of queries costs, in tiles of keys. At least 1."""
    decode_registers: int | None = None
    """Triton's `maxnreg`, where the chip has it and `programs_per_core` would not fit without."""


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
    matmul_few_rows: tuple[MatmulTile, ...]
    """Widest first. They replace `matmul_tile` where one tile holds all of a's rows."""
    matmul_tma: tuple[MatmulTile, ...]
    """Largest first. They replace it where `copy_engine` is set and TMA can load the operands."""
    products: ProductTiles
    attention_forward: AttentionTile
    attention_dq: AttentionTile
    attention_dkv: AttentionTile
    """Each for 16-bit operands."""
    attention_small: AttentionTile
    """For all three with float32 or an odd width, where a tile goes through registers."""
    attention_short: ShortAttention | None
    """It replaces `attention_forward` on the sequences that it is for."""
    counted_ids: int
    """embedding's gradient sorts up to this many ids in one launch, by comparing every pair."""
    paged_attention: PagedTiles
    converts_e4m3: bool
    """Whether Triton can load and store float8_e4m3fn on the chip."""
    copy_engine: bool
    """Whether the chip has TMA, which loads a tile through a tensor descriptor."""
    narrowest_block: int
    """The chip pads a block's last axis to about this many elements, which takes room."""
    least_gathered: int
    """The fewest rows that the compiler can load at once through a block of indices."""
    counts_from_zero: bool
    """Whether the compiler needs a loop that works out its tile by division to start at 0."""
    missing_dtypes: tuple[str, ...]
    """The built-in kernels decline arguments of these."""


# For a backend that states none: they fit 64 KiB of shared memory, even on a chip with no matrix
# instructions, where `tl.dot` keeps its operands there in float32.
MODEST_LIMITS = Limits(
    programs=65535,
    cores=64,
    row_block=4096,
    lanes=32,
    matmul_tile=(64, 64, 32),
    matmul_stages=2,
    matmul_few_rows=(),
    matmul_tma=(),
    products=ProductTiles.alike(ProductTile(32, 64, 64, warps=4, stages=1)),
    attention_forward=AttentionTile(32, 32, warps=8, stages=1),
    attention_dq=AttentionTile(32, 32, warps=8, stages=1),
    attention_dkv=AttentionTile(32, 32, warps=8, stages=1),
    attention_small=AttentionTile(16, 16, warps=4, stages=1),
    attention_short=None,
    counted_ids=0,
    paged_attention=PagedTiles(
        decode=AttentionTile(16, 16, warps=4, stages=1),
        prefill=AttentionTile(32, 16, warps=8, stages=1),
        most_decode_rows=64,
        programs_per_core=1,
        least_steps=8,
        indices=64,
    ),
    converts_e4m3=False,
    copy_engine=False,
    narrowest_block=1,
    least_gathered=1,
    counts_from_zero=False,
    missing_dtypes=(),
)


@dataclass(frozen=True)
class Chip:
    """A target of the Triton simulator. docs/targets.md describes the fields."""

    name: str
    limits: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `Limits`. The rest are filled in from `MODEST_LIMITS`."""
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    max_programs: int | None = None
    """A limit on the product of the grid's sides."""
    missing_dtypes: tuple[str, ...] = ()
    """Given in torch's spelling or Triton's, and kept in Triton's."""
    dot_precisions: tuple[str, ...] = ("ieee",)
    """What `tl.dot` may do with float32 operands, default first."""
    compiler: "Compiler | None" = None
    """It is shown each launch before the simulator runs it."""
    device_type: str = "cuda"
    """What torch calls the device. This and the rest are what a launcher is told."""
    triton_target: tuple[str, int | str, int] | None = None
    """The backend, architecture and warp size of Triton's `GPUTarget`."""
    properties: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of torch's `get_device_properties`."""
    driver_properties: Mapping[str, Any] = field(default_factory=dict)
    """The items of Triton's."""
    torch_version: Mapping[str, str] = field(default_factory=dict)
    """Attributes of `torch.version`, such as `hip`."""
    has_threads: bool = True
    """Whether a block is spread over threads, which `can_reorder` and barriers are about."""

    def __post_init__(self) -> None:
        for key in self.limits.keys() - MODEST_LIMITS.keys():
            raise UsageError.unknown("limit", key, MODEST_LIMITS)
        for name in ("missing_dtypes", "dot_precisions"):
            if isinstance(given := getattr(self, name), str):
                raise UsageError(f"{name} must be a tuple of names: write ({given!r},)")
        if len(self.max_grid) != 3:
            raise UsageError(f"max_grid must have three sides, not {self.max_grid}")
        named = self.missing_dtypes or self.limits.get("missing_dtypes", ())
        for name in (name for name in named if triton_dtype(name) not in _DTYPES.values()):
            raise UsageError.unknown("dtype for a chip to lack", name, _DTYPES)
        missing = tuple(map(triton_dtype, named))
        object.__setattr__(self, "missing_dtypes", missing)
        limits = {**MODEST_LIMITS, **self.limits, "missing_dtypes": missing}
        object.__setattr__(self, "limits", limits)


def triton_dtype(dtype: object) -> str:
    """Triton's name for one of torch's dtypes, if a chip may lack it."""
    name = str(dtype).removeprefix("torch.").partition("_")[0]
    return _DTYPES.get(name, name)


def require_triton(compiled: bool = False) -> None:
    if find_spec("triton") is None:
        raise Unavailable("Triton is not installed: install hwbench-kernels[sim], or triton itself")
    try:
        import triton  # noqa: F401
    except Exception as error:
        raise Unavailable(f"Triton does not load: {' '.join(str(error).split())}") from None
    if compiled and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Unavailable("TRITON_INTERPRET is set, so Triton would not use the device: unset it")


def triton_version() -> Mapping[str, str]:
    """Nothing where Triton is absent or does not load: its kernels then say so themselves."""
    try:
        import triton
    except Exception:
        return {}
    return {"triton": triton.__version__}
