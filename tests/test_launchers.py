"""Launchers as they are written for a device. In simulation the target's data answers them."""

import copy
import sys

import pytest
import torch

import hwbench
from hwbench.core.parameters import make_case
from hwbench.core.settings import Settings
from hwbench.plan.catalogue import OwnOps
from hwbench.plan.selection import Selection
from hwbench.plan.user_ops.origins import ModelOrigin
from hwbench.plugins.registry import registry
from hwbench.worker.bench import Bench
from hwbench_portable import Chip, simulate
from support import arguments_of, bench, evaluate, write

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim

CASE = "softmax[rows=2,cols=8,dtype=float32]"
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, y, rows, cols, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        logits = tl.load(x + row * cols + at, mask=at < cols, other=float("-inf"))
        powers = tl.exp(logits - tl.max(logits, 0))
        tl.store(y + row * cols + at, powers / tl.sum(powers, 0), mask=at < cols)
"""
AS_A_TUTORIAL = """
from triton.runtime import driver

DEVICE = driver.active.get_active_torch_device()
CORES = driver.active.utils.get_device_properties(DEVICE.index)["multiprocessor_count"]
IS_HIP = driver.active.get_current_target().backend == "hip"
assert IS_HIP == bool(torch.version.hip) and torch.cuda.is_available()
WARM = torch.zeros(1, 8, device="cuda")
kernel[(1,)](WARM, WARM, 1, 8, 8)

def softmax(x):
    assert x.is_cuda and x.device == DEVICE and x.device.type == "cuda" and WARM[0, 0] == 1 / 8
    assert torch.cuda.get_device_properties(x.device).multi_processor_count == CORES
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    block = 4 if torch.cuda.get_device_capability() == (8, 0) else 8
    with torch.cuda.device(x.device.index):
        kernel[(min(CORES, len(x)),)](x.cuda(), y, *x.shape, block)
    torch.cuda.synchronize()
    return y
"""
FOR_ASCEND = """
import torch_npu
import triton.runtime.driver as driver

CORES = driver.active.utils.get_device_properties(torch.npu.current_device())["num_vectorcore"]

def softmax(x):
    assert x.is_npu and not x.is_cuda and x.device == torch.device("npu:0")
    assert torch_npu.npu.get_device_properties(0).vector_core_num == CORES == 48
    assert driver.active.get_current_target().arch == torch.npu.get_device_name() == "Ascend910B1"
    y = torch.empty(x.shape, device="npu").npu().to("npu")
    kernel[(CORES,)](x, y, *x.shape, 8)
    return y
"""


def sim(backend="cuda", target=None):
    return bench(backend, "sim", target)


def judged(folder, source, on):
    return evaluate(CASE, f"{write(folder / 'mine.py', KERNEL + source)}:softmax", on)


@pytest.mark.parametrize(
    ("backend", "target", "status"),
    [("cuda", "sm_90", "passed"), ("rocm", "gfx942", "passed"), ("cuda", "sm_80", "failed")],
)
def test_a_launcher_takes_the_branch_for_its_target(tmp_path, backend, target, status):
    result = judged(tmp_path, AS_A_TUTORIAL, sim(backend, target))
    assert result.status == status, result.reason


def test_the_npu_twins(tmp_path):
    result = judged(tmp_path, FOR_ASCEND, sim("npu", "Ascend910B1"))
    assert result.status == "passed", result.reason


def test_a_launcher_for_another_vendor_fails_as_it_would_there(tmp_path):
    source = "def softmax(x):\n    assert x.is_cuda, 'needs CUDA'"
    assert judged(tmp_path, source, sim("npu")).reason == "AssertionError: needs CUDA"


@pytest.mark.parametrize(
    ("asking", "lacks"),
    [
        ("torch.cuda.get_device_properties(0).uuid", "the property uuid"),
        ("triton.runtime.driver.active.utils.get_device_properties(0)['sm_clock_rate']", "clock"),
        ("torch.cuda.CUDAGraph()", "torch.cuda.CUDAGraph"),
        ("torch.cuda.Event().elapsed_time(torch.cuda.Event())", "time between two events"),
    ],
)
def test_no_answer_is_made_up(tmp_path, asking, lacks):
    result = judged(tmp_path, f"def softmax(x):\n    {asking}", sim())
    assert (result.status, lacks in result.reason) == ("unsupported", True)


@pytest.mark.parametrize(
    ("made", "given", "status"),
    [
        ("torch.zeros(2, 8)", "TABLE", "failed"),
        ("None", "torch.zeros(2, 8)", "failed"),
        ("torch.zeros(2, 8)", "TABLE.to(x.device)", "passed"),
        ("torch.zeros(2, 8).cuda()", "TABLE", "passed"),
    ],
)
def test_a_file_must_move_its_own_tensors_to_the_device(tmp_path, made, given, status):
    source = f"""
TABLE = {made}

def softmax(x, y):
    kernel[(1,)](x, {given}, *x.shape, 8)
    kernel[(1,)](x, y, *x.shape, 8)
"""
    result = judged(tmp_path, source, sim())
    assert result.status == status, result.reason
    assert status == "passed" or "cannot reach y, which is on the CPU" in result.reason


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_the_device_behaves_as_torchs_own_and_nothing_outlasts_the_call(kind):
    before = dict(vars(torch.Tensor)), type(torch), hasattr(torch, "npu")
    x = torch.ones(2)
    with sim(kind).device.observe():
        device = x.device
        assert isinstance(device, torch.device) and f"{device}" == f"{kind}:0"
        assert device == torch.device(kind, 0) == copy.deepcopy(device) != torch.device(kind)
        assert {device: 1}[torch.device(device)] and device != torch.device("cpu")
        assert torch.empty(1, device="meta").device.type == "meta"
        layer = torch.nn.Linear(2, 2, device=kind).to(kind)
        with device, torch.autocast(kind):
            assert getattr(layer, kind)()(x).dtype == torch.float16
    assert torch.ones(1, device=device).device == x.device == torch.device("cpu")
    assert (dict(vars(torch.Tensor)), type(torch), hasattr(torch, "npu")) == before
    assert "torch_npu" not in sys.modules


@triton.jit
def softmax_kernel(x, y, WIDE: tl.constexpr = tl.float32):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    logits = tl.load(x + at).to(WIDE)
    powers = tl.exp(logits - tl.max(logits, 0))
    tl.store(y + at, powers / tl.sum(powers, 0))


@triton.jit
def gradient_kernel(y, dy, dx, CENTRED: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    p, incoming = tl.load(y + at), tl.load(dy + at)
    tl.store(dx + at, p * (incoming - CENTRED * tl.sum(p * incoming, 0)))


@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize(("centred", "status"), [(1, "passed"), (0, "failed")])
def test_an_autograd_function_is_simulated_both_ways(kind, centred, status):
    with sim(kind).device.emulate():

        class Softmax(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type=kind)
            def forward(ctx, x):
                softmax_kernel[(2,)](x, y := torch.empty_like(x))
                ctx.save_for_backward(y)
                return y

            @staticmethod
            @torch.amp.custom_bwd(device_type=kind)
            def backward(ctx, dy):
                assert dy.device.type == kind
                dx = torch.empty(dy.shape, device=kind)
                gradient_kernel[(2,)](*ctx.saved_tensors, dy, dx, centred)
                return dx

    result = evaluate(CASE.replace("]", ",grad=true]"), lambda x: Softmax.apply(x), sim(kind))
    assert result.status == status, result.reason


@pytest.mark.parametrize(("gives", "status"), [("y", "passed"), ("x.softmax(-1)", "unsupported")])
def test_a_custom_operator_for_the_device(tmp_path, gives, status):
    source = f"""
@torch.library.custom_op("launchers::{status}", mutates_args=(), device_types="cuda")
def operator(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    kernel[(1,)](x, y := torch.empty(x.shape, device="cuda"), *x.shape, 8)
    return {gives}

def softmax(x):
    return operator(x)
"""
    result = judged(tmp_path, source, sim())
    assert result.status == status, result.reason


def test_a_kernelbench_solution(tmp_path):
    problem = """
        import torch
        rows, cols = 2, 8
        class Model(torch.nn.Module):
            def forward(self, x):
                return x.softmax(-1)
        def get_inputs():
            return [torch.randn(rows, cols)]
        def get_init_inputs():
            return []
    """
    solution = """
class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cores = torch.cuda.get_device_properties("cuda").multi_processor_count
        self.register_buffer("spare", torch.zeros(1).cuda())

    def forward(self, x):
        assert x.is_cuda and self.spare.is_cuda, "Tensors must be on CUDA."
        kernel[(self.cores,)](x, y := torch.empty_like(x), *x.shape, 8)
        return y
"""
    on = Bench(Settings("cuda", "sim"))
    on.define({"rows": ModelOrigin(write(tmp_path / "rows.py", problem))})
    case = make_case(on.op("rows"), {})
    result = on.evaluate(case, f"{write(tmp_path / 'new.py', KERNEL + solution)}:ModelNew", False)
    assert result.status == "passed", result.reason


def test_the_reference_may_share_a_file_that_asks_about_the_chip(tmp_path):
    ours = "def reference(x):\n    return x.softmax(-1)\n"
    ours += "def inputs(rows=2):\n    return (torch.randn(rows, 8, device=DEVICE),)\n"
    reference = f"{write(tmp_path / 'both.py', KERNEL + AS_A_TUTORIAL + ours)}:reference"
    selection = Selection(own=OwnOps(reference, settings=Settings("cuda", "sim")))
    on = Bench(Settings("cuda", "sim"))
    on.define(selection.catalogue.origins)
    case = make_case(on.op("reference"), {})
    result = on.evaluate(case, reference.replace(":reference", ":softmax"), False)
    assert result.status == "passed", result.reason


def on_chip(**fields):
    on = Bench(Settings("cuda", "sim"))
    on.device = simulate(Chip("acme1", **fields))
    return on


def test_a_missing_dtype_fails_a_users_kernel_and_not_a_built_in_one():
    on = on_chip(missing_dtypes=("bfloat16", "float64"))
    narrow = CASE.replace("float32", "bfloat16")
    assert evaluate(CASE, "triton", on).status == "passed"
    declined = evaluate(narrow, "triton", on)
    assert (declined.status, declined.reason) == ("unsupported", "acme1 does not have bfloat16")
    for case, wide, name in ((narrow, tl.float32, "bfloat16"), (CASE, tl.float64, "float64")):
        result = evaluate(case, lambda x, y, wide=wide: softmax_kernel[(2,)](x, y, wide), on)
        assert result.status == "failed"
        assert f"uses {name}, which acme1 does not have" in result.reason
    # Its arguments are all floats, but it works out addresses in 64 bits.
    inside = evaluate(CASE, "triton", on_chip(missing_dtypes=("int64",)))
    assert (inside.status, "uses int64" in inside.reason) == ("unsupported", True)


def test_a_real_device_with_those_limits_declines_too():
    device = hwbench.Device()
    device.name, device.limits = "acme1", Chip("acme1", missing_dtypes=("bfloat16",)).limits
    kernels = registry().kernels(registry().backend("cpu"))
    function = next(k for k in kernels if (k.op, k.name) == ("softmax", "torch")).load(device)
    x = arguments_of(CASE)["x"]
    torch.testing.assert_close(function(x=x), x.softmax(-1))
    with pytest.raises(NotImplementedError, match="acme1 does not have bfloat16"):
        function(x=x.bfloat16())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limits": {"row_blocks": 8}}, "Did you mean row_block"),
        ({"missing_dtypes": ("bfloat",)}, "Did you mean bfloat16"),
        ({"missing_dtypes": "bfloat16"}, "must be a tuple"),
        ({"max_grid": (65535,)}, "three sides"),
    ],
)
def test_a_mistake_in_a_chip_is_named(fields, message):
    with pytest.raises(hwbench.UsageError, match=message):
        Chip("acme1", **fields)
