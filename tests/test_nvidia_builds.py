"""Every Triton kernel as a cubin, at the launches that real models make."""

import pytest

from hwbench.plugins.registry import registry
from launches import chip_of, distinct_launches

pytestmark = [pytest.mark.sim, pytest.mark.slow, pytest.mark.usefixtures("compiler_checks")]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("op", registry().ops)
def test_the_triton_kernels_compile_and_fit(op, target):
    chip = chip_of("cuda", target)
    found, declined = distinct_launches(chip, op, "models")
    assert found and not declined
    for case, launch in found:
        assert 0 < chip.compiler.check(launch)["registers"] <= 255, case
