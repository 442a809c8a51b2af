"""Whether generated tokens are ones that the float64 model could have drawn."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

import hwbench
from hwbench import KernelFault
from hwbench_models.config import Config
from hwbench_models.training.trainer import Decoding, Trainer
from hwbench_models.transformer import References, Transformer

# Each takes a forward pass in float64.
_MOST_JUDGED = 32
# Far above float32's error in a logit, relative to the largest, and so in the mass at top_p's edge.
_SLACK = 1e-3
# Each keeps few tokens, where the user's settings may keep them all.
_STRICT = (
    Decoding(temperature=0),
    Decoding(temperature=4, top_k=2),
    Decoding(temperature=4, top_p=0.25),
)
_MOST_STRICT = 12


def require_each_strategy(trainer: Trainer, config: Config, prompt: Tensor, count: int) -> None:
    chosen = trainer.decoding
    for decoding in _STRICT:
        trainer.decoding = decoding
        tokens = trainer.generate(prompt, min(count, _MOST_STRICT))
        require_kept(trainer, config, prompt[0].tolist(), tokens[0].tolist())
    trainer.decoding = chosen


def require_kept(trainer: Trainer, config: Config, prompt: list[int], tokens: list[int]) -> None:
    if outside := [token for token in tokens if not 0 <= token < config.vocab]:
        raise KernelFault(f"it generated the token {outside[0]}, which is not in the vocabulary")
    weights = {name: weight.cpu().double() for name, weight in trainer.weights.items()}
    model = Transformer(config, weights, References())
    for at, token in enumerate(tokens[:_MOST_JUDGED]):
        logits = model.logits(torch.tensor([(prompt + tokens[:at])[-config.seq :]]))[-1]
        if not logits.isfinite().all():
            raise KernelFault("the trained weights give logits that are not finite")
        if logits[token] < _least_kept(logits, trainer.decoding):
            raise KernelFault(
                f"generated token {at + 1} is number {int((logits > logits[token]).sum()) + 1} by "
                f"probability, which {trainer.decoding} does not keep. "
                f"Look at {'sample' if trainer.decoding.temperature else 'argmax'}"
            )


def _least_kept(logits: Tensor, decoding: Decoding) -> Tensor:
    error = _SLACK * logits.abs().max()
    # Logits that are off by `error` move any share of the mass by at most this factor.
    factor = float((2 * error / decoding.temperature).exp()) if decoding.temperature else 1.0
    widened = replace(decoding, top_p=min(1.0, decoding.top_p * factor))
    # The reference draws in order of probability, so the largest uniform gives the last one kept.
    uniform = logits.new_tensor([1 - 2.0**-52])
    last = hwbench.reference("sample", logits=logits[None], uniform=uniform, **asdict(widened))
    return logits[last[0]] - 2 * error
