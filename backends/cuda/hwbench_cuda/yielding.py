"""The calls on which `backend.ops` takes Triton's kernel before the CUDA C++ one, as measured on
an H200. Arguments are not checked yet: whichever kernel comes first names what is wrong."""

from collections.abc import Callable, Sequence
from typing import Any

# The CUDA C++ dequantize starts sooner than Triton's and streams a little slower. With a codebook
# it takes 5 µs longer to start.
_MOST_DEQUANTIZED_BYTES = 1 << 20
_LONG_PROMPT, _LEAST_OUTPUTS = 1024, 1 << 21


def _dequantize(blocks: Any, format: Any) -> bool:
    from hwbench_portable.quant_formats import FORMATS

    is_packed = any(name == format and layout.packed for name, layout in FORMATS.items())
    return not is_packed or getattr(blocks, "nbytes", 0) > _MOST_DEQUANTIZED_BYTES


def _has_short_rows(logits: Any, more_than: int, most_vocab: int) -> bool:
    """CUDA C++ gives each row a block, where Triton takes several short ones together."""
    shape: Sequence[int] = getattr(logits, "shape", ())
    return len(shape) == 2 and shape[0] > more_than and shape[1] <= most_vocab


def _argmax(logits: Any) -> bool:
    return _has_short_rows(logits, more_than=512, most_vocab=1024)


def _sample(logits: Any, uniform: Any, temperature: Any, top_k: Any, top_p: Any) -> bool:
    if not all(isinstance(x, int | float) for x in (temperature, top_k, top_p)):
        return False
    if temperature == 0 or top_k == 1:
        return _argmax(logits)
    if top_k == 0 and top_p == 1:
        return _has_short_rows(logits, more_than=0, most_vocab=1024)
    return _has_short_rows(logits, more_than=2048, most_vocab=128)


def _w4a16_matmul(a: Any, codes: Any, scales: Any, format: Any) -> bool:
    """Triton decodes the weights once, where CUDA C++ does so for each tile of rows."""
    from hwbench_portable.product_operands import MOST_DECODED_BYTES

    m, n = (next(iter(getattr(x, "shape", ())), 0) for x in (a, codes))
    is_large = m >= _LONG_PROMPT and m * n >= _LEAST_OUTPUTS
    return is_large and getattr(codes, "nbytes", 0) <= MOST_DECODED_BYTES


YIELDS: dict[str, Callable[..., bool]] = {
    "dequantize": _dequantize,
    "argmax": _argmax,
    "sample": _sample,
    "w4a16_matmul": _w4a16_matmul,
}
