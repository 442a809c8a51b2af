"""How a quantised product is shared among blocks and warps, within a chip's shared memory."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from hwbench_cuda.kernels import formats
from hwbench_cuda.launch import Program, ceil_div
from hwbench_portable.quant_formats import FORMATS

MOST_COLUMNS = 8
# These mirror product.cuh, staging.cuh, slot.cuh and tiled.cuh.
_TILE_ROWS, _CHUNK_UNITS, _TARGETS_BYTES = 16, 2, 256
_PASSES = (1, 2, 4, 8)
# Twelve warps may have 168 registers each, which measured faster than eight or sixteen.
_WARPS, _PLAIN_WARPS = 12, 4
# A packed format is decoded where it lies, so a warp needs a second place for what is on its way.
# More warps or places measured slower: all the first chunks then arrive together, and late.
_PACKED_SLOTS, _PACKED_WARPS = 2, 8
# Its warps give up room until this few are left, rather than take a second pass over the weights.
_FEWEST_PACKED_WARPS = 6


@dataclass(frozen=True)
class Product:
    format: str
    rows: int
    k: int
    columns: int
    alignment: int
    """What the units start on: from `alignment_of`, or for a stream `unit_alignment`."""
    matrices: int = 1
    """How many of this shape share the launch."""
    passes_at_once: bool = False
    """Whether passes share the GPU too, so that one finds another's weights in the L2."""


@dataclass(frozen=True)
class Plan:
    program: Program
    blocks: int
    """For each matrix and pass."""
    threads: int
    shared_bytes: int
    columns: int
    """In one pass."""
    sharing: tuple[int, int, int]
    """As in product.cuh."""


def alignment_of(format: str, *starts: int) -> int:
    """What every unit starts on, or in a packed format every chunk, given addresses and strides.

    It is rounded down to one that the kernel has a use for.
    """
    if FORMATS[format].packed:
        common, useful = gcd(_CHUNK_UNITS * formats.unit_bytes(format), *starts), (16, 4)
    else:
        common, useful = formats.unit_alignment(format, *starts), (16, 8)
    return next((n for n in useful if common % n == 0), formats.block_alignment(format))


@lru_cache(maxsize=4096)
def plan(
    program: Program, product: Product, per_column: bool, multiprocessors: int, shared_bytes: int
) -> Plan:
    """Both kernels get the same sharing, since that settles the order of the sum."""
    if product.rows >= 2**24:
        raise NotImplementedError("needs fewer than 2^24 rows")
    chunks = ceil_div(product.k, _CHUNK_UNITS * formats.UNIT_VALUES)
    packed = FORMATS[product.format].packed
    slots, most_warps = (_PACKED_SLOTS, _PACKED_WARPS) if packed else (1, _WARPS)
    slot_bytes = slots * _TILE_ROWS * _pitch(product.format)

    def needed(columns: int, copies: int, warps: int) -> int:
        tables = formats.table_bytes(product.format, copies)
        activations = chunks * _activation_bytes(product.format, columns)
        return tables + _TARGETS_BYTES + activations + warps * slot_bytes

    def warps_beside(columns: int) -> int:
        return min((shared_bytes - needed(columns, 1, 0)) // slot_bytes, most_warps)

    # Room goes to the warps first, then to the columns, and what is left to the codebook.
    if warps_beside(1) < 1:
        raise NotImplementedError(f"columns of {product.k} values do not fit in shared memory")
    fewest = min(warps_beside(1), _FEWEST_PACKED_WARPS if packed else most_warps)
    widths = (*_PASSES, 16) if packed and product.columns <= 16 else _PASSES
    fitting = [n for n in widths if warps_beside(n) >= fewest]
    columns = next((n for n in fitting if n >= product.columns), fitting[-1])
    warps = warps_beside(columns)
    copies = formats.codebook_copies(product.format, shared_bytes - needed(columns, 1, warps))

    sharers = product.matrices * (
        ceil_div(product.columns, columns) if product.passes_at_once else 1
    )
    all_tiles = ceil_div(product.rows, _TILE_ROWS)
    tiles = ceil_div(all_tiles, max(multiprocessors // sharers, 1))
    sharing = (tiles, *divmod(tiles * chunks, warps))
    if per_column:
        threads, used, tables = 32 * _PLAIN_WARPS, 0, formats.macros(product.format)
        blocks = ceil_div(product.rows * _CHUNK_UNITS, threads)
    else:
        threads, used = 32 * most_warps, needed(columns, copies, warps)
        blocks = ceil_div(all_tiles, tiles)
        tables = formats.macros(product.format, copies, formats.SIGN_COPIES)
    macros = {
        "PER_COLUMN": int(per_column),
        "THREADS": threads,
        "SLOTS": slots,
        "PITCH": _pitch(product.format),
        # The plain kernel has no use for these two, so one build serves all their values.
        "ALIGNMENT": 2 if per_column else product.alignment,
        "COLUMNS_A_PASS": MOST_COLUMNS if per_column else columns,
    }
    built = Program(program.entry, (*program.macros, *tables.items(), *macros.items()))
    return Plan(built, blocks, threads, used, macros["COLUMNS_A_PASS"], sharing)


def _activation_bytes(format: str, columns: int) -> int:
    """Of one chunk: for each group of columns, eight `Activations`."""
    width, fields = min(columns, 4), 2 if FORMATS[format].has_minimums else 1
    runs = _CHUNK_UNITS * width * 2 + (ceil_div(_CHUNK_UNITS * width * fields, 4) | 1)
    return columns // width * 8 * 16 * runs


def _pitch(format: str) -> int:
    """A skewed chunk, in an odd number of 16-byte runs so that rows start in different banks."""
    return 16 * (ceil_div(_CHUNK_UNITS * formats.unit_bytes(format) + 16, 16) | 1)
