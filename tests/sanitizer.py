"""Calls kernels under compute-sanitizer, in a process that runs this file."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

import hwbench

needs_sanitizer = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"
)


def clean_calls(tool, calls):
    """Gives the number of calls that were not declined.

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
    return int(re.search(r"took (\d+)", done.stdout)[1])


def call(case, name, index=None, wild=None):
    backend = hwbench.open_backend("cuda", kernel=name)
    given = backend.arguments(case)
    if index:
        given[index].view(-1)[1::3] = wild
    # Other tests say what a kernel may decline.
    with suppress(NotImplementedError):
        getattr(backend.ops, case.partition("[")[0])(**given)
        torch.cuda.synchronize()
        return True


if __name__ == "__main__":
    print("took", sum(bool(call(*arguments)) for arguments in json.load(sys.stdin)))
