"""Cases whose first input is a tensor of a GGUF file: `op[gguf=model.gguf,tensor=NAME]`."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hwbench.core.case import Case, escaped, unescaped
from hwbench.core.errors import UsageError
from hwbench.core.op import Input, Op
from hwbench.core.parameters import make_case
from hwbench.formats.gguf_file import StoredTensor, tensors_in

_MOST_NAMED = 3


def file_of(parameters: Mapping[str, Any]) -> Path:
    return Path(unescaped(parameters["gguf"])).expanduser()


def stored_tensor(parameters: Mapping[str, Any]) -> StoredTensor:
    if not (parameters.get("gguf") and parameters.get("tensor")):
        raise UsageError("gguf and tensor go together: gguf=FILE,tensor=NAME")
    path, name = file_of(parameters), unescaped(parameters["tensor"])
    tensors = tensors_in(path)
    if name not in tensors:
        nearest = difflib.get_close_matches(name, list(tensors), n=_MOST_NAMED, cutoff=0)
        raise UsageError(f"{path} has no tensor {name!r}. Nearest: {', '.join(nearest) or 'none'}")
    return tensors[name]


def settled(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, with those that the tensor settles. A case may take fewer of its rows."""
    tensor = stored_tensor(given)
    try:
        own = _parameters_for(op, tensor)
    except NotImplementedError as reason:
        raise UsageError(f"{tensor.path}: {tensor.name} is {tensor.format}: {reason}") from None
    for name, value in own.items():
        asked, is_rows = given.get(name, value), name == next(iter(op.sizes))
        if asked > value if is_rows else asked != value:
            raise UsageError(f"{tensor.path}: {tensor.name} has {name}={value}, not {asked}")
    return {**own, **given}


def _parameters_for(op: Op, tensor: StoredTensor) -> Mapping[str, Any]:
    """Raises `NotImplementedError` if the op cannot take it, and `UsageError` if it is cut."""
    assert op.from_gguf
    own = op.from_gguf(tensor.ggml_id, tensor.rows, tensor.k)
    if not tensor.matrices * tensor.rows * tensor.k:
        raise NotImplementedError("it is empty")
    try:
        case = make_case(op, own)
    except UsageError as error:
        raise NotImplementedError(str(error)) from None
    first = next(spec for spec in op.arguments(case).values() if isinstance(spec, Input))
    tensor.require_bytes(tensor.matrices * first.numel)
    return own


def cases_in(file: str, ops: Sequence[Op]) -> tuple[list[Case], list[str]]:
    """A case for each op on each distinct shape and format, and notes that name what is left."""
    path = Path(file).expanduser()
    cases: dict[tuple[str, int, int, int], Case] = {}
    left: dict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor in tensors_in(path).values():
        reasons = []
        for op in ops:
            try:
                _parameters_for(op, tensor)
            except NotImplementedError as reason:
                reasons.append(str(reason))
                continue
            if (key := (op.name, tensor.ggml_id, tensor.rows, tensor.k)) not in cases:
                named = {"gguf": escaped(file), "tensor": escaped(tensor.name)}
                cases[key] = make_case(op, settled(op, named))
        if len(reasons) == len(ops):
            left[f"{tensor.format} {tensor.rows}×{tensor.k}", reasons[0]].append(tensor.name)
    notes = [f"not checked: {kind} ({_some(names)}): {why}" for (kind, why), names in left.items()]
    if not cases:
        notes.insert(0, f"{path} holds no tensor that can be checked")
    return list(cases.values()), notes


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
