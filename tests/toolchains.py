"""The AMD toolchains that some tests need."""

import os

import pytest

from hwbench_rocm.simulator import host
from hwbench_rocm.simulator.code_objects import cross_compiler
from hwbench_rocm.targets import SIMULATED, Target


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("HWBENCH_REQUIRE_TOOLCHAINS") else pytest.skip)(
            f"needs {what}"
        )


def need_host_compiler():
    need(isinstance(host.host(), host.Host), "a C++ compiler with _Float16")


def need_cross_compiler():
    need(all(cross_compiler(Target(name)) for name in SIMULATED), "clang and lld, 20 or later")
