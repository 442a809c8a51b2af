"""The text files of a dump: lines of numbers, as any language prints them."""

import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import torch
from torch import Tensor

from hwbench import UsageError

_BATCH_BYTES = 1 << 20
_SHAPE = re.compile(r"#\s*shape\b(.*)", re.IGNORECASE)
# Each starts with a literal, which lets a whole batch of lines be searched quickly.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("−", "-"),
        ("∞", "inf"),
        # C runtimes print a NaN's payload, and Microsoft's has spellings of its own.
        (r"nan\(\w*\)", "nan"),
        (r"1\.#(ind|qnan|snan)0*", "nan"),
        (r"1\.#inf0*", "inf"),
        (r"#.*", ""),
        # Julia's 1.5f-3, Fortran's 1.5d-3 and C's 1.5f.
        (r"f(?<=[\d.]f)(?=[-+]?\d)", "e"),
        (r"d(?<=[\d.]d)(?=[-+]?\d)", "e"),
        (r"f(?<=[\d.]f)\b", ""),
    )
]
# One such number shows that a file's commas do not separate thousands.
_DECIMAL_COMMA = re.compile(
    r"^\s*(?![-+]?[1-9]\d{0,2},\d{3}\s*$)[-+]?\d+,\d+(e[-+]?\d+)?\s*$", re.M
)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Whatever goes wrong while the file is read is reported under its name."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: it is not UTF-8 text") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _respelt(text: str) -> str:
    text = text.lower()
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def number(text: str, decimal_comma: bool = False) -> float:
    spelling = _respelt(text).strip()
    try:
        if "0x" in spelling:
            return float.fromhex(text.partition("#")[0])
        if decimal_comma or _DECIMAL_COMMA.match(spelling):
            spelling = spelling.replace(",", ".")
        return float(spelling)
    except (ValueError, OverflowError):
        ambiguous = re.fullmatch(r"[-+]?\d+,\d{3}", spelling)
        cause = "is ambiguous: write a point, or no comma" if ambiguous else "is not one number"
        raise UsageError(f"{text.strip()[:40]!r} {cause}") from None


def declared_shape(path: Path) -> tuple[int, ...] | None:
    """From the `# shape a,b` line among the comments that open the file."""
    with opened(path) as file:
        for line in filter(None, map(str.strip, file)):
            if not line.startswith("#"):
                break
            if found := _SHAPE.fullmatch(line):
                return tuple(int(size) for size in re.findall(r"-?\b\d{1,18}", found[1]))
    return None


def read_numbers(path: Path, count: int, why: str) -> Tensor:
    """Exactly `count` numbers, one a line. Memory follows the file's size, not the count."""
    values, lines_read, decimal_comma = array("d"), 0, False
    with opened(path) as file:
        while lines := file.readlines(_BATCH_BYTES):
            try:
                values += array("d", map(float, lines))
            except ValueError:
                text = _respelt("".join(lines))
                decimal_comma = decimal_comma or ("," in text and bool(_DECIMAL_COMMA.search(text)))
                respelt = (text.replace(",", ".") if decimal_comma else text).split("\n")
                try:
                    values += array("d", map(float, filter(str.strip, respelt)))
                except ValueError:
                    values.extend(_one_by_one(lines, respelt, lines_read + 1, decimal_comma))
            lines_read += len(lines)
        if len(values) != count:
            raise UsageError(f"it holds {len(values):,} values, but {why} needs {count:,}")
    return torch.frombuffer(values, dtype=torch.float64)


def _one_by_one(lines: list[str], respelt: list[str], first: int, comma: bool) -> Iterator[float]:
    for at, (line, text) in enumerate(zip(lines, respelt, strict=False), first):
        try:
            if text.strip():
                yield float.fromhex(line.partition("#")[0]) if "0x" in text else number(line, comma)
        except (ValueError, OverflowError) as error:
            raise UsageError(f"line {at}: {error}") from None


def write_numbers(path: Path, values: Tensor, with_shape: bool) -> None:
    with path.open("x", encoding="utf-8") as file:
        if with_shape:
            file.write(f"# shape {','.join(map(str, values.shape))}\n")
        # Nine digits tell any two float32 numbers apart.
        form = "{:.9g}\n" if values.is_floating_point() else "{}\n"
        for part in values.flatten().split(_BATCH_BYTES):
            file.writelines(map(form.format, part.tolist()))
