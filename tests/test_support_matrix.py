"""What each kernel supports, and a set of problems' scores, in the reports."""

import csv

import pytest

import hwbench
from hwbench.core.settings import Settings
from hwbench.plan.selection import Selection
from hwbench.plan.steps import plan
from hwbench.plugins.registry import Registry, registry
from hwbench.report import csv as csv_report
from hwbench.report import html, markdown
from hwbench.report.overview import Overview
from hwbench.runner.description import describe_run
from hwbench.runner.executor import Pool
from hwbench.runner.placement import Placement
from made_up import report, result, timing
from support import bench, install


def of(op, dtype, **fields):
    return result(1, op=op, case=f"{op}[rows=1,{dtype}]", **fields)


def overview(*results):
    return Overview({"run": report(list(results))})


def test_each_op_kernel_and_dtype_has_a_cell():
    made = overview(
        of("rope", "dtype=float16"),
        of("rope", "dtype=float16", status="failed"),
        of("rope", "dtype=bfloat16", status="unsupported"),
        of("rope", "dtype=float16", kernel="torch", also_passes="all zeros"),
        *(of("dequantize", f"format=q{bits}") for bits in range(2, 9)),
    )
    lines = markdown.render(made).splitlines()
    assert {
        "| Op | Kernel | `bfloat16` | `float16` |",
        "| `rope` | `torch` |  | 1 passed, showing nothing |",
        "| `rope` | `triton` | 1 unsupported | **1 passed, 1 failed** |",
        "| Op | Dtype | `triton` |",
        "| `dequantize` | `q8` | 1 passed |",
    } <= set(lines)
    section = html.render(made).partition('id="support"')[2].partition("</section>")[0]
    assert '<span class="count bad">1 passed, 1 failed</span>' in section
    dtypes = [row["dtype"] for row in csv.DictReader(csv_report.render(made).splitlines())]
    assert dtypes[1:5] == ["float16", "bfloat16", "float16", "q2"]


def test_the_page_gives_fast_p():
    made = overview(of("a", "dtype=float32"), of("b", "dtype=float32", status="failed"))
    made.results[0].timing = timing(5, speedup=1.2)
    made.results[0].timing.tflop_per_s = None
    made.runs["run"].environment.problem_set = ["a", "b"]
    assert "fast_0 50%, fast_0.5 50%, fast_1 50%, fast_1.5 0%, fast_2 0%" in html.render(made)


def test_an_op_with_no_kernel_is_not_called_unknown(monkeypatch):
    cpu = registry().backend("cpu")
    only = [kernel for kernel in registry().kernels(cpu) if kernel.op == "rope"]
    monkeypatch.setitem(registry()._kernels, "cpu", only)
    ops = hwbench.open_backend("cpu").ops
    with pytest.raises(AttributeError, match=r"^cpu has no kernel for softmax, only for rope$"):
        _ = ops.softmax
    with pytest.raises(AttributeError, match="unknown op 'rop'"):
        _ = ops.rop
    settings = Settings("cpu")
    with pytest.raises(hwbench.UsageError, match=r"^cpu has no kernel for softmax: name one"):
        plan(Selection("softmax"), settings, cpu, None)

    made, selection = report([result(1, backend="cpu", device="cpu:0")]), Selection()
    pool = Pool(made.environment, [], plan(selection, settings, cpu, None))
    made.environment = describe_run(settings, Placement(), selection, [pool], [])
    assert made.environment.without_kernel == {"cpu": [op for op in registry().ops if op != "rope"]}
    for view in (html, markdown):
        assert f"cpu has no kernel for {next(iter(registry().ops))}, " in view.render(
            Overview({"": made})
        )


def test_a_plugins_version_is_in_the_results(tmp_path, monkeypatch):
    install(tmp_path, "acme_chip", "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry(), "versions", Registry().versions)
    assert bench().environment().versions["acme_chip"] == "1.0"
