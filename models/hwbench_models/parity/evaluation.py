"""The logits, loss and gradients that a dump's weights and tokens give."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwbench_models.config import Config
from hwbench_models.parity.dump import Dump
from hwbench_models.transformer import References, Transformer, random_weights


def evaluate(
    dump: Dump,
    ops: Any,
    device: str = "cpu",
    dtype: torch.dtype = torch.float64,
    fused: bool = True,
) -> dict[str, Tensor]:
    """In the order in which they are computed, so gradients go from the last layer to the first."""
    weights = {n: w.to(device, dtype).detach().requires_grad_() for n, w in dump.weights.items()}
    model, names = Transformer(dump.config, weights, ops, fused), list(reversed(weights))
    logits = model.logits(dump.ids.to(device))
    loss = model.loss(logits, dump.targets.to(device))
    if not loss.requires_grad:
        raise NotImplementedError("its kernels carry no gradient")
    gradients = torch.autograd.grad(loss, [weights[n] for n in names], materialize_grads=True)
    results = {"logits": logits, "loss": loss}
    results.update((f"g_{name}", found) for name, found in zip(names, gradients, strict=True))
    return {name: tensor.detach().cpu().double() for name, tensor in results.items()}


def random_dump(config: Config, seed: int) -> Dump:
    generator = torch.Generator().manual_seed(seed % 2**64)
    ids, targets = torch.randint(config.vocab, (2, config.batch, config.seq), generator=generator)
    dump = Dump(config, ids, targets, random_weights(config, generator), {})
    return replace(dump, results=evaluate(dump, References()))
