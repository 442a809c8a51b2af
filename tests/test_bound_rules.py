"""References as people write them: each one's own runs pass, and a slightly wrong one fails."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bounding import Bound, drawn, in_float32

DTYPES = [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow), torch.bfloat16]
ROWS, IMAGE, VOLUME, HEADS = (24, 96), (2, 8, 12, 14), (2, 4, 6, 7, 8), (2, 4, 24, 16)
LABELS = torch.arange(24) * 7 % 96
TABLE = torch.linspace(-1, 2, 96)
KEPT_KEYS = (torch.arange(24)[:, None] * 5 + torch.arange(24)) % 3 > 0


def hugging_face_rms_norm(x, weight):
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * wide.to(x.dtype)


def in_place_on_a_view(x):
    y = x * 2
    flat = y.view(-1)
    flat += 1
    return y


def assigned_by_item(x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    for row in range(0, len(x), 8):
        y[row : row + 8, ::2] = x[row : row + 8, 1::2].exp()
    y[0] = 0.1
    y[LABELS[:3] % 24, 3] += x[:3, 0]
    y[:, 5].mul_(3).unsqueeze_(0)
    return y


def copy_outlives_a_write(x):
    y = x * 1.3
    y[0] = 1
    kept = -y
    y.zero_()
    return kept + y


def rebound_data(x):
    y = x * 2
    before = y.data
    y.data = x.detach() * 5
    y.data.add_(1)
    return y - before


def rotated_as_complex(x):
    turns = torch.polar(torch.ones(24, 48), torch.outer(torch.arange(24), TABLE[:48]))
    pairs = torch.view_as_complex(x.float().reshape(24, -1, 2))
    return torch.view_as_real(pairs * turns).flatten(1).type_as(x)


def masked_by_adding(q, k, v):
    mask = torch.full((24, 24), -3e4, dtype=q.dtype).triu(1)
    return (q @ k.mT / 4 + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def module_call(module):
    names = [name for name, _ in module.named_parameters()]

    def formula(x, *weights):
        buffers = {n: b.clone().to(x.dtype) for n, b in module.named_buffers() if b.dim()}
        state = {**buffers, **dict(zip(names, weights, strict=True))}
        return torch.func.functional_call(module, state, (x,))

    return formula, *(parameter.shape for parameter in module.parameters())


def with_module(shape, module):
    formula, *shapes = module_call(module)
    return formula, shape, *shapes


FORMULAS = {
    "hugging face's rms norm": (hugging_face_rms_norm, ROWS, (96,)),
    "softmax in float32": (lambda x: x.float().softmax(-1).to(x.dtype), ROWS),
    "in place on a view": (in_place_on_a_view, ROWS),
    "item assignment": (assigned_by_item, ROWS),
    "a copy outlives a write": (copy_outlives_a_write, ROWS),
    "item": (lambda x: x.exp() - x.exp().mean().item(), ROWS),
    "worked out from an item": (lambda x: x * x.square().sum().item() ** -0.5, ROWS),
    "rebound data": (rebound_data, ROWS),
    "sgn": (lambda x: x.sgn() * x, ROWS),
    "constants": (lambda x: x * TABLE.to(x.dtype) + torch.tensor(0.3, dtype=x.dtype), ROWS),
    "arange": (lambda x: x * (torch.arange(96) / 7).cos().type_as(x), ROWS),
    "complex numbers": (rotated_as_complex, ROWS),
    "linear": (F.linear, ROWS, (40, 96), (40,)),
    "conv1d": (lambda x, w: F.conv1d(x, w, stride=2, dilation=2), (2, 8, 60), (6, 8, 3)),
    "conv2d": with_module(IMAGE, nn.Conv2d(8, 6, 3, padding=1, groups=2)),
    "conv2d, reflected": with_module(IMAGE, nn.Conv2d(8, 6, 3, 1, 1, padding_mode="reflect")),
    "conv3d": (F.conv3d, VOLUME, (5, 4, 2, 3, 2)),
    "conv_transpose2d": with_module(IMAGE, nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2)),
    "conv, relu, pool": (lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), 2), IMAGE, (6, 8, 3, 3)),
    "max_pool1d": (lambda x: F.max_pool1d(x.sin(), 3, 2, 1, 2), (2, 8, 60)),
    "max_pool3d": (lambda x: F.max_pool3d(x * 1.3, 3, 2, 1, ceil_mode=True), VOLUME),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x * 1.3, (5, 4)), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x.exp(), 3, 2, 1, count_include_pad=False), IMAGE),
    "avg_pool3d": (lambda x: F.avg_pool3d(x.exp(), 2), VOLUME),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x.exp(), (5, 4)), IMAGE),
    "interpolate": (lambda x: F.interpolate(x, (5, 701), mode="bilinear"), (1, 1, 4, 500)),
    "batch_norm": with_module(IMAGE, nn.BatchNorm2d(8)),
    "batch_norm, evaluating": with_module(IMAGE, nn.BatchNorm2d(8).eval()),
    "instance_norm": (F.instance_norm, IMAGE),
    "group_norm": with_module(IMAGE, nn.GroupNorm(2, 8)),
    "layer_norm": with_module(ROWS, nn.LayerNorm(96)),
    "rms_norm": with_module(ROWS, nn.RMSNorm(96)),
    "norm": (lambda x: x / x.norm(dim=1, keepdim=True), ROWS),
    "std": (lambda x: x.std(0), ROWS),
    "logsumexp": (lambda x: x.logsumexp(0), ROWS),
    "cumsum": (lambda x: x.flip(0).cumsum(0), ROWS),
    "cumprod": (lambda x: x.cumprod(1), (96, 6)),
    "prod": (lambda x: x.prod(1), (96, 4)),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), (96, 6)),
    "cummax": (lambda x: x.exp().cummax(1)[0], ROWS),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS, ignore_index=7), ROWS),
    "smoothed": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1, reduction="none"), ROWS),
    "mse_loss": (F.mse_loss, ROWS, ROWS),
    "smooth_l1_loss": (F.smooth_l1_loss, ROWS, ROWS),
    "kl_div": (lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="sum"), ROWS, ROWS),
    **{
        activation.__name__: (lambda x, f=activation: f(x * 1.7), ROWS)
        for activation in (
            *(F.relu, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.softplus),
            *(F.softsign, F.hardtanh, F.hardsigmoid, F.hardswish, F.logsigmoid, F.glu),
        )
    },
    "clamp": (lambda x: x.clamp(-0.3, 0.7), ROWS),
    "where": (lambda x, y: torch.where(x * 1.1 > y * 0.9, x, -y), ROWS, ROWS),
    "attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "causal attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        *(HEADS, (2, 2, 24, 16), (2, 2, 24, 16)),
    ),
    "masked attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, KEPT_KEYS & (LABELS > 0)[:, None]),
        *[HEADS] * 3,
    ),
    "additive mask": (masked_by_adding, HEADS, HEADS, HEADS),
    "indexing": (lambda x: x.exp()[LABELS % 5, 3:].index_select(1, LABELS % 9), ROWS),
    "boolean mask": (lambda x: x[x > 0.5].sqrt(), ROWS),
    "max and its position": (lambda x: x.sin().max(1), (96, 6)),
    "topk": (lambda x: x.softmax(-1).topk(3), ROWS),
    "sort": (lambda x: x.sin().sort(dim=0), (6, 96)),
    "fft": (lambda x: torch.fft.rfft(x.float()).abs().to(x.dtype), ROWS),
    "fft and back": (lambda x: torch.fft.ifft2(torch.fft.fft2(x.float())).real.to(x.dtype), ROWS),
    "solve": (
        lambda a, b: torch.linalg.solve(a.float() + 12 * torch.eye(24), b.float()).to(a.dtype),
        *((24, 24), ROWS),
    ),
}
PERTURBED = {"complex numbers", "interpolate", "fft", "fft and back", "solve"}
# In half precision torch's CPU kernels keep running totals in it, or do not exist.
TOTALS_IN_HALF = ("conv_transpose", "avg_pool3d")
GRADIENT_TOTALS_IN_HALF = ("conv", "max_pool", "avg_pool", "adaptive_avg_pool", "layer_norm")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_honest_kernels_pass_and_a_scaled_output_or_gradient_fails(name, dtype):
    formula, *shapes = FORMULAS[name]
    bound = Bound(formula, drawn(shapes, dtype), grad=True, like=in_float32(formula))
    outputs = bound.outputs_of(in_float32(formula))
    assert bound.complaint(outputs) == ""
    if dtype == torch.float32 or not name.startswith(TOTALS_IN_HALF):
        own = bound.outputs_of(formula)
        if dtype != torch.float32 and name.startswith(GRADIENT_TOTALS_IN_HALF):
            own = {"y0": own["y0"]}
        assert bound.complaint(own) == ""
    assert bool(bound.derived.perturbed) == (name in PERTURBED)

    scale = {torch.float32: 1.0002, torch.float16: 1.02, torch.bfloat16: 1.1}[dtype]
    for output, right in outputs.items():
        if right.is_floating_point():
            assert bound.complaint({output: right * scale}), output
