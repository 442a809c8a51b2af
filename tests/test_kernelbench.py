import math
import shlex

import pytest

import hwbench
from hwbench import UsageError
from hwbench.formats.kernelbench import ProblemFile, solves
from hwbench.plan.user_ops.scaling import scaled_down
from hwbench.report.scores import fast_p, problem_scores
from support import command, write

LINEAR = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, features, hidden, groups):
            super().__init__()
            self.first = nn.Linear(features, hidden)
            self.norm = nn.GroupNorm(groups, hidden)
            self.drop = nn.Dropout(0.5)
            self.second = nn.Linear(hidden, hidden)

        def forward(self, x):
            return self.second(self.drop(self.norm(self.first(x)))).relu()

    batch = 8
    features, hidden = 3 * 8, 32
    groups = 2
    shape = (batch, features)

    def get_inputs():
        return [torch.rand(*shape)]

    def get_init_inputs():
        return [features, hidden, groups]
"""


def test_a_problems_numbers_are_found_and_what_follows_from_them_follows(tmp_path):
    file = ProblemFile(write(tmp_path / "p.py", LINEAR + "    window = (64, 3)\n    h = w = 20\n"))
    sizes = {"batch": 8, "features": 24, "hidden": 32, "window_0": 64, "h": 20, "w": 20}
    assert (file.sizes, file.settings) == (sizes, {"groups": 2, "window_1": 3})
    module = file.executed({"features": 5, "window_0": 7, "w": 1})
    assert (module.shape, module.window, module.h, module.w) == ((8, 5), (7, 3), 20, 1)


def test_a_file_that_is_no_problem_says_why(tmp_path):
    with pytest.raises(UsageError, match="is not Python: SyntaxError"):
        ProblemFile(write(tmp_path / "p.py", "class Model(:"))
    with pytest.raises(UsageError, match="does not define get_init_inputs or get_inputs"):
        ProblemFile(write(tmp_path / "p.py", "class Model: pass")).executed({})


@pytest.mark.parametrize(
    ("solution", "expected"),
    [
        ("mine/19_ReLU.py", True),
        ("mine/level2/19_ReLU.py", False),
        ("run/level_1_problem_19_sample_3_kernel.py", True),
        ("run/level_2_problem_19_sample_0_kernel.py", False),
        ("run/level_1_problem_1_sample_0_kernel.py", False),
    ],
)
def test_solutions_are_matched_by_name(tmp_path, solution, expected):
    assert solves(tmp_path / solution, tmp_path / "level1" / "19_ReLU.py") is expected


def test_sizes_are_halved_in_turn_and_keep_what_the_problem_needs():
    def product(sizes):
        return math.prod(sizes.values())

    def square(sizes):
        return product(sizes) if sizes["a"] == sizes["b"] else None

    stated = {"a": 1024, "b": 1024, "c": 64}
    assert scaled_down(stated, product, 2**26) == stated
    assert scaled_down(stated, product, 2**25) == {"a": 512, "b": 1024, "c": 64}
    assert scaled_down(stated, product, 2**16) == {"a": 64, "b": 64, "c": 16}
    assert scaled_down(stated, square, 2**25) == {"a": 512, "b": 512, "c": 64}
    assert scaled_down(stated, product, 2**16, ["a"]) == {"a": 1024, "b": 8, "c": 8}
    assert scaled_down(stated, product, 1) == {"a": 2, "b": 2, "c": 2}


# It draws its weights in another order, so the seed alone would give it other ones.
REORDERED = """
    from torch import nn

    class ModelNew(nn.Module):
        def __init__(self, features, hidden, groups):
            super().__init__()
            self.second = nn.Linear(hidden, hidden)
            self.norm = nn.GroupNorm(groups, hidden)
            self.first = nn.Linear(features, hidden)

        def forward(self, x):
            return self.second(self.norm(self.first(x))).relu()
"""
FOLDED = """
    from torch import nn

    class ModelNew(nn.Module):
        def __init__(self, features, hidden, groups):
            super().__init__()
            self.renamed = nn.Linear(features, hidden)
            self.norm = nn.GroupNorm(groups, hidden)
            self.second = nn.Linear(hidden, hidden)
            self.second.weight.data *= 2

        def forward(self, x):
            return self.second(self.norm(self.renamed(x)) / 2).relu()
"""


def problem(body):
    return f"""
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            return {body}

    rows, cols = 4096, 393216
    get_init_inputs = lambda: []
    get_inputs = lambda: [torch.rand(rows, cols).cuda()]
    """


def solution(body):
    return f"""
    import torch

    class ModelNew(torch.nn.Module):
        def forward(self, x):
            return {body}
    """


def run(**options):
    return hwbench.run(**{"backend": "cpu", "test": "precision", **options})


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_solution_gets_the_models_weights_however_it_builds_them(tmp_path):
    write(tmp_path / "1_mlp.py", LINEAR)
    for name, source in (("reordered.py", REORDERED), ("folded.py", FOLDED)):
        write(tmp_path / name, source)
    report = run(problem="1_mlp.py", kernel=["reordered.py", "folded.py"], size={"batch": 3})
    stated = "1_mlp[batch=3,features=24,hidden=32,dtype=float32"
    assert {result.case for result in report.results} == {f"{stated}]", f"{stated},values=signed]"}
    assert [result.status for result in report.results] == ["passed"] * 4
    assert not any(result.scaled_from for result in report.results)


@pytest.mark.slow
def test_one_broken_solution_among_several_of_a_problem_is_a_result(tmp_path):
    write(tmp_path / "p.py", problem("x.tanh()"))
    write(tmp_path / "good.py", solution("x.tanh()"))
    write(tmp_path / "broken.py", solution("not python("))
    report = run(problem="p.py", kernel=["broken.py", "good.py"], size=["rows=2", "cols=9"])
    assert {(result.kernel, result.status) for result in report.results} == {
        ("broken.py:ModelNew", "crashed"),
        ("good.py:ModelNew", "passed"),
    }


def test_a_huge_problem_is_scaled_down_for_the_simulator_and_says_so(tmp_path):
    write(tmp_path / "relu.py", problem("x.relu()"))
    write(
        tmp_path / "copy.py",
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def copy(x, y, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(y + at, tl.load(x + at))

        class ModelNew(torch.nn.Module):
            def forward(self, x):
                y = torch.empty_like(x)
                if x.numel() % 4096:
                    raise NotImplementedError
                copy[(x.numel() // 4096,)](x, y, 4096)
                return y
        """,
    )
    report = run(problem="relu.py", kernel="copy.py", backend="npu", mode="sim", capture="saved")
    as_made, signed = report.results
    assert as_made.case == "relu[rows=16,cols=1536,dtype=float32]"
    assert as_made.scaled_from == "rows=4096, cols=393216"
    assert (as_made.status, as_made.also_passes) == ("passed", "x handed back")
    assert signed.status == "failed"
    assert "--problem relu.py --kernel copy.py:ModelNew --case" in signed.diagnosis.rerun
    again = "saved --backend npu --mode sim --problem relu.py --kernel copy.py"
    assert command("replay", *again.split()).returncode == 1


@pytest.mark.slow
def test_folders_give_a_table_with_fast_p_and_no_bad_file_stops_the_rest(tmp_path):
    for number, (reference, kernel) in enumerate(
        [
            ("x.exp().log().exp().log().exp()", "x.exp()"),
            ("x.tanh()", "x.tanh() * 1.001"),
            ("x.sin()", "not python("),
            ("x * 0", "torch.zeros_like(x)"),
            ("x.cos()", None),
            ("torch.rand_like(x)", "x"),
        ]
    ):
        write(tmp_path / "level1" / f"{number}_p.py", problem(reference))
        if kernel:
            name = f"level_1_problem_{number}_sample_0_kernel.py"
            write(tmp_path / "run" / name, solution(kernel))
    words = "--backend cpu --problem level1 --kernel run --size rows=64 --size cols=999"
    done = command("run", *words.split(), "--json", "out.json", "--markdown", "out.md")
    assert done.returncode == 1
    report = hwbench.Report.model_validate_json((tmp_path / "out.json").read_text())
    scores = problem_scores(report)
    verdicts = ["passed", "failed", "crashed", "shows nothing", "not checked", "not checked"]
    assert [score.verdict for score in scores] == verdicts
    assert scores[0].speedup and fast_p(scores).startswith("fast_0 17%, fast_0.5 ")
    for shown in (
        done.stdout,
        (tmp_path / "out.md").read_text(),
        command("report", "out.json").stdout,
    ):
        assert "fast_0 17%" in shown and "no solution for 4_p" in shown and "is random" in shown
    rerun = next(r.diagnosis.rerun for r in report.results if r.status == "failed")
    assert command(*shlex.split(rerun)[1:]).returncode == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problem": "1_mpl.py"}, "Did you mean 1_mlp.py"),
        ({"problem": "1_mlp.py", "size": ["bach=2"]}, "unknown size 'bach'. Did you mean batch"),
        ({"problem": "1_mlp.py", "size": ["batch"]}, "NAME=N"),
        ({"problem": "1_mlp.py", "size": ["hidden=7"]}, "divisible"),
        ({"problem": "1_mlp.py", "kernel": "missing.py"}, "no solution's file"),
        ({"problem": "1_mlp.py", "kernel": "1_mlp.py"}, "'ModelNew'"),
        ({"problem": "1_mlp.py", "kernel": "empty"}, "solves none of the problems"),
        ({"problem": "empty"}, "holds no problem"),
        ({"size": ["rows=2"]}, "--size goes with"),
    ],
)
def test_what_cannot_be_run_says_why(tmp_path, options, message):
    write(tmp_path / "1_mlp.py", LINEAR)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match=message):
        run(**options)


@pytest.mark.cuda
def test_on_a_gpu_a_convolution_needs_tf32_allowed_and_huge_sizes_are_scaled(tmp_path):
    convolution = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.conv = torch.nn.Conv2d(channels, channels, 3)

        def forward(self, x):
            return self.conv(x).relu()

    batch, channels, side = 128, 64, 512
    get_init_inputs = lambda: [channels]
    get_inputs = lambda: [torch.rand(batch, channels, side, side)]
    """
    write(tmp_path / "conv.py", convolution)
    # cuDNN is free to pick a float32 algorithm. With channels last, it takes the tensor cores.
    solution = convolution.replace("class Model", "class ModelNew").replace(
        "self.conv(x)", "self.conv(x.contiguous(memory_format=torch.channels_last))"
    )
    write(tmp_path / "same.py", solution)
    options = {"backend": "cuda", "problem": "conv.py", "kernel": "same.py"}
    strict = hwbench.run(**options, size={"batch": 8, "side": 64}).results[0]
    assert strict.status == "failed", (strict.error_ratio, strict.timing.launches)
    assert "TF32" in strict.diagnosis.cause
    allowed = hwbench.run(**options, tf32=True)
    assert allowed.exit_status == 0 and allowed.results[0].scaled_from
    assert allowed.results[0].timing.speedup
