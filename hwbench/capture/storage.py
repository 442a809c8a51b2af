"""The files that hold buffers: raw bytes, NumPy's format and safetensors. Nothing is unpickled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from hwbench.capture.folders import file_in
from hwbench.core.dtypes import DTYPES, torch_dtype
from hwbench.core.errors import UsageError, describe, unknown

if TYPE_CHECKING:
    from torch import Tensor

_SAFETENSORS = ".safetensors"
_CONTAINERS = (".npz", ".pt", ".pth", ".pkl", ".pickle")


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. Creating one checks the file against it, and reads no values."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def at(cls, folder: Path, text: str, name: str, dtype: str, shape: tuple[int, ...]) -> "Stored":
        """`text` is FILE, or FILE.safetensors:KEY if the key is not the buffer's name."""
        stem, keyed, key = text.partition(f"{_SAFETENSORS}:")
        path = file_in(folder, stem + _SAFETENSORS if keyed else text)
        return cls(path, key or name, dtype, shape)

    def __post_init__(self) -> None:
        suffix = self.path.suffix.lower()
        with self._reading():
            if suffix in _CONTAINERS:
                raise UsageError("this format is not read: save it as .npy, .safetensors or .bin")
            if suffix == _SAFETENSORS:
                self._check_safetensors()
            elif suffix == ".npy":
                self._check_npy()
            else:
                self._check_size(self.path.stat().st_size)

    def load(self) -> "Tensor":
        import torch

        size = DTYPES[self.dtype].itemsize
        with self._reading():
            if self.path.suffix.lower() == _SAFETENSORS:
                with safe_open(self.path, "pt") as file:
                    return file.get_tensor(self.key).clone()
            if self.path.suffix.lower() == ".npy":
                array = np.load(self.path, allow_pickle=False)
                array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
            else:
                array = np.fromfile(self.path, f"<i{size}").astype(f"=i{size}", copy=False)
            words = torch.from_numpy(array.reshape(-1).view(f"i{size}"))
            if self.dtype == "bool" and (words & ~1).any():
                raise UsageError("it holds bytes other than 0 and 1: call it uint8, not bool")
            return words.view(torch_dtype(self.dtype)).view(self.shape)

    def _check_safetensors(self) -> None:
        with safe_open(self.path, "numpy") as file:
            if self.key not in (keys := file.keys()):
                raise unknown("tensor", self.key, keys[:20])
            found = file.get_slice(self.key)
            names = {dtype.in_safetensors: name for name, dtype in DTYPES.items()}
            self._check_header(names.get(found.get_dtype(), found.get_dtype()), found.get_shape())

    def _check_npy(self) -> None:
        with self.path.open("rb") as file:
            first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            header_bytes = file.tell()
        if dtype.hasobject:
            raise UsageError("it holds pickled objects, which are never loaded")
        as_bits = dtype.kind in "iuV" and dtype.itemsize == DTYPES[self.dtype].itemsize
        self._check_header(
            self.dtype if as_bits and not DTYPES[self.dtype].in_numpy else dtype.name, shape
        )
        self._check_size(self.path.stat().st_size - header_bytes)

    def _check_header(self, dtype: str, shape: Any) -> None:
        if (dtype, tuple(shape)) != (self.dtype, self.shape):
            raise UsageError(
                f"it holds {dtype} {list(shape)}, "
                f"but the manifest says {self.dtype} {list(self.shape)}"
            )

    def _check_size(self, found: int) -> None:
        needed = math.prod(self.shape) * DTYPES[self.dtype].itemsize
        if found != needed:
            raise UsageError(
                f"it has {found:,} bytes of data, "
                f"but {self.dtype} {list(self.shape)} takes {needed:,}"
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.path}: {error}") from None
        except OSError as error:
            raise UsageError(f"{self.path}: {error.strerror or error}") from None
        # NumPy hands a header to Python's parser, whose errors are of many kinds.
        except Exception as error:
            cause = f"not a whole {self.path.suffix} file ({describe(error)})"
            raise UsageError(f"{self.path}: {cause}") from None
