"""Counts the bytes in which a buffer differs from what was expected, and says where they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hwbench.capture.outcome import Difference
from hwbench.verify.buffers import UNWRITTEN, bits, repeated
from hwbench.verify.compare import _unravel, along_axes, places

Regions = Sequence[tuple[int, range]]


def blanked(tensor: Tensor, ignored: Regions) -> Tensor:
    """A dense copy, with zeros in what is left out."""
    words = bits(tensor).clone(memory_format=torch.contiguous_format)
    for axis, span in ignored:
        words.narrow(axis, span.start, len(span)).zero_()
    return words.view(tensor.dtype)


def compared_elements(shape: Sequence[int], ignored: Regions) -> int:
    count = 1
    for axis, size in enumerate(shape):
        end = 0
        for span in sorted((s for at, s in ignored if at == axis), key=lambda s: s.start):
            size -= max(0, span.stop - max(span.start, end))
            end = max(end, span.stop)
        count *= size
    return count


def difference(name: str, got: Tensor, expected: Tensor, ignored: Regions) -> Difference:
    got, expected = blanked(got.cpu(), ignored), blanked(expected.cpu(), ignored)
    size = got.element_size()
    compared = compared_elements(got.shape, ignored) * size
    left_out = got.numel() * size - compared
    differs = got.reshape(-1).view(torch.uint8) != expected.reshape(-1).view(torch.uint8)
    if not differs.any():
        return Difference(name, compared, 0, left_out)

    offset = int(differs.byte().argmax())
    index = _unravel(offset // size, got.shape)
    wrong = bits(got) != bits(expected)
    pattern = places(along_axes(wrong))
    count = int(wrong.count_nonzero())
    unwritten = int((wrong & (bits(got) == repeated(UNWRITTEN, got.dtype))).count_nonzero())
    # One wrong byte in 256 looks like the poison by chance.
    if unwritten > (count // 2 if size == 1 else 0):
        pattern.append(f"{unwritten:,} never written")
    shown, wanted = (_spelled(tensor[tuple(index)]) for tensor in (got, expected))
    where = (
        f"in {count:,} of {compared // size:,} elements: {', '.join(pattern)}",
        f"the first is byte {offset:,}: {name}{index or ''} is {shown}, expected {wanted}",
    )
    return Difference(name, compared, int(differs.count_nonzero()), left_out, where)


def _spelled(element: Tensor) -> str:
    """With its bits, which tell apart zeros and NaNs that read alike."""
    size, value = element.element_size(), element.item()
    text = f"{value:.{17 if size == 8 else 8}g}" if isinstance(value, float) else str(value)
    return f"{text} (0x{int(bits(element)) % 256**size:0{2 * size}x})"
