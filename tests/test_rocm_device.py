"""The ROCm device path: against a stand-in for HIP, and against a real hipRTC that has no GPU."""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.autograd import DeviceType

from hwbench import Unavailable, UsageError
from hwbench.core.settings import Settings
from hwbench.plugins.opening import open_device
from hwbench.plugins.registry import registry
from hwbench.timing.timers import Subject, timers_for
from hwbench_rocm import runtime
from npu_stand_in import Npu
from support import write
from toolchains import need


@pytest.fixture(scope="module")
def stand_in_file(tmp_path_factory):
    need(shutil.which("cc"), "a C compiler")
    path = tmp_path_factory.mktemp("torch lib") / "libamdhip64.so.7"
    source = Path(__file__).with_name("hip_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", path], check=True)
    return path


@pytest.fixture
def hip(stand_in_file, tmp_path, monkeypatch):
    """Device 1 of a machine whose tensors, for the stand-in's sake, lie on the host."""
    library = ctypes.CDLL(shutil.copy(stand_in_file, tmp_path / "stand-in.so"))
    state = SimpleNamespace(library=library, stream=0x7F0000001000, made_current=[])

    @contextmanager
    def device(index):
        state.made_current.append(index)
        yield

    properties = SimpleNamespace(
        name="stand-in",
        L2_cache_size=4 << 20,
        total_memory=192 << 30,
        multi_processor_count=304,
        gcnArchName="gfx942:xnack-",
    )
    module = SimpleNamespace(
        device_count=lambda: 2,
        set_device=lambda index: None,
        device=device,
        get_device_properties=lambda index: properties,
        current_stream=lambda index: SimpleNamespace(cuda_stream=state.stream + index),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(runtime, "library", lambda name: library)
    backend, state.device = open_device(Settings("rocm", device=1))
    state.device.torch_device = "cpu"
    (state.kernel,) = (
        k for k in registry().kernels(backend) if (k.op, k.name) == ("rms_norm", "hip")
    )
    state.calls = lambda: (
        (ctypes.c_char * 4096).in_dll(library, "calls").value.decode().splitlines()
    )
    return state


def test_a_kernel_is_compiled_once_and_launched_on_torchs_current_stream(hip):
    x, weight = torch.zeros(3, 40)[:, :32], torch.zeros(32)
    function, expected = hip.kernel.load(hip.device), ["compile --offload-arch=gfx942", "destroy"]
    for hip.stream in (0x7F0000001000, 0x7F0000002000):
        y = function(x=x, weight=weight, eps=0.25)
        pointers = " ".join(hex(tensor.data_ptr()) for tensor in (x, weight, y))
        expected.append(f"launch 3,1,1 256,1,1 0 {hip.stream + 1:#x}: {pointers} 40 32 0.25")
    assert hip.calls() == expected
    assert set(hip.made_current) == {1}


def test_an_error_code_is_explained_and_not_left_for_torch(hip):
    ctypes.c_int.in_dll(hip.library, "launch_status").value = 701
    with pytest.raises(RuntimeError, match="hipModuleLaunchKernel failed with 701: too many"):
        hip.kernel.load(hip.device)(x=torch.zeros(1, 8), weight=torch.zeros(8), eps=1.0)
    assert hip.library.hipGetLastError() == 0


def test_a_users_file_that_does_not_compile_quotes_hiprtc(hip, tmp_path):
    with pytest.raises(UsageError, match=r"k\.hip does not compile: k\.hip:1:2: error: no good$"):
        hip.device.load_source(write(tmp_path / "k.hip", "#error"), "kernel")
    assert hip.calls()[-1] == "destroy"


def test_a_users_arguments_are_checked_once_before_the_launch(hip, tmp_path):
    start = hip.device.load_source(write(tmp_path / "k.hip", "// fine"), "rms_norm")
    for _ in range(2):
        start([1], [1], [None, None, None, np.int64(1), np.int64(2), np.float32(3)])
    steps = [call.split()[0] for call in hip.calls()]
    assert steps == ["compile", "destroy"] * 2 + ["launch"] * 2


def test_a_chip_without_matrix_instructions_skips_the_hip_kernels(hip):
    hip.device.target = type(hip.device.target)("gfx1030")
    with pytest.raises(Unavailable, match="need a CDNA chip"):
        hip.kernel.load(hip.device)


def test_times_come_from_the_profiler_and_else_from_events(hip, monkeypatch):
    streams, trace = Npu(), []
    vars(hip.device.module).update(Event=streams.Event, synchronize=streams.synchronize)

    def note(name, start, length, device=DeviceType.CUDA, annotation=False):
        facts = {"name": name, "start_ns": start, "duration_ns": length, "device_type": device}
        facts["is_user_annotation"] = annotation
        trace.append(SimpleNamespace(**{fact: Mock(return_value=v) for fact, v in facts.items()}))

    def launch(name, length):
        # Beside the kernel, torch's profiler lists the host's call and any range around it.
        note(name, start := 100_000 * len(trace), length)
        note("hipLaunchKernel", start + 1, 9_000, DeviceType.CPU)
        note("a range", start + 1, 50_000, annotation=True)
        streams.launch(name, length)

    @contextmanager
    def profile(use_device, **_):
        assert use_device == "cuda"
        yield SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: trace))

    monkeypatch.setattr("hwbench.core.device._profile", profile)
    profiler, events = timers_for(hip.device)
    profiler._marker = SimpleNamespace(bitwise_not_=lambda: launch("bitwise_not", 1_500))
    calls = [Subject(lambda: launch("kernel", 2_001), prepare=lambda: launch("flush", 30_000))]
    for timer, name in ((profiler, "profiler"), (events, "events")):
        (reading,) = timer.measure(calls)
        assert (timer.name, reading.microseconds) == (name, pytest.approx(2.001))


def python(code, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_libraries_are_the_copies_that_torch_loaded(stand_in_file):
    rtc = shutil.copy(stand_in_file, stand_in_file.with_name("libhiprtc.so.7"))
    code = """if True:
        import ctypes, sys
        from hwbench_rocm.runtime import Unavailable, library
        try:
            library("amdhip64")
        except Unavailable as error:
            print(error)
        ctypes.CDLL(sys.argv[1])
        print(library("amdhip64")._name, library("hiprtc")._name, sep="\\n")
    """
    missing, *found = python(code, stand_in_file)
    assert "has loaded no libamdhip64" in missing
    assert found == [str(stand_in_file), str(rtc)]


WITH_REAL_HIPRTC = """if True:
    import ctypes, sys
    # Before torch, which would load an older libstdc++ than it may need.
    ctypes.CDLL(sys.argv[1])
    from pathlib import Path
    from hwbench import UsageError
    from hwbench_portable.parameters import parameter_checks
    from hwbench_rocm import runtime
    from hwbench_rocm.programs import HipProgram
    from toolchains import hip_programs

    # This release of hipRTC does not know gfx950.
    for target in ("gfx1201", "gfx1100", "gfx942"):
        for program in {p.entry: p for p in hip_programs(target, "smoke")}.values():
            code, name = runtime.compile_program(program, target)
            print(target, name.decode(), code[1:4].decode(), target.encode() in code)

    def checked(*types):
        fill = HipProgram(Path(sys.argv[2]), "fill<int>")
        return runtime.compile_program(fill, "gfx942", parameter_checks(fill.entry, types))

    print(checked("pointer")[1].decode())
    for attempt in (
        lambda: checked("int64"),
        lambda: checked(),
        lambda: runtime.compile_program(HipProgram(Path(sys.argv[2]), "absent"), "gfx942"),
        lambda: runtime.Function(code, name),
    ):
        try:
            attempt()
        except (UsageError, RuntimeError) as error:
            print(" ".join(str(error).split()))
"""


@pytest.mark.slow
def test_a_real_hiprtc_builds_every_kernel(tmp_path):
    folder = Path(os.environ.get("HWBENCH_TEST_ROCM", "/opt/rocm"))
    need((library := folder / "lib/libamdhip64.so").exists(), "HIP in HWBENCH_TEST_ROCM")
    source = (
        "#include <hip/hip_runtime.h>\ntemplate <class T> __global__ void fill(T* y) { *y = 1; }"
    )
    tests = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    *built, lowered, wrong_type, too_few, refused, no_device = python(
        WITH_REAL_HIPRTC, library, write(tmp_path / "k.hip", source), PYTHONPATH=tests
    )
    ops = ["sum_lstm", "rms_norm", "quant_matvec", "swin_stage"]
    assert sorted(built) == sorted(
        f"{target} {op} ELF True" for target in ("gfx1201", "gfx1100", "gfx942") for op in ops
    )
    assert lowered == "_Z4fillIiEvPT_"
    assert "parameter 1 is no int64" in wrong_type and "does not have 0 parameters" in too_few
    assert "does not compile" in refused and "absent" in refused
    assert no_device.startswith("hipModuleLoadData failed with 100: no ROCm-capable device")
