import math

import pytest

from hwbench import UsageError
from hwbench.formats.kernelbench import ProblemFile, solves
from hwbench.plan.user_ops.scaling import scaled_down
from support import write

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
