import pytest

from hwbench import UsageError
from hwbench.core.settings import Settings
from hwbench.core.suites import suite_cases
from hwbench.plan.selection import Selection
from hwbench.plan.steps import plan
from hwbench.plugins.registry import registry
from hwbench.plugins.user_files import UserFiles
from hwbench.worker.loading import load_kernel, ops_implemented
from support import write


def planned(settings, **selected):
    backend = registry().backend(settings.backend)
    return plan(Selection(**selected), settings, backend, lambda *_: ["softmax"])


def cases(*suites):
    return [case for suite in suites for case in suite_cases(registry().op("softmax"), suite)]


@pytest.mark.parametrize(
    ("settings", "suites", "kernels"),
    [
        (Settings("cpu"), ["smoke"], ["torch"]),
        (Settings("cuda", "sim"), ["smoke"], ["triton"]),
        (Settings("rocm"), ["smoke", "typical"], ["torch", "triton"]),
    ],
)
def test_default_suites_and_kernels(settings, suites, kernels):
    steps = planned(settings, ops="softmax")
    assert [step.case for step in steps] == cases(*suites)
    assert all(step.kernels == kernels and step.timed != settings.simulated for step in steps)


def test_a_users_kernel_also_gets_the_edge_cases_untimed():
    steps = planned(Settings("cuda"), kernels="mine.py:f")
    assert [step.case for step in steps] == cases("smoke", "edge")
    assert [step.case for step in steps if step.timed] == cases("smoke")


@pytest.mark.parametrize(
    ("settings", "selected", "message"),
    [
        (Settings("cpu"), {"kernels": "torh"}, "Did you mean torch"),
        (
            Settings("cuda"),
            {"kernels": "cuda", "ops": ["rms_norm", "matmul"]},
            "matmul is selected",
        ),
        (
            Settings("cuda"),
            {"kernels": "cudnn", "ops": "softmax"},
            "cuda has no cudnn kernel for softmax, only for attention",
        ),
        (Settings("cpu", test="performance"), {"suites": "edge"}, "not timed"),
    ],
)
def test_plans_that_would_check_less_than_was_asked(settings, selected, message):
    with pytest.raises(UsageError, match=message):
        planned(settings, **selected)


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "broken.py", "import no_such_module")
    write(tmp_path / "syntax.py", "def f(:")
    return write(
        tmp_path / "torch.py",
        """
        def norm(x, weight, eps, y): ...
        def any_op(**arguments): ...
        def my_matmul(**arguments): ...
        def no_eps(x, weight): ...
        """,
    )


def ops_of(name, ops, chosen):
    function = load_kernel(UserFiles("cpu"), name).function
    return ops_implemented(name, function, list(map(registry().op, ops)), chosen)


def test_the_op_is_told_from_the_parameters_or_the_name(source):
    ops = list(registry().ops)
    assert ops_of(f"{source}:norm", ops, chosen=False) == ["rms_norm"]
    assert ops_of(f"{source}:my_matmul", ops, chosen=False) == ["matmul"]
    with pytest.raises(UsageError, match="choose with --op"):
        ops_of(f"{source}:any_op", ops, chosen=False)
    with pytest.raises(UsageError, match="keywords x, weight, eps"):
        ops_of(f"{source}:no_eps", ["rms_norm"], chosen=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torch.py", "FILE.py:FUNCTION"),
        ("torc.py:norm", "unknown kernel file .*Did you mean .*torch.py"),
        ("torch.py:nrom", "Did you mean norm"),
        ("broken.py:f", "does not import: ModuleNotFoundError"),
        ("syntax.py:f", "does not import: SyntaxError"),
    ],
)
def test_kernel_files_that_do_not_load(source, name, message):
    with pytest.raises(UsageError, match=message):
        load_kernel(UserFiles("cpu"), str(source.parent / name))


@pytest.mark.parametrize("op", registry().ops.values(), ids=lambda op: op.name)
def test_the_typical_cases_are_some_of_the_models(op):
    assert set() < set(suite_cases(op, "typical")) <= set(suite_cases(op, "models"))
