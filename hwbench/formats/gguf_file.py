"""Finds the tensors in a GGUF file, and reads their bytes."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from hwbench.core.errors import UsageError, describe

MOST_ENTRIES = 100_000
_MOST_STRINGS = 10_000_000
_MOST_DIMENSIONS = 4
# The package's size for Q8_1 is wrong.
_BLOCKS = {int(kind): block for kind, block in GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
_NAMES = {int(kind): kind.name for kind in GGMLQuantizationType}


@dataclass(frozen=True)
class StoredTensor:
    """`matrices` of [rows, k], back to back. A layer's experts are stored as one such tensor."""

    path: Path
    name: str
    ggml_id: int
    matrices: int
    rows: int
    k: int
    offset: int

    @property
    def stored_bytes(self) -> int | None:
        """Unless the format is unknown."""
        if self.ggml_id not in _BLOCKS:
            return None
        values, size = _BLOCKS[self.ggml_id]
        return self.matrices * self.rows * (self.k // values) * size

    @property
    def format(self) -> str:
        return _NAMES.get(self.ggml_id, f"ggml type {self.ggml_id}")

    def require_bytes(self, count: int) -> None:
        if (missing := self.offset + count - stamp(self.path)[0]) > 0:
            raise UsageError(
                f"{self.path} is truncated: it ends {missing:,} bytes before {self.name} does"
            )

    def read(self, count: int) -> NDArray[np.uint8]:
        self.require_bytes(count)
        return np.fromfile(self.path, np.uint8, count, offset=self.offset)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    tensors: dict[str, StoredTensor]
    counts: dict[str, int]
    """The keys that hold an integer, without their architecture: `expert_count`, `split.count`."""

    def bytes_by_tensor(self) -> dict[str, int]:
        """A tensor of an unknown format is taken to reach the next."""
        ordered = sorted(self.tensors.values(), key=lambda tensor: tensor.offset)
        ends = [*(tensor.offset for tensor in ordered[1:]), stamp(self.path)[0]]
        return {
            tensor.name: max(end - tensor.offset, 0) if size is None else size
            for tensor, end in zip(ordered, ends, strict=False)
            for size in [tensor.stored_bytes]
        }


def parts_of(path: Path) -> list[Path]:
    """All the files of the model that this one belongs to, as llama.cpp names them."""
    count = read_gguf(path).counts.get("split.count", 1)
    if count <= 1:
        return [path]
    named = re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05d}(\.gguf)", path.name, re.IGNORECASE)
    if not named:
        raise UsageError(
            f"{path} is one of {count} parts, and the others are found by name: "
            f"the first must be called NAME-00001-of-{count:05d}.gguf"
        )
    parts = []
    for number in range(1, count + 1):
        parts.append(path.with_name(f"{named[1]}-{number:05d}-of-{count:05d}{named[2]}"))
        if not parts[-1].exists():
            raise UsageError(f"{path} is one of {count} parts, and {parts[-1].name} is missing")
    _require_one_model([read_gguf(part) for part in parts])
    return parts


def _require_one_model(parts: Sequence[GgufFile]) -> None:
    """Parts from two downloads or two splits would else pass for a smaller model."""
    for number, part in enumerate(parts, 1):
        if (stated := part.counts.get("split.no", number - 1) + 1) != number:
            raise UsageError(f"{part.path} is named as part {number}, but holds part {stated}")
    names = [name for part in parts for name in part.tensors]
    found = len(set(names))
    for part in parts:
        stated = part.counts.get("split.tensors.count", found)
        if not stated == found == len(names):
            raise UsageError(
                f"the parts of {parts[0].path} do not belong together: {part.path.name} says that "
                f"the model has {stated} tensors, and they hold {len(names)} with {found} names"
            )


def stamp(path: Path) -> tuple[int, int]:
    """The file's size, and when it was changed."""
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return status.st_size, status.st_mtime_ns


def read_gguf(path: Path) -> GgufFile:
    return _read_gguf(path, stamp(path))


@lru_cache(maxsize=64)
def _read_gguf(path: Path, _: tuple[int, int]) -> GgufFile:
    try:
        if not path.is_file():
            raise UsageError(f"{path} is not a file")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UsageError(f"{path} is not a GGUF file: it does not start with GGUF")
        header = _Header(path)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (EOFError, struct.error, OverflowError):
        raise UsageError(f"{path} is truncated: it ends within its header") from None
    except (ValueError, KeyError, RecursionError) as error:
        raise UsageError(
            f"{path} has a GGUF header that cannot be read ({describe(error)})"
        ) from None
    tensors = {}
    for field in header.described:
        dims, ggml_id, offset = (part.tolist() for part in field.parts[3:])
        if len(dims) > _MOST_DIMENSIONS or field.name in tensors:
            raise UsageError(f"{path}: {field.name} is there twice, or has over four dimensions")
        sizes: list[int] = [*dims, 1, 1]
        k, rows, *outer = sizes
        start = int(header.data_offset) + offset[0]
        tensor = StoredTensor(path, field.name, ggml_id[0], math.prod(outer), rows, k, start)
        tensor.require_bytes(tensor.stored_bytes or 0)
        tensors[field.name] = tensor
    counts = {
        key if key.startswith("split.") else key.partition(".")[2]: field.contents()
        for key, field in header.fields.items()
        if "INT" in field.types[0].name
    }
    return GgufFile(path, tensors, counts)


class _Header(GGUFReader):
    """The package's reader would refuse a whole file for one format that it does not know, read
    past the end of a short one, and take seconds over a vocabulary. These methods are private."""

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.described = fields

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian, and the blocks must be little-endian")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > MOST_ENTRIES:
            raise ValueError(f"it claims over {MOST_ENTRIES:,} tensors or keys")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if scalar := self.gguf_scalar_to_np.get(GGUFValueType(kind)):
            end += count * np.dtype(scalar).itemsize
        elif kind != GGUFValueType.STRING or count > _MOST_STRINGS:
            raise ValueError(f"an array holds arrays, or over {_MOST_STRINGS:,} strings")
        else:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]
