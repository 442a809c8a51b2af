"""How a quantised product is shared among blocks and warps, within a chip's shared memory."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from hwbench_cuda.kernels import formats
from hwbench_cuda.launch import Program

MOST_COLUMNS = 8
# These mirror product.cuh, staging.cuh, slot.cuh and tiled.cuh.
_TILE_ROWS, _CHUNK_UNITS, _TARGETS_BYTES = 16, 2, 128
# Of one chunk, by the columns in a pass.
_ACTIVATION_BYTES = {1: 640, 2: 1152, 4: 2432, 8: 4864}
# Twelve warps may have 168 registers each, which measured faster than eight or sixteen.
_WARPS, _PLAIN_WARPS = 12, 4
# One for each bank. Fewer than 16 of a codebook would cost more to make than they spare.
_SIGN_COPIES, _CODEBOOK_COPIES = 32, (32, 16)


@dataclass(frozen=True)
class Product:
    format: str
    rows: int
    k: int
    columns: int
    alignment: int
    """From `alignment_of`."""
    matrices: int = 1
    """How many of this shape share the launch."""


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
    """What every unit starts on, given addresses and strides. Only 8 and 16 are of use."""
    common = gcd(formats.unit_bytes(format), *starts, 16)
    return common if common >= 8 else 2


@lru_cache(maxsize=4096)
def plan(
    program: Program, product: Product, per_column: bool, multiprocessors: int, shared_bytes: int
) -> Plan:
    """Both kernels get the same sharing, since that settles the order of the sum."""
    if product.rows >= 2**24:
        raise NotImplementedError("needs fewer than 2^24 rows")
    chunks = _ceil(product.k, _CHUNK_UNITS * formats.UNIT_VALUES)
    own = formats.decoding(product.format)
    slot_bytes = _TILE_ROWS * _pitch(product.format)
    all_tiles = _ceil(product.rows, _TILE_ROWS)
    tiles = _ceil(all_tiles, max(multiprocessors // product.matrices, 1))

    def needed(columns: int, copies: int, warps: int) -> int:
        tables = 4 * (len(own.codebook) * copies + len(own.signs) * _SIGN_COPIES)
        activations = chunks * _ACTIVATION_BYTES[columns]
        return tables + _TARGETS_BYTES + activations + warps * slot_bytes

    # Room goes to the warps first, then to the columns, and what is left to the codebook.
    warps = min((shared_bytes - needed(1, 1, 0)) // slot_bytes, _WARPS)
    if warps < 1:
        raise NotImplementedError(f"columns of {product.k} values do not fit in shared memory")
    fitting = [n for n in _ACTIVATION_BYTES if needed(n, 1, warps) <= shared_bytes]
    columns = next((n for n in fitting if n >= product.columns), fitting[-1])
    useful = _CODEBOOK_COPIES if len(own.codebook) else ()
    copies = next((n for n in useful if needed(columns, n, warps) <= shared_bytes), 1)

    sharing = (tiles, *divmod(tiles * chunks, warps))
    if per_column:
        threads, used, tables = 32 * _PLAIN_WARPS, 0, formats.macros(product.format)
        blocks = _ceil(product.rows * _CHUNK_UNITS, threads)
    else:
        threads, used = 32 * _WARPS, needed(columns, copies, warps)
        blocks = _ceil(all_tiles, tiles)
        tables = formats.macros(product.format, copies, _SIGN_COPIES)
    macros = {
        "PER_COLUMN": int(per_column),
        "THREADS": threads,
        "PITCH": _pitch(product.format),
        # The plain kernel has no use for these two, so one build serves all their values.
        "ALIGNMENT": 2 if per_column else product.alignment,
        "COLUMNS_A_PASS": MOST_COLUMNS if per_column else columns,
    }
    built = Program(program.entry, (*program.macros, *tables.items(), *macros.items()))
    return Plan(built, blocks, threads, used, macros["COLUMNS_A_PASS"], sharing)


def _pitch(format: str) -> int:
    """A skewed chunk, in an odd number of 16-byte runs so that rows start in different banks."""
    return 16 * (_ceil(_CHUNK_UNITS * formats.unit_bytes(format) + 16, 16) | 1)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
