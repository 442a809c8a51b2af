"""Top-p over a long row by rejection sampling, which never finds the cutoff.

A token is drawn from the whole row, and is kept if the mass ahead of it is under top_p. Otherwise
the next is drawn from the tokens ahead of it. Those include the whole kept set, so whichever is
kept has the right distribution. It takes about 1 + ln(1 / top_p) draws. The first is weighed by a
program for each chunk of the row, and the later ones by one program.

Each chunk has a peak, its largest logit, and its masses are relative to that.
"""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.rows import load_logits, row_of
from hwbench_portable.triton_kernels.sample.choosing import drawn

# triton-ascend 3.2 crashes on `while`. The redraws are at worst Poisson with a mean of ln(vocab),
# so under one row in 10^20 would need more at a vocabulary of 262,144.
_MOST_DRAWS = tl.constexpr(64)


@triton.jit
def _fresh(uniform: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Another uniform number for each draw, by hashing."""
    bits = (uniform * 16777216.0).to(tl.int32) + tl.cast(turn, tl.int32) * 0x3C6EF35F
    for _ in tl.static_range(3):
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x2C1B3C6D
    return ((bits >> 8) & 0xFFFFFF).to(tl.float32) * (1.0 / 16777216.0)


@triton.jit
def _weighed(
    logits: tl.tensor,
    columns: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    bar: tl.tensor,
    token: tl.tensor,
) -> tl.tensor:
    """The weights of those ahead of `token`, whose logit is `bar`."""
    x = load_logits(logits, columns, vocab)
    ahead = (x > bar) | ((x == bar) & (columns < token))
    return tl.where(ahead, tl.exp((x - peak) * scale), 0.0)


@triton.jit
def _by_chunk(
    peaks: tl.tensor, masses: tl.tensor, chunks: tl.tensor, scale: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tensor:
    """What brings each chunk's masses to the row's scale, and those masses."""
    chunk = tl.arange(0, CHUNKS)[None, :]
    peak = load_logits(peaks, chunk, chunks)
    factors = tl.exp((peak - tl.max(peak)) * scale)
    return factors, factors * tl.load(masses + chunk, mask=chunk < chunks, other=0.0)


@triton.jit
def _drawn_ahead(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    bar: tl.tensor,
    token: tl.tensor,
    uniform: tl.tensor,
    turn: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A chunk by its mass ahead of `token`, then a token from that."""
    chunks = tl.arange(0, masses.shape[1])[None, :]
    chunk = tl.max(drawn(masses, chunks, _fresh(uniform, 2 * turn)), 0)
    columns = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = _weighed(logits, columns, vocab, scale, tl.load(peaks + chunk), bar, token)
    return tl.max(drawn(weights, columns, _fresh(uniform, 2 * turn + 1)), 0)


@triton.jit
def _masses_ahead(
    logits: tl.tensor,
    peaks: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    token: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    masses, bar = tl.zeros((1, CHUNKS), tl.float32), tl.load(logits + token).to(tl.float32)
    for chunk in range(tl.cdiv(vocab, BLOCK)):
        columns = chunk * BLOCK + tl.arange(0, BLOCK)
        mass = tl.sum(_weighed(logits, columns, vocab, scale, tl.load(peaks + chunk), bar, token))
        masses = tl.where(tl.arange(0, CHUNKS)[None, :] == chunk, mass, masses)
    return masses


@triton.jit(do_not_specialize=["pieces"])
def weigh_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    pieces: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each chunk's peak and mass; or, given `tokens`, its mass ahead of its row's token."""
    chunks = tl.cdiv(vocab, BLOCK)
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        start = row_of(logits, piece // chunks, stride)
        columns = piece % chunks * BLOCK + tl.arange(0, BLOCK)
        if tokens is None:
            x = load_logits(start, columns, vocab)
            # The lowest finite float32: a chunk of -inf would give inf - inf.
            peak = tl.maximum(tl.max(x), -3.4028234663852886e38)
            tl.store(peaks + piece, peak)
            weights = tl.exp((x - peak) * scale)
        else:
            token = tl.load(tokens + piece // chunks).to(tl.int32)
            bar = tl.load(start + token).to(tl.float32)
            weights = _weighed(start, columns, vocab, scale, tl.load(peaks + piece), bar, token)
        tl.store(masses + piece, tl.sum(weights))


@triton.jit(do_not_specialize=["rows"])
def draw_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    ahead: tl.tensor,
    uniform: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first draw; or, given the masses `ahead` of that, as many more as it takes."""
    chunks = tl.cdiv(vocab, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start, row_peaks = row_of(logits, row, stride), row_of(peaks, row, chunks)
        factors, whole = _by_chunk(row_peaks, row_of(masses, row, chunks), chunks, scale, CHUNKS)
        seed = tl.load(uniform + row + tl.arange(0, 1)).to(tl.float32)
        if ahead is None:
            token = _drawn_ahead(
                start, row_peaks, whole, vocab, scale, float("-inf"), 0, seed, 0, BLOCK
            )
        else:
            token = tl.load(tokens + row).to(tl.int32)
            _, left = _by_chunk(row_peaks, row_of(ahead, row, chunks), chunks, scale, CHUNKS)
            # Above 0, so that the likeliest token ends the loop. So does NaN.
            limit, mass = tl.maximum(top_p * tl.sum(whole), 1e-37), tl.sum(left)
            for turn in range(1, _MOST_DRAWS):
                if mass >= limit:
                    bar = tl.load(start + token).to(tl.float32)
                    token = _drawn_ahead(
                        start, row_peaks, left, vocab, scale, bar, token, seed, turn, BLOCK
                    )
                    left = factors * _masses_ahead(
                        start, row_peaks, vocab, scale, token, CHUNKS, BLOCK
                    )
                    mass = tl.sum(left)
        tl.store(tokens + row, token)
