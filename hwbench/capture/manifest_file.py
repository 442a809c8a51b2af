"""Reads a manifest, and checks it against the files that it names."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from hwbench.capture.folders import MANIFEST, file_in
from hwbench.capture.manifest import ROLES, VERSION, Launch, Manifest, SavedBuffer
from hwbench.capture.storage import Stored
from hwbench.core.dtypes import DTYPES
from hwbench.core.errors import unknown
from hwbench.core.lists import whole_name
from hwbench.core.parameters import MAX_SIZE, read_choice, read_size
from hwbench.formats.yaml_file import TOLERANCE_KEYS, Fields, YamlReader, composed, items_of
from hwbench.plan.cases import parse_case
from hwbench.plugins.registry import registry

_KEYS = ("version", "buffers", "scalars", "launch", "op", "case", "seed", "draw", "kernel")
_BUFFER_KEYS = {
    "input": ("file",),
    "output": ("expected", "ignore", *TOLERANCE_KEYS),
    "inplace": ("file", "expected", "ignore", *TOLERANCE_KEYS),
}
_SCALAR_TYPES = [name for name, dtype in DTYPES.items() if dtype.in_numpy]
_WORDS = {
    **dict.fromkeys(["null", "none", "~"]),
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    ".inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}
_NAME = re.compile(r"[^\W\d]\w*(\[(0|[1-9]\d{0,3})\])?")
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99}|0[xX][0-9a-fA-F]{1,16})")
_MOST_AXES = 16
# An alias can repeat a list in every buffer, so each list has to be short.
_MOST_ITEMS = 1024
_MOST_IGNORED = 64


def read_manifest(folder: Path) -> Manifest:
    path = file_in(folder, MANIFEST)
    with composed(path, "manifest") as root:
        return _Reader(path).manifest(root)


class _Reader(YamlReader):
    def manifest(self, root: Node) -> Manifest:
        top = self._fields(root)
        self._require(root, top, "a manifest", ["version"])
        if (version := self._text(top["version"][1])) != str(VERSION):
            raise self._error(
                top["version"][1],
                f"this hwbench reads captures of version {VERSION}, not {version}: "
                "a later version needs a newer hwbench-kernels",
            )
        self._only(top, "key", [*_KEYS, *TOLERANCE_KEYS])
        self._require(root, top, "a manifest", ["buffers"])
        buffers = self._buffers(top["buffers"][1])
        scalars = self._scalars(top["scalars"][1], buffers) if "scalars" in top else {}
        manifest = Manifest(
            path=self.path,
            buffers=buffers,
            scalars=scalars,
            launch=self._launch(top["launch"][1], buffers, scalars) if "launch" in top else None,
            tolerance=self._tolerance(top),
            kernel=self._text(top["kernel"][1]) if "kernel" in top else None,
        )
        if "case" in top:
            return self._with_case(manifest, top)
        self._refuse(top, ["seed", "draw"], "needs `case:`")
        if "op" not in top:
            return manifest
        name = self._text(top["op"][1])
        with self._at(top["op"][1]):
            return replace(manifest, op=registry().op(name).name)

    def _with_case(self, manifest: Manifest, top: Fields) -> Manifest:
        settled = "does not go with `case:`, which settles it"
        self._refuse(top, ["op", "scalars"], settled)
        for _, buffer in self._fields(top["buffers"][1]).values():
            self._refuse(self._fields(buffer), ["ignore", *TOLERANCE_KEYS], settled)
        text = self._text(top["case"][1])
        if re.search(r"\bgguf\s*=", text):
            raise self._error(top["case"][1], "a capture's case cannot name a file: leave out gguf")
        with self._at(top["case"][1]):
            case = parse_case(text)
        seed = self._integer(top["seed"][1], "seed") if "seed" in top else 0
        draw = self._integer(top["draw"][1], "draw", range(3)) if "draw" in top else 0
        return replace(manifest, op=case.op, case=case, seed=seed, draw=draw)

    def _buffers(self, node: Node) -> dict[str, SavedBuffer]:
        named = self._fields(node)
        if len(named) > _MOST_ITEMS:
            raise self._error(node, f"a capture may have at most {_MOST_ITEMS} buffers")
        buffers = {name: self._buffer(name, key, value) for name, (key, value) in named.items()}
        for name, (key, _) in named.items():
            if (listed := whole_name(name)) == name:
                continue
            index = int(name[len(listed) + 1 : -1])
            if listed in named or (index and f"{listed}[{index - 1}]" not in named):
                raise self._error(key, f"name a list's buffers {listed}[0], {listed}[1] and so on")
            if index and buffers[name].role != buffers[f"{listed}[{index - 1}]"].role:
                raise self._error(key, f"the buffers of the list {listed} must have one role")
        if not any(buffer.expected for buffer in buffers.values()):
            raise self._error(node, "there is nothing to compare: no buffer has `expected:`")
        return buffers

    def _buffer(self, name: str, key: Node, node: Node) -> SavedBuffer:
        if not _NAME.fullmatch(name):
            raise self._error(key, f"name a buffer as a parameter would be, not {name!r}")
        fields, common = self._fields(node), ["role", "dtype", "shape"]
        self._only(fields, "buffer key", [*common, *_BUFFER_KEYS["inplace"]])
        self._require(key, fields, name, common)
        role = self._choice(fields["role"][1], "role", ROLES)
        dtype = self._choice(fields["dtype"][1], "dtype", list(DTYPES))
        shape = self._sizes(fields["shape"][1], "shape", range(_MOST_AXES + 1))
        if math.prod(shape) > MAX_SIZE:
            raise self._error(fields["shape"][1], f"{name} has more than 2^40 elements")
        allowed = _BUFFER_KEYS[role]
        self._refuse(
            fields,
            [extra for extra in _BUFFER_KEYS["inplace"] if extra not in allowed],
            f"is not for an {role}: one that is read and also written has `role: inplace`",
        )
        ignore = fields["ignore"][1] if "ignore" in fields else None
        left_out = isinstance(ignore, ScalarNode) and ignore.value == "all"
        files = [k for k in ("file", "expected") if k in allowed and (k == "file" or not left_out)]
        self._require(key, fields, f"the {role} {name}", files)
        stored = {}
        for which in files:
            text = self._text(fields[which][1])
            with self._at(fields[which][1]):
                stored[which] = Stored.at(self.path.parent, text, name, dtype, shape)
        ignored = self._ignored(ignore, shape) if ignore and not left_out else ()
        before, expected = stored.get("file"), stored.get("expected")
        if before and expected and (before.path, before.key) == (expected.path, expected.key):
            raise self._error(key, f"{name} has one file for both before and after the call")
        return SavedBuffer(role, dtype, shape, before, expected, ignored, self._tolerance(fields))

    def _ignored(self, node: Node, shape: Sequence[int]) -> tuple[tuple[int, range], ...]:
        ignored = []
        for region in items_of(node):
            if not isinstance(region, MappingNode) or not shape:
                raise self._error(region, "write `ignore: all`, or as `ignore: {axis: -1, at: 3}`")
            fields = self._fields(region)
            self._only(fields, "ignore key", ["axis", "at"])
            self._require(region, fields, "ignore", ["axis", "at"])
            rank = len(shape)
            axis = self._integer(fields["axis"][1], "axis", range(-rank, rank)) % rank
            ignored += [(axis, self._span(at, shape[axis])) for at in items_of(fields["at"][1])]
            if len(ignored) > _MOST_IGNORED:
                raise self._error(region, f"list at most {_MOST_IGNORED} positions or ranges")
        return tuple(ignored)

    def _span(self, node: Node, size: int) -> range:
        ends = [node, node]
        if isinstance(node, MappingNode):
            fields = self._fields(node)
            self._only(fields, "range key", ["from", "to"])
            self._require(node, fields, "a range", ["from", "to"])
            ends = [fields["from"][1], fields["to"][1]]
        first, last = (self._integer(end, "a position", range(-size, size)) % size for end in ends)
        if first > last:
            raise self._error(node, "this range does not rise from `from` to `to`")
        return range(first, last + 1)

    def _scalars(self, node: Node, buffers: Mapping[str, SavedBuffer]) -> dict[str, Any]:
        scalars, taken = {}, set(map(whole_name, buffers))
        if len(self._fields(node)) > _MOST_ITEMS:
            raise self._error(node, f"a capture may have at most {_MOST_ITEMS} scalars")
        for name, (key, value) in self._fields(node).items():
            if name in taken or not name.isidentifier():
                raise self._error(key, f"{name!r} is a buffer's name, or cannot be a parameter's")
            values = tuple(map(self._scalar, self._items(value, name, range(_MOST_IGNORED + 1))))
            scalars[name] = values if isinstance(value, SequenceNode) else values[0]
        return scalars

    def _scalar(self, node: Node) -> Any:
        text = self._text(node)
        if isinstance(node, ScalarNode) and node.style:
            return node.value
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _INTEGER.fullmatch(text):
            return int(text, 0)
        try:
            # YAML reads 010 as eight.
            if not re.fullmatch(r"[-+]?\d+", text):
                return float(text)
        except ValueError:
            if text[0].isalpha():
                return text
        raise self._error(node, f"write {text} as a number such as 0.001 or 1e-3, or quote it")

    def _launch(
        self, node: Node, buffers: Mapping[str, SavedBuffer], scalars: Mapping[str, Any]
    ) -> Launch:
        fields = self._fields(node)
        self._only(fields, "launch key", ["grid", "block", "arguments", "shared_bytes"])
        self._require(node, fields, "launch", ["grid", "block", "arguments"])
        grid, block = (
            self._sizes(fields[name][1], name, range(1, 4)) for name in ("grid", "block")
        )
        if max(*grid, *block) >= 2**31:
            raise self._error(node, "the sizes of a grid and a block must be below 2^31")
        listed = self._items(fields["arguments"][1], "arguments", range(1, _MOST_ITEMS + 1))
        arguments = tuple(self._argument(item, buffers, scalars) for item in listed)
        shared = 0
        if "shared_bytes" in fields:
            shared = self._integer(fields["shared_bytes"][1], "shared_bytes", range(2**31))
        return Launch((*grid, 1, 1)[:3], (*block, 1, 1)[:3], arguments, shared)

    def _argument(
        self, node: Node, buffers: Mapping[str, SavedBuffer], scalars: Mapping[str, Any]
    ) -> str | np.generic | None:
        if not isinstance(node, MappingNode):
            if (name := self._text(node)) in buffers:
                return name
            if (value := self._scalar(node)) is None:
                return None
            if name in scalars or not isinstance(value, str):
                raise self._error(node, f"give {name} its type, as in {{int32: {name}}}")
            raise self._error(node, str(unknown("buffer", name, buffers)))
        if len(node.value) != 1:
            raise self._error(node, "write a number as one `type: value`, such as {int32: 64}")
        ((key, given),) = node.value
        dtype, text = np.dtype(self._choice(key, "type", _SCALAR_TYPES)), self._text(given)
        value = scalars[text] if text in scalars else self._scalar(given)
        if dtype.kind == "f":
            largest = float(np.finfo(dtype).max)
            fits = isinstance(value, int | float) and not largest < abs(value) < math.inf
        else:
            least, most = (
                (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
            fits = isinstance(value, int) and least <= value <= most
        if not fits:
            raise self._error(given, f"{text} is not a value of type {dtype}, or a scalar with one")
        return dtype.type(value)

    def _sizes(self, node: Node, name: str, lengths: range) -> tuple[int, ...]:
        texts = [self._text(item) for item in self._items(node, name, lengths)]
        with self._at(node):
            return tuple(read_size(f"each size in the list `{name}`", text) for text in texts)

    def _items(self, node: Node, name: str, lengths: range) -> list[Node]:
        if len(items_of(node)) not in lengths:
            raise self._error(node, f"{name} must list from {lengths[0]} to {lengths[-1]} values")
        return items_of(node)

    def _integer(self, node: Node, name: str, valid: range | None = None) -> int:
        text = self._text(node)
        if not _INTEGER.fullmatch(text) or (valid and int(text, 0) not in valid):
            limits = f" from {valid[0]} to {valid[-1]}" if valid else ""
            raise self._error(node, f"{name} must be a whole number{limits}, not {text!r}")
        return int(text, 0)

    def _choice(self, node: Node, name: str, choices: Sequence[str]) -> str:
        text = self._text(node)
        with self._at(node):
            return read_choice(name, text, choices)

    def _require(self, node: Node, fields: Fields, what: str, names: Sequence[str]) -> None:
        if missing := [f"`{name}:`" for name in names if name not in fields]:
            raise self._error(node, f"{what} needs {' and '.join(missing)}")

    def _refuse(self, fields: Fields, names: Sequence[str], why: str) -> None:
        for name in names:
            if name in fields:
                raise self._error(fields[name][0], f"`{name}:` {why}")
