"""Writes a failing case into its folder. It runs in the worker."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file

from hwbench.capture.folders import MANIFEST
from hwbench.capture.manifest import VERSION
from hwbench.capture.manifest_file import read_manifest
from hwbench.capture.problems import roles, rounded_reference
from hwbench.core.command import option_words
from hwbench.core.errors import UsageError
from hwbench.core.files import replace_file
from hwbench.core.lists import whole_name
from hwbench.core.parameters import make_case
from hwbench.core.settings import Tolerance
from hwbench.core.text import visible
from hwbench.plan.user_ops.origins import Origin
from hwbench.results.records import Result
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import size_in_bytes

_INPUTS, _EXPECTED = "inputs.safetensors", "expected.safetensors"
# Left free for the run's own results.
SPARE_BYTES = 256 << 20


def save(
    problem: Problem,
    draw: int,
    result: Result,
    tolerance: Tolerance | None,
    target: str | None,
    folder: Path,
    origin: Origin | None = None,
) -> None:
    needed = size_in_bytes([*problem.inputs.values(), *problem.judged.values()])
    if needed + SPARE_BYTES > shutil.disk_usage(folder).free:
        raise UsageError(f"it would leave under {SPARE_BYTES >> 20} MiB free in {folder.parent}")
    inputs = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in problem.values(draw).items()
    }
    for name, tensors in ((_INPUTS, inputs), (_EXPECTED, rounded_reference(problem, draw))):
        save_file(tensors, folder / name)
        # safetensors makes files that only their owner can read.
        (folder / name).chmod(folder.stat().st_mode & 0o666)

    buffers: dict[str, dict[str, Any]] = {}
    for name, (role, spec) in roles(problem).items():
        buffers[name] = {"role": role, "dtype": spec.dtype, "shape": list(spec.shape)}
        buffers[name] |= {"file": _INPUTS} if role != "output" else {}
        buffers[name] |= {"expected": _EXPECTED} if role != "input" else {}
    # Weights from a model's file are among the saved inputs, so the replay does without that file.
    parameters = {n: v for n, v in problem.case.parameters.items() if n not in ("gguf", "tensor")}
    defined = option_words({**origin.options(), "op": []}) if origin else []
    fields = {
        "version": VERSION,
        "case": make_case(problem.op, parameters).id,
        "seed": problem.seed,
        "draw": draw,
        "kernel": result.kernel,
        **({"defined_by": shlex.join(defined)} if defined else {}),
        **(vars(tolerance) if tolerance else {}),
        "buffers": buffers,
    }
    comments = "".join(f"# {visible(line)}\n" for line in _story(problem, result, target, defined))
    # Last, so that a folder with a manifest is whole.
    replace_file(
        folder / MANIFEST,
        comments + yaml.safe_dump(fields, sort_keys=False, default_flow_style=None),
    )
    # A case past the format's limits is better refused now than on the other machine.
    read_manifest(folder, lambda _: (problem.op, origin))


def _story(
    problem: Problem, result: Result, target: str | None, defined: list[str]
) -> Iterator[str]:
    """For people. The case id is what settles the scalars and the layouts."""
    yield f"{result.status} on {problem.device.name}: {result.reason[:1000]}"
    words = [
        "hwbench",
        "replay",
        "DIR",
        *defined,
        "--kernel",
        result.kernel,
        "--backend",
        result.backend,
    ]
    words += ["--mode", "sim"] if result.mode == "sim" else []
    yield shlex.join(words + (["--target", target] if target else []))
    tensors = set(map(whole_name, problem.inputs))
    yield from (f"{n} = {value!r}" for n, value in problem.arguments.items() if n not in tensors)
    if problem.case["layout"] != "contiguous":
        for name in problem.inputs:
            yield f"{name} has the strides {list(problem.placement(name).strides)}"
