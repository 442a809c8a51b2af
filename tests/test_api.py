import pytest
import torch

import hwbench
from hwbench.api.interface import Ops
from hwbench.plugins.registry import registry
from support import rms_norm, softmax


def test_check_tries_the_hard_inputs_by_default():
    assert len(hwbench.check("rms_norm", rms_norm, backend="cpu").results) > 50
    with pytest.raises(AssertionError, match="eps=3e-05"):
        hwbench.check("rms_norm", lambda x, weight, eps: rms_norm(x, weight, 1e-6), backend="cpu")


def forgets_the_last_row(x, y):
    y[:-1] = softmax(x)[:-1]


def test_check_raises_the_whole_diagnosis():
    with pytest.raises(AssertionError) as raised:
        hwbench.check("softmax", forgets_the_last_row, backend="cpu", case="softmax[rows=3,cols=5]")
    message = str(raised.value)
    assert "y[2, 0] is nan, expected 0." in message
    assert "where: last row (2); never written" in message
    assert "smallest failing case: softmax[rows=1,cols=1,dtype=float16]" in message
    assert f"--kernel {__file__}:forgets_the_last_row --case 'softmax[rows=3,cols=5," in message


def test_check_does_not_pass_a_kernel_that_declines_everything():
    def declines(x):
        raise NotImplementedError

    with pytest.raises(AssertionError, match="nothing was checked"):
        hwbench.check("softmax", declines, backend="cpu", suite="smoke")


def test_the_op_interface():
    ops = hwbench.open_backend("cpu").ops
    y = ops.rms_norm(x=torch.tensor([[3.0, 4.0]]), weight=torch.ones(2), eps=3.5)
    assert y.tolist() == [[0.75, 1.0]]
    with pytest.raises(hwbench.UsageError, match="keywords x, weight, eps"):
        ops.rms_norm(x=y)
    with pytest.raises(AttributeError, match="Did you mean softmax"):
        _ = ops.sofmax


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cdua"}, "Did you mean cuda"),
        ({"op": "matmull"}, "Did you mean matmul"),
        ({"suite": "egde"}, "Did you mean edge"),
        ({"mode": "simulate"}, "Valid: device, sim"),
        ({"mode": "sim"}, "needs a --backend with a simulator"),
        ({"backend": "npu", "mode": "sim", "test": "performance"}, "cannot measure performance"),
        ({"target": "gfx942"}, "add --mode sim"),
        ({"op": "softmax", "case": "matmul"}, "is not a case of"),
        ({"kernel": softmax}, "use hwbench.check"),
        ({"kernel": "torch", "bitwise": True}, "give --kernel twice"),
        ({"timeout": 0}, "timeout"),
        ({"rtol": -1}, "rtol"),
        ({"json": "no/such/folder/out.json"}, "cannot write"),
    ],
)
def test_run_refuses_bad_options(options, message):
    with pytest.raises(hwbench.UsageError, match=message):
        hwbench.run(**options)


def test_run_returns_the_report_with_speed_ups():
    report = hwbench.run(backend="cpu", kernel="support:softmax", case="softmax[cols=64]")
    (result,) = report.results
    assert (result.kernel, result.status, report.exit_status) == ("support:softmax", "passed", 0)
    assert result.timing.speedup == result.timing.baseline_us / result.timing.median_us


def test_a_kernel_that_yields_goes_behind_all_but_the_baseline():
    def kernel(name, takes=lambda x: True, **fields):
        def softmax(x):
            if not takes(x):
                raise NotImplementedError
            return name

        return hwbench.Kernel(op="softmax", name=name, load=lambda _: softmax, **fields)

    native = kernel("native", yields=lambda x: x < 10)
    others = [kernel("triton", takes=lambda x: x > 1), kernel("torch", baseline=True)]
    ops = Ops(hwbench.Device(), [native, *others])
    assert [ops.softmax(x=x) for x in (1, 5, 10)] == ["native", "triton", "native"]
    assert Ops(hwbench.Device(), [native]).softmax(x=5) == "native"


def test_a_backward_kernel_may_overwrite_an_input_that_was_saved_for_it():
    @hwbench.overwrites("x")
    def backward(x, y, grad_y):
        return x.copy_(y * (grad_y - (y * grad_y).sum(-1, keepdim=True)))

    kernel = hwbench.with_backward(lambda x: x.softmax(-1), backward)
    ops = Ops(hwbench.Device(), [hwbench.Kernel(op="softmax", name="own", load=lambda _: kernel)])
    x = torch.randn(2, 8, requires_grad=True)
    found, wanted = (torch.autograd.grad(y[0, 0], x) for y in (ops.softmax(x=x * 1), x.softmax(-1)))
    torch.testing.assert_close(found, wanted)


def test_cudas_dequantize_yields_on_large_matrices_and_codebooks():
    kernels = registry().kernels(registry().backend("cuda"))
    (native,) = [k for k in kernels if (k.op, k.name) == ("dequantize", "cuda")]
    blocks = [torch.empty(rows, 1440, dtype=torch.uint8, device="meta") for rows in (67, 8192)]
    assert [native.yields(blocks=x, format="Q4_K") for x in blocks] == [False, True]
    assert native.yields(blocks=blocks[0], format="IQ2_XXS")


def test_cudas_w4a16_matmul_yields_on_a_long_prompt_unless_the_weights_are_huge():
    kernels = registry().kernels(registry().backend("cuda"))
    (native,) = [k for k in kernels if (k.op, k.name) == ("w4a16_matmul", "cuda")]
    shapes = {(256, 12288): False, (1024, 1024): False, (2048, 12288): True, (2048, 151936): False}
    for (m, n), expected in shapes.items():
        a, codes = torch.empty(m, 4096, device="meta"), torch.empty(n, 2048, device="meta").byte()
        assert native.yields(a=a, codes=codes, scales=None, format="int4") == expected


def test_cudas_sampling_yields_on_many_short_rows():
    kernels = registry().kernels(registry().backend("cuda"))
    yields = {k.op: k.yields for k in kernels if k.name == "cuda"}

    def choices(*shape):
        logits = torch.empty(shape, device="meta")
        plain = {"logits": logits, "uniform": None, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        changes = ({"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": logits})
        return [yields["argmax"](logits=logits), *(yields["sample"](**plain | c) for c in changes)]

    assert choices(16384, 16) == [True, True, True, True, False]
    assert choices(16384, 256) == [True, True, True, False, False]
    assert choices(1, 256) == [False, False, True, False, False]
    assert not any(choices(16384, 151936) + choices(16))
