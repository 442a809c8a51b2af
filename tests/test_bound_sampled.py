"""Deep functions, whose bound the rules alone would leave too wide to show anything."""

import pytest
import torch
from torch.nn import functional as F

import hwbench
from bounding import Bound, drawn, in_float32


def layers(x, weights):
    for weight in weights:
        x = F.normalize(x @ weight)
    return x


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 1.001), pytest.param(torch.float16, 1.05, marks=pytest.mark.slow)],
)
def test_a_deep_function_is_held_tightly(dtype, scale):
    tensors = drawn([(24, 32), (8, 32, 32)], dtype)
    by_rules, sampled = (Bound(layers, tensors, sampled=sampled) for sampled in (False, True))
    assert by_rules.against(lambda *given: layers(*given) * scale) == ""
    assert sampled.against(lambda *given: layers(*given) * scale)
    assert sampled.against(layers) == sampled.against(in_float32(layers)) == ""
    assert sampled.derived.perturbed == {"the whole function"}


def test_a_users_function_is_sampled_only_where_it_needs_to_be():
    def inputs(rows=8, depth=6, dtype=torch.float32):
        return torch.randn(rows, 32, dtype=dtype), torch.randn(depth, 32, 32, dtype=dtype)

    op = hwbench.Op.from_function(layers, inputs)
    assert op.sampled_bound
    assert not Bound(layers, inputs(depth=1), sampled=True).derived.perturbed


def test_a_backward_pass_may_compute_large_scores_again():
    attention = F.scaled_dot_product_attention
    tensors = [x * 40 for x in drawn([(1, 2, 64, 32)] * 3, torch.float32)]
    bound = Bound(attention, tensors, grad=True, sampled=True)
    assert bound.against(attention) == ""


def test_a_backward_pass_may_not_round_large_scores_another_way():
    """With one key the weight is 1, whatever the score."""
    tensors = [torch.full((1, 1, 1, 2), value, dtype=torch.bfloat16) for value in (40, 45, 1)]
    bound = Bound(F.scaled_dot_product_attention, tensors, grad=True, sampled=True)
    right = bound.outputs_of(in_float32(F.scaled_dot_product_attention))
    assert bound.complaint(right) == ""
    assert bound.complaint({"y3": right["y3"] * 8.875})


def test_a_masked_nan_is_no_fault_of_the_tracker():
    q, k, v = drawn([(1, 1, 4, 8)] * 3, torch.float32)
    k[0, 0, 3, 0] = torch.nan
    bound = Bound(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [q, k, v])
    assert bound.derived.estimates["y0"].value[0, 0, :, 0].isnan().tolist() == [0, 0, 0, 1]
