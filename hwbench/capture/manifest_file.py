"""Reads a manifest, and checks its parts against one another and against the files it names."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hwbench.capture.folders import MANIFEST, file_in
from hwbench.capture.manifest import Launch, Manifest, SavedBuffer
from hwbench.capture.manifest_schema import (
    MOST_IGNORED,
    BufferEntry,
    LaunchEntry,
    ManifestFile,
    SpanEntry,
    read_integer,
    read_scalar,
)
from hwbench.capture.storage import Stored
from hwbench.core.dtypes import DTYPES
from hwbench.core.errors import unknown
from hwbench.core.lists import whole_name
from hwbench.core.op import Op
from hwbench.core.parameters import MAX_SIZE, read_choice
from hwbench.core.settings import Tolerance
from hwbench.formats.yaml_file import (
    Placed,
    PlacedError,
    Scalar,
    YamlMap,
    YamlModel,
    at,
    read_yaml,
    single,
)
from hwbench.plan.cases import op_named_in, parse_case
from hwbench.plan.user_ops.origins import Origin
from hwbench.plugins.registry import registry

OwnOp = Callable[[str], tuple[Op, Origin | None]]
_COMPARING_KEYS = ("ignore", "rtol", "atol")
_NOT_FOR = {"input": ("expected", *_COMPARING_KEYS), "output": ("file",), "inplace": ()}
_SCALAR_TYPES = [name for name, dtype in DTYPES.items() if dtype.in_numpy]
_NAME = re.compile(r"[^\W\d]\w*(\[(0|[1-9]\d{0,3})\])?")


def read_manifest(folder: Path, own_op: OwnOp | None = None) -> Manifest:
    """`own_op` finds a user's op by its name. A manifest never makes hwbench load one."""
    path = file_in(folder, MANIFEST)
    top = read_yaml(path, ManifestFile, "manifest")
    buffers = {str(name): _buffer(name, own, path.parent) for name, own in top.buffers.items()}
    _check_names(top)
    if not any(buffer.expected for buffer in buffers.values()):
        raise PlacedError(top.given, "there is nothing to compare: no buffer has `expected:`")
    scalars = {str(name): value for name, value in top.scalars.items()}
    manifest = Manifest(
        path=path,
        buffers=buffers,
        scalars=scalars,
        launch=_launch(top.launch, buffers, scalars) if top.launch else None,
        tolerance=Tolerance.given(top.rtol, top.atol),
        kernel=top.kernel and str(top.kernel),
    )
    if top.case:
        return _with_case(manifest, top, top.case, own_op)
    _refuse(top, ["seed", "draw", "defined_by"], "needs `case:`")
    if not top.op:
        return manifest
    with at(top.op):
        return replace(manifest, op=registry().op(top.op).name)


def _with_case(
    manifest: Manifest, top: ManifestFile, text: Scalar, own_op: OwnOp | None
) -> Manifest:
    settled = "does not go with `case:`, which settles it"
    _refuse(top, ["op", "scalars"], settled)
    for buffer in top.buffers.values():
        _refuse(buffer, _COMPARING_KEYS, settled)
    if re.search(r"\bgguf\s*=", text):
        raise PlacedError(text, "a capture's case cannot name a file: leave out gguf")
    if top.defined_by and not own_op:
        why = "Source code runs only when you name it"
        raise PlacedError(top.defined_by, f"its op is your own. {why}: add {top.defined_by}")
    with at(text):
        name = op_named_in(text)
        op, origin = own_op(name) if top.defined_by and own_op else (None, None)
        case = parse_case(text, None, {name: op}.__getitem__ if op else None)
    return replace(manifest, op=case.op, origin=origin, case=case, seed=top.seed, draw=top.draw)


def _check_names(top: ManifestFile) -> None:
    roles = {str(name): buffer.role for name, buffer in top.buffers.items()}
    for name in top.buffers:
        if (listed := whole_name(name)) == name:
            continue
        index = int(name[len(listed) + 1 : -1])
        before = f"{listed}[{index - 1}]" if index else name
        if listed in roles or before not in roles:
            raise PlacedError(name, f"name a list's buffers {listed}[0], {listed}[1] and so on")
        if roles[name] != roles[before]:
            raise PlacedError(name, f"the buffers of the list {listed} must have one role")
    taken = set(map(whole_name, roles))
    for name in top.scalars:
        if name in taken or not name.isidentifier():
            raise PlacedError(name, f"{name!r} is a buffer's name, or cannot be a parameter's")


def _buffer(name: Scalar, entry: BufferEntry, folder: Path) -> SavedBuffer:
    role, shape = entry.role, tuple(entry.shape)
    if not _NAME.fullmatch(name):
        raise PlacedError(name, f"name a buffer as a parameter would be, not {name!r}")
    if math.prod(shape) > MAX_SIZE:
        raise PlacedError(name, f"{name} has more than 2^40 elements")
    why = f"is not for an {role}: one that is read and also written has `role: inplace`"
    _refuse(entry, _NOT_FOR[role], why)

    def stored(key: str, text: Scalar | None) -> Stored:
        if text is None:
            raise PlacedError(name, f"the {role} {name} needs `{key}:`")
        with at(text):
            return Stored.at(folder, str(text), str(name), entry.dtype, shape)

    compared = role != "input" and entry.ignore != "all"
    before = stored("file", entry.file) if role != "output" else None
    expected = stored("expected", entry.expected) if compared else None
    if before and expected and (before.path, before.key) == (expected.path, expected.key):
        raise PlacedError(name, f"{name} has one file for both before and after the call")
    ignored = _ignored(entry) if compared else ()
    tolerance = Tolerance.given(entry.rtol, entry.atol)
    return SavedBuffer(role, entry.dtype, shape, before, expected, ignored, tolerance)


def _ignored(entry: BufferEntry) -> tuple[tuple[int, range], ...]:
    if isinstance(entry.ignore, Scalar) or (entry.ignore and not entry.shape):
        raise PlacedError(entry.given, "write `ignore: all`, or as `ignore: {axis: -1, at: 3}`")
    ignored = []
    for region in entry.ignore:
        axis = _position("axis", region.axis, len(entry.shape))
        for span in region.at:
            ends = (span.first, span.to) if isinstance(span, SpanEntry) else (span, span)
            first, last = (_position("a position", end, entry.shape[axis]) for end in ends)
            if first > last:
                raise PlacedError(ends[0], "this range does not rise from `from` to `to`")
            ignored.append((axis, range(first, last + 1)))
        if len(ignored) > MOST_IGNORED:
            raise PlacedError(region.given, f"list at most {MOST_IGNORED} positions or ranges")
    return tuple(ignored)


def _position(name: str, text: Scalar, size: int) -> int:
    with at(text):
        return read_integer(name, text, range(-size, size)) % size


def _launch(
    entry: LaunchEntry, buffers: Mapping[str, SavedBuffer], scalars: Mapping[str, Any]
) -> Launch:
    if max(*entry.grid, *entry.block) >= 2**31:
        raise PlacedError(entry.given, "the sizes of a grid and a block must be below 2^31")
    arguments = tuple(
        _number(item, scalars) if isinstance(item, YamlMap) else _pointer(item, buffers, scalars)
        for item in entry.arguments
    )
    grid, block = ((*sizes, 1, 1)[:3] for sizes in (entry.grid, entry.block))
    return Launch(grid, block, arguments, entry.shared_bytes)


def _pointer(
    item: Placed, buffers: Mapping[str, SavedBuffer], scalars: Mapping[str, Any]
) -> str | None:
    if (name := single(item)) in buffers:
        return str(name)
    if (value := read_scalar(name)) is None:
        return None
    if name in scalars or not isinstance(value, str):
        raise PlacedError(name, f"give {name} its type, as in {{int32: {name}}}")
    raise PlacedError(name, str(unknown("buffer", name, buffers)))


def _number(item: YamlMap, scalars: Mapping[str, Any]) -> np.generic:
    if len(item) != 1:
        raise PlacedError(item, "write a number as one `type: value`, such as {int32: 64}")
    ((kind, given),) = item.items()
    with at(kind):
        dtype, text = np.dtype(read_choice("type", kind, _SCALAR_TYPES)), single(given)
    value = scalars[text] if text in scalars else read_scalar(text)
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        fits = isinstance(value, int | float) and not largest < abs(value) < math.inf
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = isinstance(value, int) and least <= value <= most
    if not fits:
        raise PlacedError(text, f"{text} is not a value of type {dtype}, or a scalar with one")
    return dtype.type(value)


def _refuse(entry: YamlModel, keys: Iterable[str], why: str) -> None:
    for key in entry.given:
        if key in keys:
            raise PlacedError(key, f"`{key}:` {why}")
