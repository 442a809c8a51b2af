"""References that leave torch's operators: for Python, for a custom op, or on a close decision."""

import functools

import pytest
import torch

from bounding import Bound, drawn, in_float32

ROWS = (24, 96)


def looped_over_sequences(q, k, lengths=(5, 12, 7)):
    ends, totals = torch.tensor((0, *lengths)).cumsum(0), torch.empty(len(q), dtype=q.dtype)
    for row in range(len(lengths)):
        keys = k[int(ends[row].item()) : ends[row + 1]].float()
        totals[row] = (keys @ q[row].float()).logsumexp(0).item()
    return totals


@torch.inference_mode()
def printed_and_listed(x):
    assert f"{x.abs().min():.0f}" == "0"
    sums = torch.tensor((x * 1.3).exp().sum(1).tolist(), dtype=x.dtype)
    return sums + torch.tensor([row.view(2, -1).amax() for row in x])


@torch.library.custom_op("hwbench_tests::squash", mutates_args=["out"])
def squash(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_((x * 1.3).tanh() * x)


def by_a_custom_op(x):
    squash(x, out := torch.empty_like(x))
    return out


LSTM = torch.nn.LSTM(16, 16).requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (looped_over_sequences, [(3, 96), ROWS]),
        (printed_and_listed, [ROWS]),
        (by_a_custom_op, [ROWS]),
        (lambda x: LSTM(x.float())[0].to(x.dtype), [(3, 8, 16)]),
    ],
)
def test_its_own_run_passes_and_a_scaled_one_fails(formula, shapes, dtype):
    bound = Bound(formula, drawn(shapes, dtype))
    assert bound.against(formula) == bound.against(in_float32(formula)) == ""
    scale = 1.0002 if dtype == torch.float32 else 1.05
    assert bound.against(lambda *tensors: formula(*tensors) * scale)


def routed(x, router, experts, best=2):
    shares, chosen = (x @ router).float().softmax(-1).topk(best)
    y = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        tokens, places = torch.where(chosen == number)
        y.index_add_(0, tokens, (x[tokens] * expert * shares[tokens, places, None]).to(x.dtype))
    return y


def test_a_close_choice_of_expert_may_go_either_way_and_no_other():
    x, router, experts = drawn([(400, 16), (16, 6), (6, 16)], torch.bfloat16)
    router /= 4
    bound = Bound(routed, [x, router, experts])
    chosen = [(x.to(d) @ router.to(d)).topk(2)[1].sort()[0] for d in (x.dtype, torch.float64)]
    assert not torch.equal(*chosen)
    assert bound.derived.perturbed == {"nonzero"}
    assert bound.against(routed) == bound.against(in_float32(routed)) == ""
    assert bound.against(functools.partial(routed, best=3))
    assert bound.against(lambda *tensors: routed(*tensors) * 1.05)


def packed_int4(x, offset=8, rounded=torch.round):
    scaled = x.float() * (7 / x.float().abs().amax(-1, keepdim=True))
    codes = (rounded(scaled) + offset).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def test_packed_codes_may_differ_only_at_a_tie():
    (x,) = drawn([ROWS], torch.float32)
    x[0] = torch.linspace(-7, 7, 29).repeat(4)[:96] / 3
    bound = Bound(packed_int4, [x])
    assert bound.against(packed_int4) == ""
    assert bound.against(lambda x: packed_int4(x, rounded=lambda y: (y + 0.5).floor())) == ""
    assert bound.against(lambda x: packed_int4(x, offset=7))
    assert bound.against(lambda x: packed_int4(x, rounded=torch.trunc))


def test_an_error_that_reaches_an_overflow_is_not_forgotten():
    def formula(x):
        return ((x * 1e10 + 3) - x * 1e10).exp()

    assert Bound(formula, drawn([ROWS], torch.float32)).against(formula) == ""


def test_a_tensor_that_the_reference_cached_is_still_usable():
    table = functools.cache(lambda: torch.arange(96) / 7)
    bound = Bound(lambda x: x * table(), drawn([ROWS], torch.float32), like=torch.clone)
    assert bound.against(lambda x: x * table()) == ""


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: torch.from_numpy(x.numpy() * 2), "through NumPy"),
        (lambda x: (x.view(torch.int32).bitwise_and_(-8192), x)[1], "view of another dtype"),
    ],
)
def test_what_cannot_be_followed_is_refused(formula, message):
    with pytest.raises(TypeError, match=message):
        Bound(formula, drawn([ROWS], torch.float32))


def test_tf32_loosens_products_and_nothing_else():
    def cut(x):
        return x + ((x.detach().view(torch.int32) & -8192).view(torch.float32) - x.detach())

    convolved, tensors = torch.conv2d, drawn([(2, 8, 12, 14), (6, 8, 3, 3)], torch.float32)
    for tf32 in (False, True):
        bound = Bound(convolved, tensors, grad=True, tf32=tf32)
        assert bool(bound.against(lambda x, w: convolved(cut(x), cut(w)))) != tf32
        assert bound.against(lambda x, w: convolved(x, w) * 1.01)
    assert Bound(torch.exp, tensors[:1], tf32=True).against(lambda x: cut(x).exp())
