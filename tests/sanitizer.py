"""Calls kernels under compute-sanitizer, in a process that runs this file."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest
import torch

import hwbench
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from support import bench, case_of

needs_sanitizer = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"
)


def clean_calls(tool, calls):
    """Gives each kernel's number of calls that it did not decline.

    A call is a case and a kernel's name, and maybe an index tensor and a wild value to put in it.
    """
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name-exclude", "kns=at6native"]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, __file__],
        input=json.dumps(calls),
        # Without torch's cache every tensor is an allocation of its own, so no overrun is hidden.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-2000:]
    assert "SUMMARY: 0 " in done.stdout
    return json.loads(re.search(r"took (.+)", done.stdout)[1])


def laid_out(case, given):
    """With the case's strides and offsets, each in an allocation that ends at its last element."""
    if case["layout"] == "contiguous":
        return given
    problem = Problem(registry().op(case.op), case, 0, bench("cuda").device)
    for name, x in given.items():
        if torch.is_tensor(x) and x.numel():
            placement = problem.placement(name)
            strides, offset = placement.strides, placement.offset % 16
            last = sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
            given[name] = x.new_empty(offset + last + 1).as_strided(x.shape, strides, offset)
            once = tuple(slice(None if stride else 1) for stride in strides)
            given[name][once] = x[once]
    return given


def call(case, name, index=None, wild=None):
    backend = hwbench.open_backend("cuda", kernel=name)
    given = laid_out(case_of(case), backend.arguments(case))
    if index:
        given[index].view(-1)[1::3] = wild
    # Other tests say what a kernel may decline.
    with suppress(NotImplementedError):
        getattr(backend.ops, case.partition("[")[0])(**given)
        torch.cuda.synchronize()
        return True


if __name__ == "__main__":
    taken = Counter(arguments[1] for arguments in json.load(sys.stdin) if call(*arguments))
    print("took", json.dumps(taken))
