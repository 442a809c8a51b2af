"""What the tests share."""

import json
import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np
import torch

from hwbench.core.lists import substituted
from hwbench.core.settings import Settings
from hwbench.plan.cases import parse_case
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench.worker.bench import Bench


@cache
def bench(*where, **settings):
    return Bench(Settings(*(where or ["cpu"]), **settings))


def case_of(text):
    return parse_case(text)


def arguments_of(text, on=None):
    case = case_of(text)
    problem = Problem(registry().op(case.op), case, 0, (on or bench()).device)
    return substituted(problem.arguments, problem.values(0))


def evaluate(text, kernel, on=None, timed=False):
    """The result of a function, or of a named kernel, on one case and in this process."""
    on, case = on or bench(), case_of(text)
    if callable(kernel):
        on.functions[case.op, "tested"], kernel = kernel, "tested"
    return on.evaluate(case, kernel, timed)


def rms_norm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


def ggml_blocks(format):
    """Random blocks, and ggml's own decoding of them."""
    with np.load(Path(__file__).with_name("data") / "ggml-blocks.npz") as data:
        return tuple(torch.from_numpy(data[f"{format}_{part}"]) for part in ("blocks", "values"))


def command(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, "-m", "hwbench", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def results_in(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(path.read_text(), parse_constant=refuse)["results"]


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def install(folder, name, source, group="hwbench", target=None):
    """A distribution with one entry point, which is found once `folder` is on the path."""
    write(folder / f"{name}.py", source)
    metadata = folder / f"{name}-1.0.dist-info"
    write(metadata / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    write(metadata / "entry_points.txt", f"[{group}]\n{name} = {target or name}\n")


def path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
