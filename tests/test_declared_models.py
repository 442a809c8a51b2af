"""`parity` and `train` allow for a backend's declared arithmetic, and for no more."""

from pathlib import Path

import pytest
import torch

import hwbench
from hwbench_models.parity import command as parity
from hwbench_models.training import command as training
from hwbench_models.training.trainer import Decoding

SAMPLE = Path(__file__).parent / "data" / "parity-mha"
ULPS = 1024


def with_parity(backend):
    return parity.judge(SAMPLE, backend, True)


def with_train(backend):
    return training.train(training.prepare(None, None, 2, 0, 1e-2), backend, 2, Decoding(), 0)


@pytest.mark.parametrize("command", [with_parity, pytest.param(with_train, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("declares", "error", "status"),
    [(False, ULPS * 2**-23, 1), (True, ULPS * 2**-23, 0), (True, 0.01, 1)],
)
def test_a_coarse_division_passes_only_as_declared(
    monkeypatch, capsys, command, declares, error, status
):
    if declares:
        monkeypatch.setattr(hwbench.Device, "arithmetic", hwbench.Arithmetic(division_ulps=ULPS))
    backend = hwbench.open_backend("cpu")
    backend.ops.swiglu = lambda gate, up: gate * up * (torch.sigmoid(gate) * (1 + error))
    assert command(backend) == status
    assert ("division errs by up to 1024 ulp" in capsys.readouterr().out) == declares
