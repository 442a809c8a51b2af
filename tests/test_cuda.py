"""What only a real GPU can show. Nothing here asserts a speed."""

import pytest
import torch

import hwbench
from edge_parts import uses_fp8
from environments import ROOT
from support import bench, command, evaluate, install, path_with, results_in, softmax, write

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("batch", [1, 32, 64, 200])
def test_sum_lstm_in_every_cluster_shape(batch, dtype):
    for dim in (8, 520, 2048, 4096, 5000, 16384, 40000):
        case = f"sum_lstm[batch={batch},dim={dim},dtype={dtype}]"
        result = evaluate(case, "cuda", bench("cuda"))
        assert (result.status, result.deterministic) == ("passed", True), (case, result.reason)


@pytest.mark.parametrize("cols", [8, 1000, 4096, 12288, 32768, 40000])
def test_rms_norm_at_every_register_depth(cols):
    assert evaluate(f"rms_norm[rows=5,cols={cols}]", "cuda", bench("cuda")).status == "passed"


def test_native_kernels_run_on_torchs_stream():
    ops = hwbench.open_backend("cuda").ops
    x, weight = torch.zeros(4, 256, device="cuda"), torch.ones(256, device="cuda")
    ops.rms_norm(x=x, weight=weight, eps=1e-6)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = ops.rms_norm(x=x.fill_(3), weight=weight, eps=0.0)
    torch.cuda.synchronize()
    torch.testing.assert_close(y, torch.ones_like(y))


def test_the_op_interface_moves_on_to_a_kernel_with_a_gradient():
    x, weight = torch.ones(2, 8, device="cuda"), torch.ones(8, device="cuda", requires_grad=True)
    hwbench.open_backend("cuda").ops.rms_norm(x=x, weight=weight, eps=0.0).sum().backward()
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 2))


def test_tf32_fails_whatever_the_flags_say_and_our_torch_kernel_ignores_them(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    case = "matmul[m=256,n=256,k=256,dtype=float32"
    assert evaluate(f"{case}]", lambda a, b: a @ b, bench("cuda")).status == "failed"
    assert evaluate(f"{case},tf32=true]", lambda a, b: a @ b, bench("cuda")).status == "passed"
    assert evaluate(f"{case}]", "torch", bench("cuda")).status == "passed"


@pytest.mark.parametrize("values", ["normal", "constant", "tied"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_matrix_units_pass_over_a_long_axis(dtype, values):
    case = f"matmul[m=256,n=256,k=16384,dtype={dtype},values={values}]"
    for kernel in ("torch", "triton"):
        assert evaluate(case, kernel, bench("cuda")).reason == ""


def test_a_timed_result_is_complete_and_counts_a_side_stream():
    side = torch.cuda.Stream()

    def kernel(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = softmax(x)
        torch.cuda.current_stream().wait_stream(side)
        return y

    timing = evaluate("softmax", kernel, bench("cuda"), timed=True).timing
    assert timing.timer == "profiler"
    assert min(timing.samples_us) > 0
    assert timing.core_mhz and timing.floor_us and timing.peak_extra_bytes


def test_work_on_the_host_between_two_copies_is_counted():
    timing = evaluate(
        "softmax", lambda x: softmax(x.cpu()).cuda(), bench("cuda"), timed=True
    ).timing
    assert any("computes on the host" in warning for warning in timing.warnings)


def test_a_graph_that_a_kernel_captures_holds_none_of_our_guards():
    kernel, held = hwbench.open_backend("cuda", kernel="triton").ops.softmax, {}

    def graphed(x):
        if not held:
            kernel(x=x)
            held["graph"] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(held["graph"]):
                held["y"] = kernel(x=x)
        held["graph"].replay()
        return held["y"]

    result = evaluate("softmax", graphed, bench("cuda"), timed=True)
    assert result.reason == ""
    assert len(result.timing.launches) == 1, result.timing


def test_lines_that_persist_in_the_cache_are_released_before_a_cold_call(monkeypatch):
    from hwbench_cuda.device import driver

    reset, answers = driver().cuCtxResetPersistingL2Cache, []
    monkeypatch.setattr(driver(), "cuCtxResetPersistingL2Cache", lambda: answers.append(reset()))
    bench("cuda").device.flush_cache()
    assert answers == [0]


def test_any_function_is_timed_with_its_launches():
    x = torch.randn(64, 4096, device="cuda")
    timing = hwbench.time(lambda x: x.softmax(-1).sum(), x)
    assert (timing.timer, len(timing.shares) > 1) == ("profiler", True), timing
    assert hwbench.time(torch.sum, x.cpu()).timer == "wall clock"


def test_the_event_fallback_works(monkeypatch):
    monkeypatch.setattr(bench("cuda").device, "trace", lambda work: [])
    assert evaluate("softmax", "triton", bench("cuda"), timed=True).timing.timer == "events"


def test_torch_compile_really_compiles():
    result = evaluate("sum_lstm[dim=512]", "torch-compile", bench("cuda"), timed=True)
    eager = evaluate("sum_lstm[dim=512]", "torch", bench("cuda"), timed=True)
    assert result.timing.peak_extra_bytes < eager.timing.peak_extra_bytes / 2


def test_simulated_and_compiled_kernels_share_a_process():
    for on in (bench("cuda", "sim"), bench("cuda"), bench("cuda", "sim")):
        assert evaluate("softmax[rows=2,cols=77]", "triton", on).status == "passed"


def test_an_illegal_address_costs_one_result(tmp_path):
    write(
        tmp_path / "wild.py",
        """
        import triton, triton.language as tl

        @triton.jit
        def store_far_away(x):
            tl.store(x + (1 << 44), 0.0)

        def softmax(x):
            if len(x) == 1:
                store_far_away[(1,)](x)
            return x.softmax(-1)
        """,
    )
    cases = ["--case", "softmax[rows=1]", "--case", "softmax[rows=2]"]
    command("run", "--kernel", "wild.py:softmax", *cases, "--json", "out.json", cwd=tmp_path)
    results = results_in(tmp_path / "out.json")
    assert [(r["backend"], r["status"]) for r in results] == [
        ("cuda", "crashed"),
        ("cuda", "passed"),
    ]


def test_the_other_kernels_run_without_cupy(tmp_path):
    write(tmp_path / "cupy.py", "raise ImportError('no CuPy here')")
    out = tmp_path / "out.json"
    done = command("run", "--case", "rms_norm", "--json", out, PYTHONPATH=path_with(tmp_path))
    assert done.returncode == 0
    statuses = {result["kernel"]: result["status"] for result in results_in(out)}
    assert statuses == {"torch": "passed", "triton": "passed", "cuda": "skipped"}
    assert "hwbench-kernels[cuda" in done.stdout


def test_the_backend_of_the_docs_inherits_every_kernel(tmp_path):
    page = (ROOT / "docs/backends.md").read_text()
    source = page.partition("```python\n")[2].partition("```")[0]
    source = source.replace('name = "xpu"', 'name = "mine"').replace("xpu", "cuda")
    install(tmp_path, "mine", source)
    options = ["--backend", "mine", "--suite", "smoke", "--json", tmp_path / "out.json"]
    done = command("run", *options, PYTHONPATH=path_with(tmp_path))
    results = results_in(tmp_path / "out.json")
    # A backend that states no limits is not taken to have FP8 in Triton.
    declined = [r for r in results if r["kernel"] == "triton" and uses_fp8(r["case"])]
    results = [r for r in results if r not in declined]
    assert {r["status"] for r in declined} == {"unsupported"}, done.stdout
    assert {r["status"] for r in results} == {"passed"}, done.stdout
    assert {(r["kernel"], r["timing"]["timer"]) for r in results} == {
        ("torch", "profiler"),
        ("triton", "profiler"),
    }
