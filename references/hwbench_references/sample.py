"""sample(logits, uniform, temperature, top_k, top_p) -> tokens"""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from hwbench import Arithmetic, Case, Input, KernelFault, Op, Output, UsageError
from hwbench_references._arithmetic import drawn_below
from hwbench_references._frequencies import Frequencies
from hwbench_references._kept_set import KeptSet, Strays, first, ranked, reaching
from hwbench_references._models import QWEN3_8B

_UNIFORM_STEPS = 1 << 24
_JUST_UNDER_1 = 1 - 1 / _UNIFORM_STEPS
_JUDGED_AT_ONCE = 1 << 20
# So few could show no fault in their distribution, and are not worth the time.
_HANDFUL_OF_ROWS = 8


def out_of_range(temperature: float, top_k: int, top_p: float) -> str | None:
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        return f"temperature must be finite and 0 or more, not {temperature!r}"
    if not (isinstance(top_k, Integral) and int(top_k) >= 0):
        return f"top_k must be a whole number, 0 (keep all) or more, not {top_k!r}"
    if not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
        return f"top_p must be above 0 and at most 1 (keep all), not {top_p!r}"
    return None


def reference(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    if reason := out_of_range(temperature, top_k, top_p):
        raise UsageError(reason)
    if logits.dim() != 2 or uniform.shape != logits.shape[:1]:
        raise UsageError(
            "logits must be [rows, vocab] and uniform [rows], "
            f"not {list(logits.shape)} and {list(uniform.shape)}"
        )
    if temperature == 0:
        return logits.argmax(-1)
    _, order, scores = ranked(logits, temperature)
    shares = _nucleus(first(scores.exp(), top_k), top_p)
    return _token(order, _inverse(shares, uniform))


def _nucleus(shares: Tensor, top_p: float) -> Tensor:
    ranks = torch.arange(shares.shape[1], device=shares.device)
    return shares if top_p == 1 else shares * (ranks < reaching(shares, top_p))


def _inverse(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first place at which the running total passes `uniform` of the whole."""
    totals = weights.cumsum(-1)
    return (totals > uniform[:, None] * totals[:, -1:]).byte().argmax(-1)


def _token(order: Tensor, rank: Tensor) -> Tensor:
    return order.gather(1, rank[:, None])[:, 0]


def answer(
    logits: Tensor,
    uniform: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    tokens: Tensor | None,
    arithmetic: Arithmetic,
) -> dict[str, tuple[Tensor, float]]:
    """The kernel's own tokens, unless they show a fault."""
    rows, vocab = logits.shape
    step = max(1, _JUDGED_AT_ONCE // vocab)
    if tokens is None or temperature == 0:
        pieces = zip(logits.split(step), uniform.split(step), strict=True)
        usual = [reference(x.double(), u.double(), temperature, top_k, top_p) for x, u in pieces]
        return {"tokens": (torch.cat(usual), 0.0)}
    if (outside := (tokens < 0) | (tokens >= vocab)).any():
        row = int(outside.byte().argmax())
        raise KernelFault(
            f"tokens[{row}] is {int(tokens[row])}; {int(outside.sum())} of {rows} tokens "
            f"are outside the vocabulary of {vocab}, or were never written"
        )
    strays, frequencies = Strays(), Frequencies()
    # The ends are there on purpose, so they are no fair draws.
    fair = ((uniform > 0) & (uniform < _JUST_UNDER_1))[:, None]
    for start in range(0, rows, step):
        part = slice(start, start + step)
        kept = KeptSet(logits[part], temperature, top_k, top_p, arithmetic)
        rank = (kept.order == tokens[part, None]).byte().argmax(-1, keepdim=True)
        allowed = kept.allowed.gather(1, rank)
        strays.add(kept, rank, ~allowed, start)
        if rows > _HANDFUL_OF_ROWS:
            frequencies.add(kept, rank, allowed & fair[part])
    findings = [strays.finding(rows) if strays.count else None, frequencies.finding(temperature)]
    if any(findings):
        raise KernelFault("; ".join(filter(None, findings)))
    return {"tokens": (tokens, 0.0)}


def arguments(case: Case) -> dict[str, Any]:
    rows, vocab = case["rows"], case["vocab"]

    def masked(normal: Tensor, index: Tensor) -> Tensor:
        # Even rows show a third of their last quarter, so that whole tiles are -inf.
        # Odd rows show only two tokens, which is fewer than a top_k.
        row, column = index // vocab, index % vocab
        late = (column >= vocab * 3 // 4) & ((vocab - 1 - column) % 3 == 0)
        shown = torch.where(row % 2 == 0, late, (column == 1) | (column == vocab // 2))
        return normal.where(shown, -torch.inf)

    def runners_up(normal: Tensor, index: Tensor) -> Tensor:
        # Probabilities of 0.4, 0.3, 0.3 and then 0, which move along by a third in each row.
        place = (index % vocab + index // vocab * (vocab // 3)) % vocab
        return normal.new_tensor([0.4, 0.3, 0.3, 0]).log()[place.clamp(max=3)]

    own = {
        "masked": masked,
        "runners_up": runners_up,
        "low": lambda normal, _: normal - 200,
        # 0 and -0 are both among the largest, and tie.
        "tied": lambda normal, _: normal.round().clamp(-2, 0) * (drawn_below(normal, 3) > 0),
    }
    draws: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "random": lambda normal, _: drawn_below(normal, _UNIFORM_STEPS).double() / _UNIFORM_STEPS,
        "ends": lambda _, index: ((index + 1) // 2 % 2).double() * _JUST_UNDER_1,
    }
    values = own.get(case["values"], case["values"])
    return {
        "logits": Input((rows, vocab), case["dtype"], values, domain="real"),
        "uniform": Input((rows,), "float32", draws[case["draws"]]),
        **{name: case[name] for name in ("temperature", "top_k", "top_p")},
    }


def _kernel(
    name: str,
    kept: Callable[[Tensor, int, float], Tensor] = lambda w, k, p: _nucleus(first(w, k), p),
    draw: Callable[[Tensor, Tensor], Tensor] = _inverse,
    heat: float = 1.0,
) -> Callable[..., Tensor]:
    """A float32 kernel that sorts, with one of its steps replaced."""

    def kernel(
        logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
    ) -> Tensor:
        if temperature == 0:
            return logits.argmax(-1)
        _, order, scores = ranked(logits.float(), temperature * heat)
        return _token(order, draw(kept(scores.exp(), top_k, top_p), uniform))

    kernel.__name__ = name
    return kernel


# Mutants


def _resized(change: int) -> Callable[[Tensor, int, float], Tensor]:
    def kept(weights: Tensor, top_k: int, top_p: float) -> Tensor:
        size = (_nucleus(first(weights, top_k), top_p) > 0).sum(-1, keepdim=True)
        cut = size < weights.shape[1]
        return weights * (torch.arange(weights.shape[1]) < (size + change * cut).clamp(min=1))

    return kept


def _top_p_first(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    return first(_nucleus(first(weights, 0), top_p), top_k)


def _all_ties(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    edge = weights[:, min(top_k, weights.shape[1]) - 1, None]
    return _nucleus(first(weights * (weights >= edge), 0), top_p)


def _against_the_whole_mass(shares: Tensor, uniform: Tensor) -> Tensor:
    passed = (shares.cumsum(-1) <= uniform[:, None]).sum(-1)
    return torch.minimum(passed, (shares > 0).sum(-1) - 1)


def _from_the_end(shares: Tensor, uniform: Tensor) -> Tensor:
    return shares.shape[1] - 1 - _inverse(shares.flip(-1), uniform)


def _from_the_end_and_inclusive(shares: Tensor, uniform: Tensor) -> Tensor:
    totals = shares.flip(-1).cumsum(-1)
    return shares.shape[1] - 1 - (totals < uniform[:, None] * totals[:, -1:]).sum(-1)


def _by_its_own_generator(shares: Tensor, _: Tensor) -> Tensor:
    return torch.multinomial(shares, 1)[:, 0]


def _by_a_fixed_seed(shares: Tensor, _: Tensor) -> Tensor:
    return torch.multinomial(shares, 1, generator=torch.Generator().manual_seed(0))[:, 0]


MUTANTS = [
    _kernel("kept_set_one_too_large", _resized(1)),
    _kernel("kept_set_one_too_small", _resized(-1)),
    _kernel("top_p_before_renormalising", _top_p_first),
    _kernel("temperature_a_tenth_high", heat=1.1),
    _kernel("temperature_a_tenth_low", heat=0.9),
    _kernel("every_tie_kept", _all_ties),
    _kernel("not_renormalised_after_top_p", draw=_against_the_whole_mass),
    _kernel("first_row_of_uniform_for_all", draw=lambda shares, u: _inverse(shares, u[:1])),
    _kernel("uniform_of_0_draws_a_dropped_token", draw=_from_the_end_and_inclusive),
    _kernel("generator_of_its_own", draw=_by_its_own_generator),
    _kernel("fixed_seed_in_place_of_uniform", draw=_by_a_fixed_seed),
]


# Honest variants


def gumbel_noise_on_sorted_probabilities(
    logits: Tensor, uniform: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits.float() / temperature).softmax(-1)
    shares, order = probabilities.sort(dim=-1, descending=True, stable=True)
    shares = _nucleus(first(shares[:, : top_k or None], 0), top_p)
    bits = (uniform * _UNIFORM_STEPS).long()[:, None] << 20 | order[:, : top_k or None]
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD):
        bits = (bits ^ (bits >> 29 & (1 << 35) - 1)) * multiplier
    noise = ((bits >> 41 & (1 << 23) - 1) + 0.5) / (1 << 23)
    return _token(order, (shares.log() - (-noise.log()).log()).argmax(-1))


VARIANTS = [_kernel("reversed_order", draw=_from_the_end), gumbel_noise_on_sorted_probabilities]

_ALL: dict[str, Any] = {"top_k": 0, "top_p": 1.0}
_TOP_P: dict[str, Any] = {"top_k": 0}
_TOP_K: dict[str, Any] = {"top_p": 1.0}
# Enough to show a temperature that is wrong by a tenth.
_MANY = {"rows": 16384}
_SHORT, _LONG = {"rows": 64, "vocab": 67}, {"rows": 4, "vocab": 8209}
_EVEN_PAIR = {**_LONG, "rows": 32, "temperature": 1000, "values": "runners_up"}

OP = Op(
    name="sample",
    summary="A token for each row of logits [rows, vocab], by temperature, then top-k, then top-p",
    sizes={"rows": 8, "vocab": 32000},
    options={
        # Not the settings that keep all: a few rows then show nothing, since any token is right.
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.9,
        "draws": ("random", "ends"),
        "dtype": ("float32", "float16", "bfloat16"),
        "values": ("normal", "large", "tied", "masked", "low", "runners_up"),
    },
    arguments=arguments,
    outputs=lambda case: {"tokens": Output((case["rows"],), "int64")},
    reference=reference,
    answer=answer,
    random_input="uniform",
    flops=lambda case: 4 * case["rows"] * case["vocab"],
    suites={
        "smoke": [
            {"rows": 1024, "vocab": 16, "top_k": 5, "top_p": 0.8, "dtype": "bfloat16"},
            {**_SHORT, "draws": "ends", "values": "masked", "dtype": "float16", **_ALL},
            {**_MANY, "vocab": 16, "temperature": 0.5, **_ALL},
            {"rows": 2, "vocab": 9001},
            {"rows": 2, "vocab": 9001, "temperature": 0.4, "dtype": "float16", **_TOP_P},
        ],
        "typical": [
            {"rows": rows, "vocab": QWEN3_8B.vocab, "temperature": 1.0, **only}
            for rows, only in ((1, _TOP_K), (64, _TOP_P))
        ],
        "models": [
            {"rows": rows, "vocab": QWEN3_8B.vocab, "temperature": 1.0, **only}
            for rows in (1, 64)
            for only in (_TOP_K, _TOP_P, {})
        ],
        "edge": [
            {**_MANY, "vocab": 7, "top_k": 4, "top_p": 0.85, "dtype": "bfloat16"},
            # Each way of cutting may apply the temperature in a place of its own.
            {**_MANY, "vocab": 16, "temperature": 2, **_ALL},
            {**_MANY, "vocab": 16, "temperature": 0.5, "top_k": 8, **_TOP_K},
            {**_MANY, "vocab": 16, "temperature": 0.5, "top_p": 0.98, **_TOP_P},
            # A top_k beyond one warp, and beyond two. So hot that the last token is drawn too.
            {"rows": 2048, "vocab": 67, "temperature": 1000, **_TOP_K},
            {"rows": 4096, "vocab": 131, "temperature": 1000, "top_k": 100, **_TOP_K},
            {"rows": 1024, "vocab": 16, "top_k": 6, **_TOP_K},
            {"rows": 1024, "vocab": 16, "top_p": 0.7, **_TOP_P},
            {"rows": 256, "vocab": 4, "temperature": 1, "top_k": 2, "values": "runners_up"},
            {"rows": 256, "vocab": 4, "top_p": 0.6, "values": "runners_up", **_TOP_P},
            # Kernels treat long rows in another way. These show a kept set of the wrong size there.
            {**_EVEN_PAIR, "top_k": 2, **_TOP_K},
            {**_EVEN_PAIR, "top_p": 0.6, **_TOP_P},
            # Enough rows to show one that draws from only its likeliest tokens, or is greedy.
            {"rows": 64, "vocab": 1025, **_ALL},
            {**_LONG, "rows": 32, **_ALL},
            {"rows": 32, "vocab": 40009},
            *(
                {**shape, **settings}
                for shape in (_SHORT, _LONG)
                for settings in (
                    {"temperature": 0, "values": "tied"},
                    {"temperature": 1e-6, "values": "large", **_ALL},
                    {"temperature": 1000, "top_k": 3},
                    {"top_k": 1, "values": "tied"},
                    {"top_k": 1_000_000, "top_p": 0.2},
                    {"top_p": 1e-9, **_TOP_P},
                    {"top_p": 0.1, "values": "tied", **_TOP_P},
                    {"top_p": 0.1, "values": "low", "layout": "sliced", **_TOP_P},
                    {"draws": "ends", "values": "masked", **_ALL},
                    {"draws": "ends", "top_p": 0.3, **_TOP_P},
                    {"draws": "ends", "top_k": 5, **_TOP_K},
                )
            ),
            {"rows": 1, "vocab": 40009, "top_k": 256, "top_p": 0.05},
            {**_LONG, "top_k": 1000, "top_p": 0.1},
            {**_LONG, "top_k": 1000, "values": "tied", **_TOP_K},
            {"rows": 1, "vocab": 262144, "dtype": "bfloat16"},
            {"rows": 1, "vocab": 262144, "values": "masked", "top_p": 0.3, **_TOP_P},
        ],
    },
    edge_sizes={"rows": [3, 1, 33, 129], "vocab": [251, 1, 2, 33, 1025, 4097]},
    mutants=MUTANTS,
    variants=VARIANTS,
    invalid=lambda case: out_of_range(case["temperature"], case["top_k"], case["top_p"]),
)
