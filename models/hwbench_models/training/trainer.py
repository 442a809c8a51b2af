"""AdamW and generation over the common op interface. Nothing here reads from the device."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import hwbench
from hwbench import UsageError
from hwbench_models.config import Config
from hwbench_models.training.randomness import Uniforms
from hwbench_models.transformer import Transformer, random_weights

_TINY = Config()


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The settings of the `sample` op. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        # The op's reference refuses what its kernels would.
        hwbench.reference(
            "sample", logits=torch.zeros(1, 1), uniform=torch.zeros(1), **asdict(self)
        )


class Trainer:
    """A transformer with seeded float32 weights, and its optimiser, on a backend's device."""

    # So that setting what is no setting, such as `trainer.temperature`, is an error.
    __slots__ = (
        *("_settings", "_decoding", "_steps", "_ops", "_device", "_model", "_uniforms"),
        *("_weights", "_params", "_grads", "_m", "_v"),
    )
    _dtype = torch.float32

    def __init__(
        self,
        backend: hwbench.OpenBackend,
        config: Config = _TINY,
        *,
        seed: int = 0,
        lr: float = 1e-4,
        weight_decay: float = 0.1,
        max_norm: float = 1.0,
    ) -> None:
        fixed = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8}
        self._settings = _accepted(lr=lr, weight_decay=weight_decay, max_norm=max_norm, **fixed)
        self._decoding, self._steps = Decoding(), 0
        self._ops, self._device = backend.ops, torch.device(backend.device)
        seed = _whole("seed", seed)
        drawn = random_weights(config, torch.Generator().manual_seed(seed % 2**64))
        self._weights = {name: w.to(self._device, self._dtype) for name, w in drawn.items()}
        self._params = list(self.weights.values())
        self._grads, self._m, self._v = (list(map(torch.zeros_like, self._params)) for _ in "gmv")
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        self._model = Transformer(config, leaves, backend.ops)
        self._uniforms = Uniforms(backend.device, seed)

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """By their names in a parity dump. They change in place, so load others with `copy_`."""
        return MappingProxyType(self._weights)

    @property
    def steps(self) -> int:
        """How many have been taken."""
        return self._steps

    @property
    def lr(self) -> float:
        return self._settings["lr"]

    @lr.setter
    def lr(self, lr: float) -> None:
        self._settings = _accepted(**{**self._settings, "lr": lr})

    @property
    def decoding(self) -> Decoding:
        return self._decoding

    @decoding.setter
    def decoding(self, decoding: Decoding) -> None:
        if not isinstance(decoding, Decoding):
            raise UsageError(f"decoding must be a Decoding, not {decoding!r}")
        self._decoding = decoding

    def step(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Learn a batch. Gives its loss and the gradient's norm before clipping, on the device."""
        self._require_tokens(ids=ids, targets=targets)
        if ids.shape != targets.shape:
            raise UsageError(f"ids has shape {list(ids.shape)}, and targets {list(targets.shape)}")
        with torch.enable_grad():
            loss = self._model.loss(self._model.logits(ids), targets)
        if not loss.requires_grad:
            raise NotImplementedError("the backend's kernels carry no gradient")
        found = torch.autograd.grad(loss, list(self._model.weights.values()))
        # Into tensors that never move, so that a kernel may keep their addresses on the device.
        torch._foreach_copy_(self._grads, found)
        state = {"params": self._params, "grads": self._grads, "m": self._m, "v": self._v}
        norm = self._ops.adamw(**state, step=self._steps + 1, **self._settings)
        self._steps += 1
        return loss.detach(), norm

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, *, seed: int | None = None) -> Tensor:
        """The `count` tokens that follow each row of `prompt`, on the device.

        A seed restarts the random state, which otherwise carries on from the last token.
        """
        self._require_tokens(prompt=prompt)
        if _whole("count", count) < 0:
            raise UsageError(f"count must be at least 0, not {count}")
        if seed is not None:
            self._uniforms.restart(_whole("seed", seed))
        (rows, given), config = prompt.shape, self._model.config
        tokens = torch.cat([prompt, prompt.new_zeros((rows, count))], 1)
        for at in range(given, given + count):
            logits = self._model.logits(tokens[:, max(0, at - config.seq) : at])
            tokens[:, at] = self._chosen(logits.reshape(rows, -1, config.vocab)[:, -1])
        return tokens[:, given:]

    def _chosen(self, logits: Tensor) -> Tensor:
        uniform = self._uniforms.draw(len(logits))
        if self._decoding.temperature == 0:
            return self._ops.argmax(logits=logits)
        return self._ops.sample(logits=logits, uniform=uniform, **asdict(self._decoding))

    def _require_tokens(self, **named: Tensor) -> None:
        """Their values are not checked, since that would wait for the device."""
        for name, tokens in named.items():
            if not isinstance(tokens, Tensor) or tokens.dtype != torch.int64 or tokens.dim() != 2:
                raise UsageError(f"{name} must be an int64 tensor of shape [batch, seq]")
            if not tokens.numel():
                raise UsageError(f"{name} is empty")
            if tokens.device != self._device:
                raise UsageError(f"{name} is on {tokens.device}, and must be on {self._device}")


def _accepted(**settings: float) -> dict[str, float]:
    """The optimiser's settings, unless the op's reference refuses them."""
    lists = {name: [torch.zeros(1)] for name in ("params", "grads", "m", "v")}
    hwbench.reference("adamw", **lists, step=1, **settings)
    return settings


def _whole(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise UsageError(f"{name} must be a whole number, not {value!r}")
    return int(value)
