"""Reads and writes a parity dump. docs/parity.md describes the format."""

import math
import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hwbench import Device, UsageError
from hwbench_models.config import Config
from hwbench_models.parity.text import declared_shape, number, opened, read_numbers, write_numbers

IGNORED = -100
_KEY_AND_VALUE = re.compile(r"(\w+)\s*[\s:=]\s*(\S.*)")


@dataclass(frozen=True)
class Dump:
    config: Config
    ids: Tensor
    targets: Tensor
    weights: dict[str, Tensor]
    results: dict[str, Tensor]
    """By file name: logits, loss, and g_NAME for each weight."""


def read_config(path: Path, complete: bool = True) -> Config:
    """Unless it has to be `complete`, keys left out take the tiny model's values."""
    kinds = {field.name: field.type for field in fields(Config)}
    given: dict[str, Any] = {}
    with opened(path) as file:
        for at, line in enumerate(file, 1):
            if not (text := line.partition("#")[0].strip()):
                continue
            try:
                key, value = _setting(text, kinds)
                if given.setdefault(key, value) != value:
                    raise UsageError(f"{key} is given twice")
            except UsageError as error:
                raise UsageError(f"line {at}: {error}") from None
        if complete and (missing := [key for key in kinds if key not in given]):
            raise UsageError(f"it lacks {', '.join(missing)}")
        return Config(**given)


def _setting(text: str, kinds: dict[str, Any]) -> tuple[str, float]:
    found = _KEY_AND_VALUE.fullmatch(text)
    if not found:
        raise UsageError(f"expected `key value`, not {text[:40]!r}")
    if (key := found[1].lower()) not in kinds:
        raise UsageError.unknown("key", found[1], kinds)
    value = number(found[2])
    if not math.isfinite(value) or kinds[key](value) != value:
        kind = "whole" if kinds[key] is int else "finite"
        raise UsageError(f"{key} must be a {kind} number, not {found[2][:40]}")
    return key, kinds[key](value)


def require_memory(config: Config, source: object, times: int = 1) -> None:
    """From the configuration alone, so that nothing is allocated first."""
    c, tokens = config, config.batch * config.seq
    layer = sum(map(math.prod, c.layer_shapes().values()))
    weights = c.n_layers * layer + 2 * c.vocab * c.dim
    per_token = 12 * (c.dim + c.n_heads * c.head_dim) + 6 * c.ffn_hidden + 5 * c.n_heads * c.seq
    # float64. Gradients are held several times over, and each tensor has its bookkeeping.
    needed = 8 * (10 * weights + tokens * (c.n_layers * per_token + 10 * c.vocab))
    needed, free = times * needed + c.n_layers * (1 << 20), Device().free_bytes()
    if needed > free:
        raise UsageError(
            f"{source}: this configuration needs about {needed / 2**30:,.1f} GiB of memory, "
            f"and {free / 2**30:,.1f} GiB is free"
        )


def read_dump(folder: Path) -> Dump:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    config = read_config(folder / "config.txt")
    # Everything that can be refused without reading the values is refused first.
    shapes = {"logits": _checked_logits_shape(folder, config)}
    for name, shape in config.weight_shapes():
        for stem in (f"w_{name}", f"g_{name}"):
            shapes[stem] = _checked_shape(folder / f"{stem}.txt", shape)
    if unused := sorted({path.stem for path in folder.glob("[wg]_*.txt")} - shapes.keys()):
        raise UsageError(f"{folder / unused[0]}.txt: the model of config.txt has no such weight")
    require_memory(config, folder / "config.txt")
    ids, targets = (_tokens(folder / f"{name}.txt", config) for name in ("ids", "targets"))
    loss = read_numbers(folder / "loss.txt", 1, "the loss").reshape(())

    tensors = {
        stem: read_numbers(folder / f"{stem}.txt", math.prod(shape), f"shape {_spelt(shape)}").view(
            shape
        )
        for stem, shape in shapes.items()
    }
    weights = {stem[2:]: tensors.pop(stem) for stem in shapes if stem.startswith("w_")}
    return Dump(config, ids, targets, weights, {**tensors, "loss": loss})


def _checked_logits_shape(folder: Path, config: Config) -> tuple[int, ...]:
    path, flat = folder / "logits.txt", (config.batch * config.seq, config.vocab)
    by_sequence = (config.batch, config.seq, config.vocab)
    _checked_shape(path, by_sequence if declared_shape(path) == by_sequence else flat)
    return flat


def _checked_shape(path: Path, shape: tuple[int, ...]) -> tuple[int, ...]:
    declared = declared_shape(path)
    if declared is None:
        raise UsageError(f"{path}: it does not start with `# shape {_spelt(shape)}`")
    # A vector may be written as a single row or column.
    if [size for size in declared if size != 1] != [size for size in shape if size != 1]:
        hint = ": matrices are stored [in, out]" if declared == shape[::-1] else ""
        raise UsageError(
            f"{path}: its shape is {_spelt(declared)}, but config.txt implies {_spelt(shape)}{hint}"
        )
    return shape


def _tokens(path: Path, config: Config) -> Tensor:
    values = read_numbers(path, config.batch * config.seq, "batch × seq")
    ignored = (values == IGNORED) & (path.stem == "targets")
    valid = ignored | ((values >= 0) & (values < config.vocab) & (values == values.round()))
    if not valid.all():
        at = int(valid.byte().argmin())
        raise UsageError(
            f"{path}: value {at + 1} is {values[at]:.12g}, "
            f"outside the vocabulary of whole numbers from 0 to {config.vocab - 1}"
        )
    if ignored.all():
        raise UsageError(f"{path}: every target is {IGNORED}, so there is no loss")
    return values.long().view(config.batch, config.seq)


def _spelt(shape: tuple[int, ...]) -> str:
    return ",".join(map(str, shape))


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder, so nothing was written")


def write_dump(folder: Path, dump: Dump) -> None:
    weights = {f"w_{name}": values for name, values in dump.weights.items()}
    plain: dict[str, torch.Tensor] = {"ids": dump.ids, "targets": dump.targets}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stem, values in {**plain, **weights, **dump.results}.items():
            write_numbers(folder / f"{stem}.txt", values, with_shape=stem not in (*plain, "loss"))
        settings = "".join(f"{key} {value}\n" for key, value in asdict(dump.config).items())
        (folder / "config.txt").write_text(settings, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from None
