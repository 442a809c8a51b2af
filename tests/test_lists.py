"""Arguments and outputs that are lists of tensors."""

from dataclasses import replace

import pytest
import torch

import hwbench
from hwbench.core.external import ExternalDevice
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from support import bench, case_of, evaluate


def specs(kind, case):
    return [kind((case["size"] + at,), case["dtype"]) for at in range(3)]


@pytest.fixture(autouse=True)
def step(monkeypatch):
    """Takes the gradients from the parameters, in place, and also returns their doubles."""
    op = hwbench.Op(
        name="step",
        summary="",
        sizes={"size": 8},
        arguments=lambda case: dict.fromkeys(["params", "grads"], specs(hwbench.Input, case)),
        outputs=lambda case: dict.fromkeys(["params", "doubles"], specs(hwbench.Output, case)),
        reference=lambda params, grads: (
            [p - g for p, g in zip(params, grads, strict=True)],
            [2 * g for g in grads],
        ),
        flops=lambda case: 1,
        suites={},
        edge_sizes={"size": [3]},
        mutants=[],
        variants=[],
    )
    monkeypatch.setitem(registry().ops, op.name, op)
    return op


def returning(params, grads):
    torch._foreach_sub_(params, grads)
    return [2 * g for g in grads]


def filling(params, grads, doubles):
    torch._foreach_copy_(doubles, returning(params, grads))


@pytest.mark.parametrize("kernel", [returning, filling])
def test_a_right_kernel_passes_the_edge_suite(kernel):
    report = hwbench.check("step", kernel, backend="cpu")
    assert any("layout=strided,only=grads" in result.case for result in report.results)


def test_items_have_names_and_values_of_their_own(step):
    problem = Problem(step, case_of("step[layout=strided,only=grads]"), 0, bench().device)
    values = problem.values(0)
    assert list(values) == [f"{name}[{at}]" for name in ("params", "grads") for at in range(3)]
    assert problem.arguments["grads"][1] == problem.inputs["grads[1]"]
    assert not torch.equal(values["params[0]"], values["grads[0]"])
    assert [problem.placement(name).strides for name in values] == [(1,)] * 3 + [(2,)] * 3


def last_not_updated(params, grads):
    return [*returning(params[:2], grads[:2]), 2 * grads[2]]


def gradient_cleared(params, grads):
    doubles = returning(params, grads)
    grads[1].zero_()
    return doubles


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (last_not_updated, "params[2]["),
        (gradient_cleared, "changed its input grads[1]"),
        (lambda params, grads: returning(params, grads)[:2], "2 values for the list of 3"),
        (lambda params, grads: None, "returned None"),
    ],
)
def test_the_item_at_fault_is_named(kernel, reason):
    result = evaluate("step", kernel)
    assert result.status == "failed"
    assert reason in result.reason


def test_the_reference_gets_float64_items():
    params, doubles = hwbench.reference("step", params=[torch.ones(1)], grads=[torch.ones(1) / 4])
    assert (params[0].dtype, params[0].item(), doubles[0].item()) == (torch.float64, 0.75, 0.5)


def test_items_travel_to_an_external_device_and_back():
    class Mirror(ExternalDevice):
        upload, download, synchronize = bytearray, bytes, lambda _: None

    device, arguments = Mirror(), {"items": [torch.zeros(2, dtype=torch.uint8) for _ in "ab"]}
    sent = device._send(arguments)
    sent["items"][1].memory[0] = 7
    device._fetch(arguments, sent, None)
    assert [item.tolist() for item in arguments["items"]] == [[0, 0], [7, 0]]


def test_an_answer_that_raises_is_not_the_kernels_fault(monkeypatch, step):
    monkeypatch.setitem(registry().ops, "step", replace(step, answer=lambda params, grads: {}))
    with pytest.raises(hwbench.UsageError, match="reference failed, not the kernel"):
        evaluate("step[size=2]", returning)
