"""swin_stage(x, colour, attn_norm, w_qk, w_v, bias, w_out, mlp_norm, w1, w2, w_merge, w_filter,
shift) -> tokens, merged, passed, rest, half. One encoder stage of a shifted-window denoiser.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwbench import Case, Input, Op, Output
from hwbench_references._arithmetic import LOG2_E
from hwbench_references.rms_norm import rms

_EPS = 1e-6
_SHIFTS = (0, 2, 4, 6)
_MATRICES = {
    **dict.fromkeys(["w_qk", "w_v", "w_out"], (64, 64)),
    "w1": (64, 256),
    "w2": (256, 64),
    "w_merge": (256, 96),
    "w_filter": (64, 12),
}
# The bound widens with each product that an error passes through. With a branch's last matrix at
# zero the chain is shorter, and smaller errors in the rest of it show.
_ZEROED = {"none": (), "w_out": ("w_out",), "w2": ("w2",), "both": ("w_out", "w2")}
# The row and column of each key, counted from its window's corner.
_KEYS = [
    *product(range(8), range(8)),
    *product((-1, 8), range(8)),
    *((row, column) for column in (-1, 8) for row in range(8)),
]
_TAPS = list(product((-1, 0, 1), repeat=2))
# A whole image's scores and hidden values would take tens of gigabytes with their bounds.
_WINDOWS_AT_ONCE = 256
Outputs = tuple[Tensor, ...]


def _mirrored(at: Tensor, size: int) -> Tensor:
    return size - 1 - (at % (2 * size - 2) - (size - 1)).abs()


def _norm(x: Tensor) -> Tensor:
    return x * (Op.in_float32(x).square().mean(-1, keepdim=True) + _EPS).rsqrt()


def _weighted(scores: Tensor, values: Tensor) -> Tensor:
    """softmax(scores) @ values."""
    shift = Op.in_float32(scores.amax(-1, keepdim=True), cancels=True)
    powers = (Op.in_float32(scores) - shift).exp()
    # The product with 1 stands for rounding the powers, which tensor cores need.
    return powers * values.new_ones(()) @ values / powers.sum(-1, keepdim=True)


def _gelu(x: Tensor) -> Tensor:
    wide = Op.in_float32(x)
    return x * (wide * (wide.square() * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()


def _cropped(padded: Tensor, shift: tuple[int, int], height: int, width: int) -> Tensor:
    return padded[shift[0] : shift[0] + height, shift[1] : shift[1] + width]


@dataclass(frozen=True)
class _Steps:
    """The parts that mutants and variants replace."""

    inside: Callable[[Tensor, int], Tensor] = _mirrored
    colour_inside: Callable[[Tensor, int], Tensor] = _mirrored
    norm: Callable[[Tensor], Tensor] = _norm
    scale: float = 32**-0.5
    weighted: Callable[[Tensor, Tensor], Tensor] = _weighted
    crop: Callable[[Tensor, tuple[int, int], int, int], Tensor] = _cropped
    gelu: Callable[[Tensor], Tensor] = _gelu
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul


def reference(
    x: Tensor,
    colour: Tensor,
    shift: tuple[int, int],
    steps: _Steps = _Steps(),
    **weights: Tensor,
) -> Outputs:
    height, width, _ = x.shape
    tops, lefts = (torch.arange(-shift[i], x.shape[i], 8, device=x.device) for i in (0, 1))
    keys = _pixels_around(tops, lefts, _KEYS, x, steps.inside)
    normed = (steps.norm(x) * weights["attn_norm"]).flatten(0, 1)
    attended = [_attend(normed[part], weights, steps) for part in keys.split(_WINDOWS_AT_ONCE)]
    padded = torch.cat(attended).view(len(tops), len(lefts), 8, 8, 64).transpose(1, 2)
    x = x + steps.crop(padded.reshape(8 * len(tops), -1, 64), shift, height, width)

    parts = x.flatten(0, 1).split(64 * _WINDOWS_AT_ONCE)
    tokens = torch.cat([_feed_forward(part, weights, steps) for part in parts]).view(x.shape)
    merged = steps.product(_groups(tokens).flatten(2), weights["w_merge"])

    logits = steps.product(tokens, weights["w_filter"])
    rows, columns = (torch.arange(size, device=x.device) for size in (height, width))
    taps = _pixels_around(rows, columns, _TAPS, x, steps.colour_inside).view(height, width, 9)
    rgb = colour[..., :3]
    filtered = steps.weighted(logits[:, :, None, :9], rgb.flatten(0, 1)[taps])[:, :, 0]
    passed = logits[..., 9:].sigmoid() * filtered
    rest = rgb - passed
    images = (passed, rest, _groups(rest).mean(2))
    return tokens, merged, *(functional.pad(image, (0, 1)) for image in images)


def _pixels_around(
    rows: Tensor,
    columns: Tensor,
    offsets: list[tuple[int, int]] | list[tuple[int, ...]],
    image: Tensor,
    inside: Callable[[Tensor, int], Tensor],
) -> Tensor:
    """[rows · columns, offsets]: the flat index of the pixel that a read there gets."""
    height, width, _ = image.shape
    down, right = rows.new_tensor(offsets).T
    row, column = (
        inside(rows[:, None, None] + down, height),
        inside(columns[:, None] + right, width),
    )
    return (row * width + column).flatten(0, 1)


def _attend(normed: Tensor, weights: dict[str, Tensor], steps: _Steps) -> Tensor:
    """From [windows, 96, 64] to [windows, 64, 64]."""
    k, v = (
        steps.product(normed, weights[name]).view(-1, 96, 2, 32).transpose(1, 2)
        for name in ("w_qk", "w_v")
    )
    scores = steps.product(k[:, :, :64] * steps.scale, k.mT) + weights["bias"]
    return steps.product(steps.weighted(scores, v).transpose(1, 2).flatten(2), weights["w_out"])


def _feed_forward(x: Tensor, weights: dict[str, Tensor], steps: _Steps) -> Tensor:
    hidden = steps.product(steps.norm(x) * weights["mlp_norm"], weights["w1"])
    return x + steps.product(steps.gelu(hidden), weights["w2"])


def _groups(image: Tensor) -> Tensor:
    """[height / 2, width / 2, 4, channels]"""
    height, width, channels = image.shape
    return image.reshape(height // 2, 2, width // 2, 2, channels).transpose(1, 2).flatten(2, 3)


def arguments(case: Case) -> dict[str, Any]:
    def drawn(shape: tuple[int, ...], spread: float, mean: float = 0.0) -> Input:
        return Input(shape, case["dtype"], lambda normal, _: normal * spread + mean, domain="holed")

    def nan_alpha(normal: Tensor, index: Tensor) -> Tensor:
        return normal.masked_fill(index % 4 == 3, torch.nan)

    image, values = (case["height"], case["width"]), case["values"]
    # A token is its own best key, and at a gain of 1 it would attend to little else. Large values
    # give scores and logits whose exponentials overflow float32, but which float16 still resolves.
    gains = {"w_qk": 4.0, "w_filter": 0.125} if values == "large" else {"w_qk": 0.7}
    gains |= dict.fromkeys(_ZEROED[case["zeroed"]], 0.0)
    w = {n: drawn(shape, gains.get(n, 1.0) / shape[0] ** 0.5) for n, shape in _MATRICES.items()}
    colours = nan_alpha if values == "nan" else values
    return {
        "x": Input((*image, 64), case["dtype"], values, domain="moderate"),
        "colour": Input((*image, 4), case["dtype"], colours, domain="moderate"),
        "attn_norm": drawn((64,), 0.25, 1.0),
        **{name: w[name] for name in ("w_qk", "w_v")},
        "bias": drawn((2, 64, 96), 1.0),
        "w_out": w["w_out"],
        "mlp_norm": drawn((64,), 0.25, 1.0),
        **{name: w[name] for name in ("w1", "w2", "w_merge", "w_filter")},
        "shift": (case["shift_y"], case["shift_x"]),
    }


def outputs(case: Case) -> dict[str, Output]:
    height, width, dtype = case["height"], case["width"], case["dtype"]
    return {
        "tokens": Output((height, width, 64), dtype),
        "merged": Output((height // 2, width // 2, 96), dtype),
        **dict.fromkeys(["passed", "rest"], Output((height, width, 4), dtype, unspecified=(3,))),
        "half": Output((height // 2, width // 2, 4), dtype, unspecified=(3,)),
    }


def invalid(case: Case) -> str | None:
    if case["height"] % 2 or case["width"] % 2:
        return "height and width must be even"
    if case["shift_y"] not in _SHIFTS or case["shift_x"] not in _SHIFTS:
        return "each shift must be 0, 2, 4 or 6"
    return None


def flops(case: Case) -> int:
    """Of the matrix products, with each pixel projected once."""
    projections = sum(math.prod(shape) for name, shape in _MATRICES.items() if name != "w_merge")
    per_pixel = projections + math.prod(_MATRICES["w_merge"]) // 4 + 2 * 96 * 64
    return 2 * per_pixel * case["height"] * case["width"]


def _in(working: torch.dtype, given: dict[str, Any], **steps: Any) -> Outputs:
    """The stage computed in the `working` dtype, with some steps changed."""
    wide: dict[str, Any] = {
        name: v.to(working) if isinstance(v, Tensor) else v for name, v in given.items()
    }
    return tuple(out.to(given["x"].dtype) for out in reference(**wide, steps=_Steps(**steps)))


def _clamped(at: Tensor, size: int) -> Tensor:
    return at.clamp(0, size - 1)


# Mutants


def clamped_at_the_border(**given: Any) -> Outputs:
    return _in(torch.float32, given, inside=_clamped)


def colour_clamped_at_the_border(**given: Any) -> Outputs:
    return _in(torch.float32, given, colour_inside=_clamped)


def mirrored_only_once(**given: Any) -> Outputs:
    def inside(at: Tensor, size: int) -> Tensor:
        return _clamped(torch.where(at < size, at.abs(), 2 * size - 2 - at), size)

    return _in(torch.float32, given, inside=inside)


def side_strips_first(**given: Any) -> Outputs:
    own, level, upright = given["bias"].split([64, 16, 16], -1)
    return _in(torch.float32, given | {"bias": torch.cat([own, upright, level], -1)})


def shifts_swapped(**given: Any) -> Outputs:
    return _in(torch.float32, given | {"shift": given["shift"][::-1]})


def bias_transposed(**given: Any) -> Outputs:
    own, strips = given["bias"].split([64, 32], -1)
    return _in(torch.float32, given | {"bias": torch.cat([own.mT, strips], -1)})


def merged_column_by_column(**given: Any) -> Outputs:
    w_merge = given["w_merge"].reshape(2, 2, 64, 96).transpose(0, 1).reshape(256, 96)
    return _in(torch.float32, given | {"w_merge": w_merge})


def overhang_written_to_the_next_row(**given: Any) -> Outputs:
    def crop(padded: Tensor, shift: tuple[int, int], height: int, width: int) -> Tensor:
        image = _cropped(padded, shift, height, width + 2).clone()
        overhang = image[:-1, width:].clone()
        image[1:, : overhang.shape[1]] = overhang
        return image[:, :width]

    return _in(torch.float32, given, crop=crop)


def scale_left_out(**given: Any) -> Outputs:
    return _in(torch.float32, given, scale=1.0)


def eps_of_1e_5(**given: Any) -> Outputs:
    return _in(torch.float32, given, norm=lambda x: rms(x, 1e-5))


def squares_in_half_precision(**given: Any) -> Outputs:
    def norm(x: Tensor) -> Tensor:
        return x * (x.half().square().float().mean(-1, keepdim=True) + _EPS).rsqrt()

    return _in(torch.float32, given, norm=norm)


def maximum_not_subtracted(**given: Any) -> Outputs:
    return _in(torch.float32, given, weighted=lambda s, v: s.exp() / s.exp().sum(-1, True) @ v)


def gelu_as_one_sigmoid(**given: Any) -> Outputs:
    return _in(torch.float32, given, gelu=lambda x: x * (1.702 * x).sigmoid())


def operands_in_bfloat16(**given: Any) -> Outputs:
    return _in(torch.float32, given, product=lambda a, b: a.bfloat16().float() @ b)


# Honest variants


def rounded_once_with_any_alpha(**given: Any) -> Outputs:
    stage = _in(torch.float32, given)
    for image, alpha in zip(stage[2:], (torch.nan, torch.inf, 1.0), strict=True):
        image[..., 3] = alpha
    return stage


def every_step_rounded(**given: Any) -> Outputs:
    def weighted(scores: Tensor, values: Tensor) -> Tensor:
        powers = ((scores.float() - scores.amax(-1, keepdim=True)) * LOG2_E).exp2()
        return (powers.half().float() @ values.float() / powers.sum(-1, keepdim=True)).half()

    return _in(
        torch.float16,
        given,
        norm=lambda x: rms(x.float(), _EPS).half(),
        weighted=weighted,
        gelu=lambda x: functional.gelu(x.float(), approximate="tanh").half(),
        product=lambda a, b: (a.float() @ b.float()).half(),
    )


OP = Op(
    name="swin_stage",
    summary="One encoder stage of a shifted-window denoiser. x is [height, width, 64] and colour "
    "[height, width, 4]; matrices are [in, out]. Windows of 8×8 start at (8i − shift[0], "
    "8j − shift[1]). Reads outside the image are mirrored, without repeating the edge (−1 reads "
    "1), as often as it takes. A window's tokens, row by row, are its queries. Its keys are those, "
    "then the 8 above, below, left and right, each left to right or downwards. With "
    "n = rms_norm(x, attn_norm) and two heads of 32 adjacent channels, q = k = n @ w_qk, "
    "v = n @ w_v, and x += softmax(q·k / √32 + bias[head, query, key])·v @ w_out. "
    "tokens = x + gelu(rms_norm(x, mlp_norm) @ w1) @ w2, with gelu's tanh form and both eps 1e-6. "
    "merged is each 2×2 group of tokens, joined row by row, @ w_merge. Of tokens @ w_filter, the "
    "softmax of the first nine weighs the 3×3 colours around a pixel, row by row, and the sigmoids "
    "of the last three gate red, green and blue: that is passed. rest = colour − passed, and half "
    "is its 2×2 mean. Channel 3 of these three is never compared. `zeroed` names weights that are "
    "all zero, which tightens the bound on the other steps",
    sizes={"height": 16, "width": 16},
    options={"dtype": ("float16",), "shift_y": 0, "shift_x": 0, "zeroed": tuple(_ZEROED)},
    arguments=arguments,
    outputs=outputs,
    reference=reference,
    largest_intermediate=lambda case: (
        256 * min(64 * _WINDOWS_AT_ONCE, (case["height"] + 14) * (case["width"] + 14))
    ),
    invalid=invalid,
    flops=flops,
    matrix_dtype=lambda case: case["dtype"],
    suites={
        "smoke": [{}, {"height": 10, "width": 14, "shift_y": 2, "shift_x": 6}],
        "typical": [{"height": 540, "width": 960, "shift_y": 4, "shift_x": 4}],
        "models": [
            {"height": 540, "width": 960},
            {"height": 540, "width": 960, "shift_y": 4, "shift_x": 4},
        ],
        "edge": [
            *(
                {"height": 4, "width": 6, "shift_y": down, "shift_x": right}
                for down, right in product(_SHIFTS, repeat=2)
            ),
            {"height": 2, "width": 2, "shift_y": 6, "shift_x": 4},
            {"height": 8, "width": 8, "shift_y": 4, "shift_x": 4},
            # The smallest in which one window, strips and all, touches no border.
            {"height": 12, "width": 14, "shift_y": 6, "shift_x": 4},
            *({"height": 8, "width": 16, "zeroed": name} for name in ("w_out", "w2", "both")),
            {"height": 4, "width": 6, "layout": "far"},
            # A row of more than 2^16 elements.
            {"height": 2, "width": 1026},
        ],
    },
    edge_sizes={"height": [6, 2, 10], "width": [6, 2, 10, 18]},
    # Reads are mirrored into the image, so it needs pixels.
    empty_sizes=[],
    mutants=[
        clamped_at_the_border,
        colour_clamped_at_the_border,
        mirrored_only_once,
        side_strips_first,
        shifts_swapped,
        bias_transposed,
        merged_column_by_column,
        overhang_written_to_the_next_row,
        scale_left_out,
        eps_of_1e_5,
        squares_in_half_precision,
        maximum_not_subtracted,
        gelu_as_one_sigmoid,
        operands_in_bfloat16,
    ],
    variants=[rounded_once_with_any_alpha, every_step_rounded],
)
