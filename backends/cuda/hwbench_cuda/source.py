"""A user's own .cu file, compiled by CuPy and launched on torch's memory and stream."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbench import UsageError
from hwbench_cuda.launch import cupy_stream
from hwbench_portable.parameters import parameter_checks, types_of

Argument = Tensor | np.generic | None


class EntryPoint:
    def __init__(self, path: Path, entry: str, device_index: int) -> None:
        self._path, self._entry, self._index = path, entry, device_index
        self._source = path.read_text("utf-8-sig", errors="replace")
        self._kernel = self._compiled(self._source, "does not compile")
        self._checked: set[tuple[str, ...]] = set()
        self._shared_bytes = 0

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> None:
        types = types_of(arguments)
        if types not in self._checked:
            checks = parameter_checks(self._entry, types)
            self._compiled(self._source + checks, "does not take these arguments")
            self._checked.add(types)
        packed = tuple(
            a if isinstance(a, np.generic) else np.uint64(0 if a is None else a.data_ptr())
            for a in arguments
        )
        with torch.cuda.device(self._index):
            if shared_bytes > self._shared_bytes:
                # A kernel has to ask for more than 48 KiB, its static share included.
                self._kernel.max_dynamic_shared_size_bytes = self._shared_bytes = shared_bytes
            stream = cupy_stream(torch.cuda.current_stream(self._index))
            self._kernel(tuple(grid), tuple(block), packed, shared_mem=shared_bytes, stream=stream)

    def _compiled(self, source: str, otherwise: str) -> Any:
        import cupy

        # CuPy's cache on disk would not notice a change to a header that the file includes.
        variable = "CUPY_CACHE_IN_MEMORY"
        before, os.environ[variable] = os.environ.get(variable, ""), "1"
        try:
            with torch.cuda.device(self._index):
                # As an expression, the entry may be a template's instance, or lack `extern "C"`.
                module = cupy.RawModule(
                    code=source,
                    options=("-std=c++17", f"-I{self._path.resolve().parent}"),
                    name_expressions=[self._entry],
                )
                return module.get_function(self._entry)
        except cupy.cuda.compiler.CompileException as error:
            log = str(error).strip()[:3000]
            raise UsageError(
                f"{self._path}:{self._entry} {otherwise}. NVRTC says:\n{log}"
            ) from None
        finally:
            os.environ[variable] = before
