"""Ordinary references, each with a wrong kernel that is easy to miss and a right one like it."""

import pytest
import torch
from torch.nn import functional

import hwbench
from support import write


def passes(reference, kernel, inputs, case):
    try:
        hwbench.check(reference, kernel, inputs=inputs, backend="cpu", case=f"reference{case}")
    except AssertionError as failure:
        assert " failed on " in str(failure)
        return False
    return True


def logits(rows=8, cols=64, dtype=torch.float32):
    return (torch.randn(rows, cols, dtype=dtype),)


def first_match(x, values):
    return (x[:, None, :] == values[..., None]).int().argmax(-1)


def from_the_end(x, values):
    return x.shape[1] - 1 - x.flip(1).sort(descending=True, stable=True).indices[:, :8]


@pytest.mark.parametrize(
    ("positions", "right"),
    [
        (from_the_end, True),
        (first_match, False),
        (lambda x, values: from_the_end(x, values) // 2, False),
        (lambda x, values: from_the_end(x, values) - 64, False),
    ],
)
def test_tied_values_may_come_in_any_order_but_each_once(positions, right):
    def reference(x):
        values, index = x.topk(8)
        return values, index.int()

    def kernel(x):
        return (values := x.topk(8).values), positions(x, values).int()

    assert passes(reference, kernel, logits, "[values=tied]") == right


def test_a_position_between_two_close_maxima_is_wrong():
    def reference(x):
        return (x * 0.3).argmax(-1)

    def last(x):
        return x.shape[1] - 1 - x.flip(1).argmax(-1)

    assert passes(reference, last, logits, "[values=tied]")
    assert not passes(reference, lambda x: (last(x) + x.argmax(-1)) // 2, logits, "[values=tied]")


def test_the_last_bit_of_a_large_integer_counts():
    def reference(keys):
        return keys * 6364136223846793005 + 1

    def inputs(count=3):
        return (torch.randint(1 << 40, (count,)),)

    assert passes(reference, reference, inputs, "")
    with pytest.raises(AssertionError, match=r"is -?\d+, expected -?\d+ ± 0; 3 of 3"):
        hwbench.check(reference, lambda keys: reference(keys) ^ 1, inputs=inputs, suite="smoke")


def test_a_float64_function_is_held_to_more_than_float32():
    def reference(x):
        return functional.gelu(x).softmax(-1) @ x.T

    def inputs(rows=8, cols=64):
        return logits(rows, cols, torch.float64)

    def by_hand(x):
        powers = (x * (1 + (x * 0.5**0.5).erf()) / 2).exp()
        return powers @ x.T / powers.sum(-1, keepdim=True)

    assert passes(reference, by_hand, inputs, "")
    assert not passes(reference, lambda x: reference(x.float()).double(), inputs, "")


@pytest.mark.parametrize(
    ("activation", "usual"),
    [
        (functional.elu, lambda x: torch.where(x > 0, x, x.exp() - 1)),
        (functional.softplus, lambda x: (1 + x.exp()).log()),
        (functional.logsigmoid, lambda x: -(1 + (-x).exp()).log()),
    ],
)
def test_activations_may_be_written_without_expm1_and_log1p(activation, usual):
    def reference(x):
        return activation(x)

    assert passes(reference, usual, logits, "[cols=2000]")
    assert not passes(reference, lambda x: usual(x) * 1.0001, logits, "[cols=2000]")


@pytest.mark.parametrize("forgetful", [lambda x, w, b: x * w, lambda x, w, b: x + b])
def test_a_weight_of_ones_and_a_bias_of_zeros_are_varied(forgetful):
    def reference(x, w, b):
        return x * w + b

    def inputs(cols=8):
        return torch.randn(3, cols), torch.ones(cols), torch.zeros(cols)

    assert passes(reference, lambda x, w, b: torch.addcmul(b, x, w), inputs, "[values=signed]")
    assert not passes(reference, forgetful, inputs, "[values=signed]")


def test_a_reference_may_use_autograd():
    def reference(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sigmoid().sum(), x)[0]

    assert passes(reference, lambda x: x.sigmoid() * (-x).sigmoid(), logits, "")


@pytest.mark.parametrize(
    ("weight", "scale", "forward", "right"),
    [
        (lambda w: w.T.contiguous(), 2.0, lambda s, x: x @ s.w / s.scale, True),
        (lambda w: w.T.contiguous(), 2.0, lambda s, x: x @ s.w.T / s.scale, False),
        (lambda w: w, 0.5, lambda s, x: x @ s.w.T * s.scale, True),
        (lambda w: w, 7.0, lambda s, x: x @ s.w.T / s.scale, False),
    ],
)
def test_a_solution_keeps_what_its_constructor_worked_out(tmp_path, weight, scale, forward, right):
    problem = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.randn(8, 8))
            self.register_buffer("scale", torch.arange(1, 9) * 2.0)

        def forward(self, x):
            return x @ self.w.T / self.scale

    get_inputs, get_init_inputs = lambda: [torch.rand(3, 8)], lambda: []
    """

    class Solution(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w, steps = torch.nn.Parameter(weight(torch.randn(8, 8))), torch.arange(1, 9)
            self.register_buffer("scale", scale * steps if scale > 1 else scale / steps)

    Solution.forward = forward
    op = hwbench.Op.from_problem(write(tmp_path / "scaled.py", problem))
    if right:
        assert hwbench.check(op, Solution, backend="cpu").exit_status == 0
    else:
        with pytest.raises(AssertionError, match="failed on"):
            hwbench.check(op, Solution, backend="cpu")


def test_a_references_dict_is_matched_by_key_or_in_its_own_order():
    def reference(x):
        return {"y": x.exp(), "lse": x.sin()}

    assert passes(reference, lambda x: (x.exp(), x.sin()), logits, "")
    assert passes(reference, lambda x: {"lse": x.sin(), "y": x.exp()}, logits, "")
    assert not passes(reference, lambda x: (x.sin(), x.exp()), logits, "")
    assert not passes(reference, lambda x: {"a": x.sin(), "b": x.exp()}, logits, "")


def test_a_truth_value_that_was_never_written_is_not_true():
    def reference(x):
        return x > -1.5

    assert passes(reference, lambda x, out: out.copy_(x > -1.5), logits, "")
    assert not passes(reference, lambda x, out: out.masked_fill_(x <= -1.5, False), logits, "")


def top_p(x, mass=0.9, flipped=False):
    values, index = (x.flip(1) if flipped else x).sort(descending=True, stable=flipped)
    index, p = x.shape[1] - 1 - index if flipped else index, values.float().softmax(-1)
    return torch.zeros_like(p).scatter(-1, index, p * (p.cumsum(-1) - p < mass))


def routed(x, scale=1.0, flipped=False):
    index = from_the_end(x, None) if flipped else x.topk(8).indices
    columns = torch.arange(x.shape[1], dtype=x.dtype).expand_as(x)
    return torch.zeros_like(x).scatter(-1, index, x.gather(-1, index) * scale), columns.gather(
        1, index
    )


@pytest.mark.parametrize("case", ["[dtype=bfloat16]", "[values=tied]"])
@pytest.mark.parametrize(("function", "fault"), [(top_p, 0.97), (routed, 1.05)])
def test_what_is_placed_by_a_tied_ranking_may_only_change_places(function, fault, case):
    def reference(x):
        return function(x)

    assert passes(reference, lambda x: function(x, flipped=True), logits, case)
    assert not passes(reference, lambda x: function(x, fault), logits, case)
