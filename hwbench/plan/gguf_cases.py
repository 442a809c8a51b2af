"""Cases whose first input is a tensor of a GGUF file: `op[gguf=model.gguf,tensor=NAME]`."""

import difflib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from hwbench.core.case import Case, unescaped
from hwbench.core.dtypes import DTYPES
from hwbench.core.errors import UsageError
from hwbench.core.op import Input, Op
from hwbench.core.parameters import make_case
from hwbench.formats.gguf_file import StoredTensor, read_gguf

_MOST_NAMED = 3


def file_of(parameters: Mapping[str, Any]) -> Path:
    return Path(unescaped(parameters["gguf"])).expanduser()


def stored_tensor(parameters: Mapping[str, Any]) -> StoredTensor:
    if not (parameters.get("gguf") and parameters.get("tensor")):
        raise UsageError("gguf and tensor go together: gguf=FILE,tensor=NAME")
    path, name = file_of(parameters), unescaped(parameters["tensor"])
    tensors = read_gguf(path).tensors
    if name not in tensors:
        nearest = difflib.get_close_matches(name, list(tensors), n=_MOST_NAMED, cutoff=0)
        raise UsageError(f"{path} has no tensor {name!r}. Nearest: {', '.join(nearest) or 'none'}")
    return tensors[name]


def settled(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, with those that the tensor settles. A case may take fewer of its rows."""
    tensor = stored_tensor(given)
    try:
        own = parameters_for(op, tensor)
    except NotImplementedError as reason:
        raise UsageError(f"{tensor.path}: {tensor.name} is {tensor.format}: {reason}") from None
    rows = next(iter(op.sizes))
    for name, value in own.items():
        asked = given.get(name, value)
        if (asked > value if name == rows else asked != value) and _is_settled(op, tensor, name):
            raise UsageError(f"{tensor.path}: {tensor.name} has {name}={value}, not {asked}")
    return {**own, **given}


def parameters_for(op: Op, tensor: StoredTensor) -> Mapping[str, Any]:
    """Raises `NotImplementedError` if the op cannot take it, and `UsageError` if it is cut."""
    if not tensor.matrices * tensor.rows * tensor.k:
        raise NotImplementedError("it is empty")
    own, first = _as_input(op, tensor.ggml_id, tensor.rows, tensor.k)
    tensor.require_bytes(tensor.matrices * first.numel * DTYPES[first.dtype].itemsize)
    return own


@lru_cache(maxsize=1024)
def _as_input(op: Op, ggml_id: int, rows: int, k: int) -> tuple[Mapping[str, Any], Input]:
    assert op.from_gguf
    own = op.from_gguf(ggml_id, rows, k)
    try:
        return own, inputs_of(op, make_case(op, own))[0]
    except UsageError as error:
        raise NotImplementedError(str(error)) from None


@lru_cache(maxsize=1024)
def _is_settled(op: Op, tensor: StoredTensor, name: str) -> bool:
    """Not a size that leaves the tensor's shape alone, such as the columns of a product."""
    own, first = _as_input(op, tensor.ggml_id, tensor.rows, tensor.k)
    if name not in op.sizes:
        return True
    return inputs_of(op, make_case(op, {**own, name: 2 * own[name]}))[0].shape != first.shape


def inputs_of(op: Op, case: Case) -> list[Input]:
    return [spec for spec in op.arguments(case).values() if isinstance(spec, Input)]
