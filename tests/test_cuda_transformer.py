"""The Triton kernels on tensors too large to judge whole. Nothing here asserts a speed."""

import pytest
import torch

from support import bench, evaluate

pytestmark = pytest.mark.cuda


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def with_gradients(op, incoming=None, **arguments):
    floats = [n for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    leaves = {name: arguments[name].detach().requires_grad_() for name in floats}
    output = bench("cuda").function(op, "triton")(**arguments | leaves)
    incoming = output.detach() if incoming is None else incoming
    return [output.detach(), *torch.autograd.grad(output, list(leaves.values()), incoming)]


def assert_last_rows_match(op, **arguments):
    """Along axis 0, the end of a large call must be what a call on that end alone gives."""
    large = [n for n, x in arguments.items() if torch.is_tensor(x) and x.numel() > 2**31]
    ends = {name: arguments[name][-8:].clone() for name in large}
    pairs = zip(
        with_gradients(op, **arguments), with_gradients(op, **arguments | ends), strict=True
    )
    for whole, end in pairs:
        if whole.numel() > 2**31:
            torch.testing.assert_close(whole[-8:], end)


def test_offsets_past_2_to_the_31():
    """One test, so that parallel test processes never need this memory twice over."""
    if bench("cuda").device.free_bytes() < 36 << 30:
        pytest.skip("needs 36 GiB of device memory")
    x = random(2**19 + 8, 4096)
    by_head = x.view(len(x), 16, 2, 128)
    assert_last_rows_match("rms_norm", x=x, weight=random(4096), eps=1e-6)
    assert_last_rows_match("softmax", x=x)
    assert_last_rows_match("matmul", a=x, b=random(4096, 16))
    assert_last_rows_match("swiglu", gate=x, up=x)
    assert_last_rows_match("rope", x=by_head, theta=1e4)
    assert_last_rows_match("attention", q=by_head, k=by_head, v=by_head, causal=True)
    narrow = x.view(-1)[: (x.numel() // 1536) * 1536].view(-1, 16, 1, 96)
    assert_last_rows_match("attention", q=narrow, k=narrow, v=narrow, causal=False)

    y, d_table = with_gradients("embedding", table=x, ids=torch.tensor([len(x) - 1], device="cuda"))
    assert torch.equal(y[0], x[-1]) and torch.equal(d_table[-1], x[-1])
    targets = torch.full((len(x),), -100, device="cuda")
    targets[-8:] = 5
    loss, d_logits = with_gradients("cross_entropy", logits=x, targets=targets)
    end = with_gradients("cross_entropy", logits=x[-8:].clone(), targets=targets[-8:])
    torch.testing.assert_close([loss, d_logits[-8:]], end)
    del x, by_head, narrow, d_table, d_logits
    torch.cuda.empty_cache()


def test_attentions_memory_grows_linearly():
    def peak(seq):
        q = random(1, seq, 2, 128)
        return bench("cuda").device.peak_bytes(
            lambda: with_gradients("attention", q=q, k=q, v=q, causal=True)
        )

    assert peak(32768) <= 8 * peak(4096) * 1.01


@pytest.mark.parametrize("causal", [True, False])
def test_attention_over_many_tiles(causal):
    case = f"attention[batch=2,seq=1500,heads=6,head_dim=128,causal={causal},dtype=bf16,grad=true]"
    result = evaluate(case, "triton", bench("cuda"))
    assert (result.status, result.deterministic) == ("passed", True), result.reason


@pytest.mark.parametrize("grad", [False, True])
def test_cudnn_takes_a_models_attention(grad):
    case = f"attention[batch=1,seq=256,heads=4,kv_heads=4,head_dim=128,dtype=bf16,grad={grad}]"
    result = evaluate(case, "cudnn", bench("cuda"))
    assert result.status == "passed", result.reason
