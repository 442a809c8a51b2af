"""Launchers with a side stream: each lacks one wait and fails, and passes with it."""

import pytest
import torch

import hwbench
from simulating import fault_of, line_of, simulated
from support import bench, evaluate, write

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim


@triton.jit
def double(x, y, start=0, COUNT: tl.constexpr = 4):
    at = start + tl.arange(0, COUNT)
    tl.store(y + at, 2 * tl.load(x + at))


def forked(gpu):
    side = gpu.Stream()
    side.wait_stream(gpu.current_stream())
    return side


def inputs_unready(gpu, x, y, waits):
    side = forked(gpu) if waits else gpu.Stream()
    with gpu.stream(side):
        double[(1,)](2 * x, y)
    gpu.current_stream().wait_stream(side)


def never_joined(gpu, x, y, waits):
    with gpu.stream(side := forked(gpu)):
        double[(1,)](2 * x, y)
    if waits:
        side.synchronize()


def read_too_soon(gpu, x, y, waits):
    side, half = forked(gpu), torch.empty_like(x)
    with gpu.stream(side):
        double[(1,)](x, half)
    if waits:
        gpu.current_stream().wait_event(side.record_event())
    double[(1,)](half, y)
    gpu.synchronize()


def event_recorded_too_soon(gpu, x, y, waits):
    done = gpu.Event()
    with forked(gpu):
        done.record()
        double[(1,)](x, y)
        if waits:
            done.record()
    done.wait()
    y.mul_(2)
    gpu.synchronize()


def overwritten_while_read(gpu, x, y, waits):
    scratch = 2 * x
    with gpu.stream(side := forked(gpu)):
        double[(1,)](scratch, y)
    if waits:
        gpu.current_stream().wait_stream(side)
    scratch[2:].zero_()
    gpu.synchronize()


def parts_overlap(gpu, x, y, waits):
    x = 2 * x
    streams = forked(gpu), forked(gpu)
    for start, stream in zip((0, 2), streams, strict=True):
        with gpu.stream(stream):
            double[(1,)](x, y, start, 2 if waits or start else 4)
    for stream in streams:
        gpu.current_stream().wait_stream(stream)


def host_waits_for_the_wrong_stream(gpu, x, y, waits):
    side = forked(gpu)
    with gpu.stream(side):
        half = 2 * x
        if waits:
            half.cpu()
    x[0].item()
    double[(1,)](half, y)


def upload_unfinished(gpu, x, y, waits):
    pinned = (2 * x).cpu().pin_memory()
    with gpu.stream(gpu.Stream()):
        half = pinned.to(x.device, non_blocking=not waits)
    double[(1,)](half, y)


def freed_while_in_use(gpu, x, y, waits):
    half = 2 * x
    with gpu.stream(side := forked(gpu)):
        double[(1,)](half, y)
    if waits:
        half.record_stream(side)
    del half
    torch.zeros_like(x)
    gpu.current_stream().wait_stream(side)


LOADS, STORES = (
    f"double at {line_of(double, 'tl.store')} in program (0, 0, 0) {verb} it"
    for verb in ("loads", "stores")
)
SAID = {
    inputs_unready: "earlier work stores it on the caller's stream, torch's mul at test_simulated",
    never_joined: f"returns with work on y unfinished: {STORES} on side stream",
    read_too_soon: f"race between streams on x[0]: {STORES} on side stream",
    event_recorded_too_soon: f"race between streams on y[0]: {STORES} on side stream",
    overwritten_while_read: f"race between streams on x[2]: {LOADS} on side stream",
    parts_overlap: f"race between streams on y[2]: {STORES} on side stream",
    host_waits_for_the_wrong_stream: f"{LOADS} on the caller's stream, and nothing orders the two",
    upload_unfinished: f"{LOADS} on the caller's stream, and nothing orders the two",
    freed_while_in_use: f"a tensor that was freed while {LOADS} on side stream",
}


@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize("launcher", SAID, ids=lambda launcher: launcher.__name__)
def test_a_missing_wait_is_named_and_its_twin_passes(launcher, kind):
    x, y = torch.arange(4.0), torch.zeros(4)
    assert SAID[launcher] in fault_of(
        lambda: launcher(getattr(torch, kind), x, y, False), kind, y=y
    )
    with simulated(kind, y=y.zero_()):
        launcher(getattr(torch, kind), x, y, True)
    assert y.tolist() == [0, 4, 8, 12]


@pytest.mark.parametrize(
    "copy",
    [
        lambda y, later: y.to("cpu", non_blocking=later),
        lambda y, later: torch.empty(4, device="cpu", pin_memory=True).copy_(y, non_blocking=later),
        lambda y, later: torch.ones(4, device="cpu").to(device=y.device, non_blocking=later),
    ],
)
def test_the_host_waits_for_a_copy_unless_it_is_non_blocking(copy):
    x, y = torch.ones(4), torch.zeros(4)

    def judged(non_blocking):
        with bench("cuda", "sim", None).device.observe() as seen:
            seen.outputs = {"y": y}
            with torch.cuda.StreamContext(forked(torch.cuda)):
                double[(1,)](x, y)
                copy(y, non_blocking)

    judged(non_blocking=False)
    with pytest.raises(hwbench.KernelFault, match="returns with work on y unfinished"):
        judged(non_blocking=True)


def read_before_it_arrives(gpu, x, y, waits):
    host = (2 * x).to("cpu", non_blocking=True)
    if waits:
        gpu.current_stream().synchronize()
    double[(1,)](torch.tensor(host.tolist(), device=x.device), y)


def summed_before_it_arrives(gpu, x, y, waits):
    host = torch.zeros_like(x, device="cpu", pin_memory=True).add_(1)
    host.copy_(2 * x, non_blocking=True)
    arrived = gpu.current_stream().record_event()
    double[(1,)](2 * x, y)
    if waits:
        arrived.synchronize()
    host.sum()


def refilled_while_it_is_sent(gpu, x, y, waits):
    host = (2 * x).cpu().pin_memory()
    double[(1,)](host.to(x.device, non_blocking=not waits), y)
    host[0].item()
    host[1:].zero_()


def read_while_a_kernel_stores(gpu, x, y, waits):
    host = torch.empty(4, device="cpu", pin_memory=True)
    double[(1,)](x, host)
    double[(1,)](2 * x, y)
    if waits:
        gpu.synchronize()
    host.numpy()


SAID_OF_THE_HOST = {
    read_before_it_arrives: "loads it on the host, which has not waited",
    summed_before_it_arrives: "stores it on the caller's stream, and torch's sum at test_simulated",
    refilled_while_it_is_sent: "loads it on the caller's stream, and torch's zero_ at test_simul",
    read_while_a_kernel_stores: f"a race on y[0] in pinned memory: {STORES} on the caller's stream",
}


@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize("launcher", SAID_OF_THE_HOST, ids=lambda launcher: launcher.__name__)
def test_the_host_must_wait_before_it_uses_pinned_memory(launcher, kind):
    x, y, device = torch.arange(4.0), torch.zeros(4), bench(kind, "sim", None).device
    with pytest.raises(hwbench.KernelFault) as caught, device.observe():
        launcher(getattr(torch, kind), x, y, False)
    assert SAID_OF_THE_HOST[launcher] in str(caught.value)
    y.zero_()
    with device.observe():
        launcher(getattr(torch, kind), x, y, True)
    assert y.tolist() == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("pins", "waits", "status"),
    [
        (True, "id", "failed"),
        (True, "torch.cuda.Event.synchronize", "passed"),
        (False, "id", "passed"),
    ],
)
def test_a_pinned_buffer_that_a_file_keeps_may_still_be_in_use(tmp_path, pins, waits, status):
    source = f"""
        import torch, triton, triton.language as tl

        STAGE, SENT = torch.empty(1, pin_memory={pins}), torch.cuda.Event()

        @triton.jit
        def kernel(x, y, scale):
            powers = tl.exp(tl.load(x + tl.arange(0, 8)) * tl.load(scale))
            tl.store(y + tl.arange(0, 8), powers / tl.sum(powers, 0))

        def softmax(x, y):
            {waits}(SENT)
            scale = STAGE.fill_(1).to(x.device, non_blocking=True)
            SENT.record()
            kernel[(1,)](x, y, scale)
    """
    kernel = f"{write(tmp_path / 'staged.py', source)}:softmax"
    result = evaluate("softmax[rows=1,cols=8,dtype=float32]", kernel, bench("cuda", "sim", None))
    assert result.status == status, result.reason
    assert status == "passed" or "in pinned memory" in result.reason


SENT, FETCHED = "host.cuda(non_blocking=True)", "host.copy_(x, non_blocking=True)"


def called(*calls):
    """Each is a launcher's text. They share a pinned tensor."""
    device = bench("cuda", "sim", None).device
    names = {"torch": torch, "x": torch.ones(4), "cpu": "cpu"}
    for call in ("host = torch.zeros(4, pin_memory=True)", *calls):
        with device.observe():
            exec(call, names)


@pytest.mark.parametrize(
    "call",
    [
        "host[0] = 1; host.tolist()",
        "host[[0, 1]] = 2.0; host.tolist()",
        "host[:] = x; host.tolist()",
        "host[0] = x[1]; host[0].item()",
        "x[:] = host; host.zero_()",
        "x[0] = host[0]; host.zero_()",
        "host.type(torch.cuda.HalfTensor); host.zero_()",
        "host.add_(torch.ones(4, device=cpu)); host.tolist()",
        "torch.ones(4, device=cpu).pin_memory().tolist()",
        f"{FETCHED}; assert host.pin_memory() is host",
    ],
)
def test_the_hosts_own_work_and_its_blocking_copies_are_over_at_once(call):
    called(call)


@pytest.mark.parametrize(
    "calls",
    [
        [f"{SENT}; host[0] = 1"],
        [f"{SENT}; host[:] = 1"],
        [f"{SENT}; host[[0, 1]] = 2.0"],
        [f"{FETCHED}; host[[0, 1]]"],
        [f"{FETCHED}; x * host[0]"],
        [f"host = torch.zeros(4, device=cpu, pin_memory=True); {FETCHED}; host.sum()"],
        ["[half.cuda(non_blocking=True) for half in host.chunk(2)]", "host[:2].zero_()"],
    ],
)
def test_each_way_to_use_pinned_memory_needs_the_wait(calls):
    with pytest.raises(hwbench.KernelFault, match="in pinned memory"):
        called(*calls)


def test_work_on_the_cpu_is_in_no_stream():
    x, y = torch.ones(4), torch.zeros(4)
    with bench("cuda", "sim", None).device.observe():
        with forked(torch.cuda) as side:
            double[(1,)](x, y)
            done = side.record_event()
            torch.arange(3).sum()
        done.wait()
    assert y.tolist() == [2] * 4


@pytest.mark.parametrize(("waits", "status"), [("SIDE.wait_stream", "passed"), ("id", "failed")])
def test_a_stream_that_a_file_keeps_waits_in_every_call(tmp_path, waits, status):
    source = f"""
        import torch, triton, triton.language as tl

        SIDE = torch.cuda.Stream()
        torch.cuda.synchronize()

        @triton.jit
        def kernel(x, y):
            powers = tl.exp(tl.load(x + tl.arange(0, 8)))
            tl.store(y + tl.arange(0, 8), powers / tl.sum(powers, 0))

        def softmax(x, y):
            compiled = kernel.warmup(x, y, grid=(1,))
            {waits}(torch.cuda.current_stream())
            compiled[(1, 1, 1)](x, y, stream=SIDE.cuda_stream)
            torch.cuda.current_stream().wait_stream(SIDE)
    """
    kernel = f"{write(tmp_path / 'side.py', source)}:softmax"
    result = evaluate("softmax[rows=1,cols=8,dtype=float32]", kernel, bench("cuda", "sim", None))
    assert result.status == status, result.reason
    assert status == "passed" or "has a race between streams on x[0, 0]" in result.reason
