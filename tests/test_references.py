"""The references against the definitions worked by hand, and their inputs."""

import hashlib
import math

import pytest
import torch

import hwbench
from hwbench.plugins.registry import registry
from hwbench.verify.buffers import bits
from hwbench.verify.inputs import generate
from hwbench.verify.problem import Problem
from support import bench, case_of


def test_rms_norm_softmax_and_matmul_by_hand():
    x = torch.tensor([[3.0, 4.0]], dtype=torch.float16)
    y = hwbench.reference("rms_norm", x=x, weight=torch.tensor([1.0, -2.0]), eps=3.5)
    assert y.dtype == torch.float64
    assert y.tolist() == [[0.75, -2.0]]
    logits = torch.tensor([[0.0, math.log(3), -math.inf]], dtype=torch.float64)
    assert hwbench.reference("softmax", x=logits)[0].tolist() == pytest.approx([0.25, 0.75, 0])
    assert hwbench.reference("matmul", a=x, b=x.T).item() == 25


def test_sum_lstm_by_hand():
    def sigmoid(x):
        return 1 / (1 + math.exp(-x))

    def activated(x, weight, bias, eps):
        y = x / math.sqrt(x * x + eps) * weight + bias
        return y * sigmoid(1.702 * y)

    states, z4 = [0.5, -1.0, 2.0, 1.5], [1.0, 2.0, -3.0, 4.0]
    f, i, o, g = (state + 0.25 * z for state, z in zip(states, z4, strict=True))
    c = -0.75 * sigmoid(f) + activated(g, 2, 0, 0.3) * sigmoid(i)
    h = activated(c, 1, 0.5, 0.7) * sigmoid(o)
    got = hwbench.reference(
        "sum_lstm",
        states=torch.tensor([states]),
        z4=torch.tensor([z4]),
        prev_cell=torch.tensor([[-0.75]]),
        w_cell=torch.tensor([2.0]),
        b_cell=None,
        w_state=None,
        b_state=torch.tensor([0.5]),
        alpha=0.25,
        eps_cell=0.3,
        eps_state=0.7,
    )
    assert [tensor.item() for tensor in got] == pytest.approx([h, c], rel=1e-14)


def test_rope_and_cross_entropy_by_hand():
    x = torch.tensor([1.0, 2.0, 3.0, 4.0]).expand(2, 3, 1, 4)
    (c0, s0), (c1, s1) = ((math.cos(angle), math.sin(angle)) for angle in (2, 2 / 10))
    turned = [c0 - 3 * s0, 2 * c1 - 4 * s1, 3 * c0 + s0, 4 * c1 + 2 * s1]
    assert hwbench.reference("rope", x=x, theta=100)[1, 2, 0].tolist() == pytest.approx(
        turned, rel=1e-14
    )
    logits = torch.tensor([[1.0, 3.0], [1.0, 1.0], [7.0, 1.0]], dtype=torch.float64).log()
    loss = hwbench.reference("cross_entropy", logits=logits, targets=torch.tensor([0, -100, 1]))
    assert loss.item() == pytest.approx(math.log(4 * 8) / 2, rel=1e-14)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inputs_are_the_same_bits_everywhere(device):
    digest = hashlib.sha256()
    for dtype in ("float16", "bfloat16", "float32"):
        values = generate(hwbench.Input((1100, 1000), dtype, "tiny"), "key", device)
        digest.update(bits(values).cpu().numpy().tobytes())
    assert digest.hexdigest()[:16] == "6a058f1eee67c406"


def test_inputs_are_standard_normal_and_follow_the_seed():
    def x(seed, draw=0):
        case = case_of("softmax[dtype=float32]")
        return Problem(registry().op("softmax"), case, seed, bench().device).values(draw)["x"]

    assert torch.equal(x(1), x(1))
    assert x(1).mean().abs() < 0.01
    assert (x(1).std() - 1).abs() < 0.01
    for other in (x(2), x(1, draw=1), x(1).roll(1)):
        assert (x(1) * other).mean().abs() < 0.015
