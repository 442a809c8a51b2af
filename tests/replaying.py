"""Captures and replays in this process, where a test's own functions can be the kernels."""

import numpy as np

from hwbench.capture.folders import new_folder
from hwbench.capture.manifest_file import read_manifest
from hwbench.plan.steps import Step
from hwbench.worker.captures import capture, load_replay, run_replay
from support import bench, case_of, evaluate, write

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
DOUBLING = """\
version: 1
buffers:
  x: {role: input, dtype: float32, shape: [2, 3, 4], file: x.bin}
  y: {role: output, dtype: float32, shape: [2, 3, 4], expected: y.bin}
scalars:
  factor: 2
"""


def untimed(*where, **settings):
    return bench(*(where or ["cpu"]), **{"test": "precision", **settings})


def dump(folder, old="", new="", more=""):
    """A capture of y = 2x, with one change to its manifest."""
    assert old in DOUBLING
    write(folder / "capture.yaml", DOUBLING.replace(old, new, 1) + more)
    X.tofile(folder / "x.bin")
    (2 * X).tofile(folder / "y.bin")
    return folder


def scale(x, factor):
    return x * factor


def captured(root, case, kernel, on=None, timed=False):
    """The result, and the folder that holds its capture."""
    on = on or untimed()
    result = evaluate(case, kernel, on, timed)
    with new_folder(root, result) as folder:
        capture(on, Step(case_of(case), [], False, None, on.settings.tolerance), result, folder)
    return result, folder


def replayed(folder, kernel, on=None):
    on, manifest = on or untimed(), read_manifest(folder)
    if callable(kernel):
        on.functions[manifest.op or "", "tested"], kernel = kernel, "tested"
    return run_replay(on, load_replay(on, manifest, kernel), kernel)
