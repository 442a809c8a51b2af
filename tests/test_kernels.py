"""The built-in kernels, on whichever devices are present."""

from itertools import product

import pytest
import torch

import hwbench
from edge_parts import assert_status, some_quick_and_the_rest_slow, uses_fp8
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench_cuda import HOPPER_OPS
from support import bench, case_of, evaluate

ACCELERATORS = [
    pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "rocm", "npu")
]


@pytest.mark.parametrize("cases", some_quick_and_the_rest_slow(every=5))
@pytest.mark.parametrize("backend", ["cpu", *ACCELERATORS])
def test_every_default_kernel_passes_the_edge_suite(backend, cases):
    kernels = registry().kernels(registry().backend(backend))
    names = [k.name for k in kernels if k.op == cases[0].op and k.by_default]
    assert "torch" in names
    for case, name in product(cases, names):
        no_backward = name in ("cuda", "hip") and case.parameters.get("grad")
        expected = ["unsupported" if no_backward else "passed"]
        # These take only some shapes. test_cuda_hopper.py and test_cuda_transformer.py have those
        # that they must pass.
        expected += ["unsupported"] * (
            name == "cudnn" or (name == "cuda" and case.op in HOPPER_OPS)
        )
        result = evaluate(case.id, name, bench(backend))
        in_fp8 = name == "triton" and uses_fp8(case.id)
        if in_fp8 and not bench(backend).device.limits["converts_e4m3"]:
            assert result.status in ("unsupported", "skipped"), (case.id, result.reason)
        else:
            assert_status(case, result, *expected)


@pytest.mark.parametrize("backend", ["cuda", "rocm", "npu"])
def test_the_simulator_opens_wherever_triton_is_installed(backend):
    """Not marked `sim`: those tests all skip if a fault in the simulator trips its canary."""
    pytest.importorskip("triton")
    assert evaluate("softmax[rows=2,cols=8]", "triton", bench(backend, "sim")).status == "passed"


def test_torchs_attention_refuses_fewer_values_than_keys():
    backend = hwbench.open_backend("cpu")
    given = backend.arguments("attention[batch=1,seq=8,heads=2,kv_heads=2,head_dim=16]")
    with pytest.raises(ValueError, match=r"not \[1, 8, 2, 16\] and \[1, 7, 2, 16\]"):
        backend.ops.attention(**given | {"v": given["v"][:, 1:]})


@pytest.mark.sim
def test_second_order_gradients_are_refused():
    x = torch.ones(2, 3, requires_grad=True)
    y = hwbench.open_backend("npu", mode="sim").ops.softmax(x=x)
    with pytest.raises(NotImplementedError, match="second-order"):
        torch.autograd.grad(y, x, torch.ones(2, 3), create_graph=True)


@pytest.mark.sim
def test_an_index_out_of_range_gives_nan_and_reads_nothing():
    ops, x, ids = (
        hwbench.open_backend("npu", mode="sim").ops,
        torch.ones(3, 3),
        torch.tensor([1, 3, -1]),
    )
    y = ops.embedding(table=x.requires_grad_(), ids=ids)
    assert y.isnan().all(1).tolist() == [False, True, True]
    assert torch.autograd.grad(y, x, torch.ones(3, 3))[0][:, 0].tolist() == [0, 1, 0]
    assert ops.cross_entropy(logits=x, targets=ids).isnan()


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
    kernels = [k for k in registry().kernels(on.backend) if k.op == "sum_lstm"]
    kernels = [k for k in kernels if (k.simulated if "sim" in where else k.by_default)]
    assert kernels
    for kernel in kernels:
        with on.device.observe():
            outputs = on.function("sum_lstm", kernel.name)(**arguments)
        for got, wanted, rtol in zip(outputs, expected, (1e-3, 5e-3), strict=True):
            assert ((got - wanted).abs() <= 5e-3 + rtol * wanted.abs()).all()
