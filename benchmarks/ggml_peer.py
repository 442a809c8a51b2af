"""ggml's CUDA backend, driven through ctypes from a build that the user supplies."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

_F32, _I32 = 0, 26
# The package does not know Q2_0.
_TYPES = {kind.name: int(kind) for kind in GGMLQuantizationType} | {"Q2_0": 42}
_HOLDS_WEIGHTS = 1
_CONTEXT_BYTES = 1 << 22


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _ContextOptions),
    "free": (None, c_void_p),
    "commit": (ctypes.c_char_p,),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
    "type_size": (c_size_t, c_int),
    "blck_size": (c_int64, c_int),
    "nbytes": (c_size_t, c_void_p),
    "mul_mat": (c_void_p,) * 4,
    "mul_mat_id": (c_void_p,) * 5,
    "swiglu_split": (c_void_p,) * 4,
    "new_graph": (c_void_p,) * 2,
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cuda_init": (c_void_p, c_int),
    "backend_alloc_ctx_tensors": (c_void_p,) * 3,
    "backend_buffer_set_usage": (None, c_void_p, c_int),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Ggml:
    """Functions are attributes, without their `ggml_`."""

    def __init__(self, folder: Path, device_index: int) -> None:
        # The CUDA library links to the base one, so both are searched through it.
        library = ctypes.CDLL(str((folder / "libggml-cuda.so").resolve()))
        self._functions = {name: getattr(library, f"ggml_{name}") for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.restype, *arguments = _SIGNATURES[name]
            function.argtypes = arguments
        self.backend = self.backend_cuda_init(device_index)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._functions[name]


class Graph:
    """Computations on one copy of the weights. Each is run by its index."""

    def __init__(self, ggml: Ggml) -> None:
        self._ggml = ggml
        # As in a model, the weights have a buffer of their own.
        self._weights, self._rest = (
            ggml.init(_ContextOptions(_CONTEXT_BYTES, None, True)) for _ in range(2)
        )
        self._given: dict[int, Tensor] = {}

    @classmethod
    def matvecs(cls, ggml: Ggml, weights: Tensor, format: str, xs: Iterable[Tensor]) -> "Graph":
        """Each x is float32 [cols, k], and its result [cols, rows]."""
        self = cls(ggml)
        matrix = self._matrices(weights[None], format)
        return self._finish([ggml.mul_mat(self._rest, matrix, self._plain(x[None])) for x in xs])

    @classmethod
    def experts(cls, ggml: Ggml, stacks: Sequence[tuple[Tensor, str]], x: Tensor) -> "Graph":
        """Every token through every expert, as llama.cpp builds it: [tokens, experts, hidden].

        `stacks` has gate, up and down, each as [experts, rows, row bytes] with its format.
        """
        self = cls(ggml)
        gate, up, down = (self._matrices(*stack) for stack in stacks)
        chosen = torch.arange(len(stacks[0][0]), dtype=torch.int32).expand(1, len(x), -1)
        ids, tokens = self._plain(chosen), self._plain(x[:, None])
        both = (ggml.mul_mat_id(self._rest, stack, tokens, ids) for stack in (gate, up))
        middle = ggml.swiglu_split(self._rest, *both)
        return self._finish([ggml.mul_mat_id(self._rest, down, middle, ids)])

    def run(self, index: int = 0) -> None:
        if status := self._ggml.backend_graph_compute(self._ggml.backend, self._graphs[index]):
            raise RuntimeError(f"ggml failed with status {status}")

    def result(self, index: int = 0) -> Tensor:
        self.run(index)
        values = torch.empty(self._ggml.nbytes(self._results[index]) // 4)
        self._ggml.backend_tensor_get(self._results[index], values.data_ptr(), 0, values.nbytes)
        return values

    def close(self) -> None:
        for context, buffer in self._buffers.items():
            self._ggml.backend_buffer_free(buffer)
            self._ggml.free(context)

    def _matrices(self, stack: Tensor, format: str) -> int:
        kind = _TYPES[format]
        k = stack.shape[2] // self._ggml.type_size(kind) * self._ggml.blck_size(kind)
        return self._holding(stack, self._weights, kind, k)

    def _plain(self, values: Tensor) -> int:
        kind = _F32 if values.is_floating_point() else _I32
        return self._holding(values, self._rest, kind, values.shape[2])

    def _holding(self, values: Tensor, context: int, kind: int, width: int) -> int:
        tensor: int = self._ggml.new_tensor_3d(context, kind, width, values.shape[1], len(values))
        self._given[tensor] = values.cpu().contiguous()
        return tensor

    def _finish(self, results: list[int]) -> "Graph":
        ggml, self._results = self._ggml, results
        self._graphs = [ggml.new_graph(self._rest) for _ in results]
        for graph, result in zip(self._graphs, results, strict=True):
            ggml.build_forward_expand(graph, result)
        self._buffers = {
            context: ggml.backend_alloc_ctx_tensors(context, ggml.backend)
            for context in (self._weights, self._rest)
        }
        ggml.backend_buffer_set_usage(self._buffers[self._weights], _HOLDS_WEIGHTS)
        while self._given:
            tensor, values = self._given.popitem()
            ggml.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)
        return self
