"""What each kernel supports, and a set of problems' scores, in the reports."""

import csv

from hwbench.report import csv as csv_report
from hwbench.report import html, markdown
from hwbench.report.overview import Overview
from made_up import report, result, timing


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
