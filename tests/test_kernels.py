"""The built-in kernels, on whichever devices are present."""

import pytest

import hwbench
from hwbench.plugins import registry
from hwbench.suites import suite_cases
from hwbench.verdict.problem import Problem
from support import bench, case_of, evaluate

ACCELERATORS = [
    pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "rocm", "npu")
]


@pytest.mark.parametrize("op", registry().ops)
@pytest.mark.parametrize("backend", ["cpu", *ACCELERATORS])
def test_every_default_kernel_passes_the_edge_suite(backend, op):
    kernels = [k for k in registry().kernels(registry().backend(backend)) if k.op == op]
    for case in suite_cases(registry().op(op), "edge"):
        for kernel in (kernel for kernel in kernels if kernel.by_default):
            result = evaluate(case.id, kernel.name, bench(backend))
            no_backward = (kernel.name, case.parameters.get("grad")) == ("cuda", True)
            allowed = ["unsupported"] if no_backward else ["passed", "skipped"]
            assert result.status in allowed, (case.id, kernel.name, result.reason)


@pytest.mark.parametrize(
    "where",
    [
        ("cpu",),
        pytest.param(("npu", "sim"), marks=pytest.mark.sim),
        pytest.param(("cuda",), marks=pytest.mark.cuda),
    ],
    ids="-".join,
)
def test_headline_sum_lstm_meets_the_bound_that_ascend_users_apply(where):
    on = bench(*where)
    problem = Problem(registry().op("sum_lstm"), case_of("sum_lstm"), 0, on.device)
    arguments = {**problem.arguments, **problem.values(0)}
    expected = hwbench.reference("sum_lstm", **arguments)
    for kernel in registry().kernels(on.backend):
        if kernel.op == "sum_lstm" and (kernel.simulated if "sim" in where else kernel.by_default):
            with on.device.observe():
                outputs = on.function("sum_lstm", kernel.name)(**arguments)
            for got, wanted, rtol in zip(outputs, expected, (1e-3, 5e-3), strict=True):
                assert ((got - wanted).abs() <= 5e-3 + rtol * wanted.abs()).all()
