"""`hwbench train`: train, compare with the reference, and generate."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch
from rich.text import Text
from torch import Tensor

from hwbench import Arithmetic, KernelFault, OpenBackend, UsageError, print_line, print_table
from hwbench_models.config import Config
from hwbench_models.parity.command import show_arithmetic
from hwbench_models.parity.dump import read_config, require_memory
from hwbench_models.training.corpus import Corpus, read_text, seeded
from hwbench_models.training.generated import require_each_strategy, require_kept
from hwbench_models.training.tracking import (
    QUANTITIES,
    ReferenceCurve,
    divergence,
    reference_curve,
    shows_learning,
)
from hwbench_models.training.trainer import Decoding, Trainer
from hwbench_models.training.transfers import counted

# The four reference runs hold this many times the memory of a parity check, which holds one.
_MEMORY_FACTOR = 3


@dataclass(frozen=True)
class Job:
    config: Config
    corpus: Corpus
    steps: int
    seed: int
    lr: float

    def batches(self, device: str) -> Iterator[Tensor]:
        return self.corpus.batches(self.config, self.steps, self.seed, device)

    def trainer(self, backend: OpenBackend) -> Trainer:
        return Trainer(backend, self.config, seed=self.seed, lr=self.lr)


def prepare(text: Path | None, config_file: Path | None, steps: int, seed: int, lr: float) -> Job:
    config = read_config(config_file, complete=False) if config_file else Config()
    corpus = read_text(text, config.seq) if text else None
    if corpus:
        config = replace(config, vocab=len(corpus.alphabet))
    require_memory(config, config_file or text, _MEMORY_FACTOR)
    return Job(config, corpus or seeded(config, seed), steps, seed, lr)


def train(
    job: Job, backend: OpenBackend, reference_steps: int, decoding: Decoding, tokens: int
) -> int:
    """The exit status."""
    trainer, config = job.trainer(backend), job.config
    trainer.decoding = decoding
    weights = sum(weight.numel() for weight in trainer.weights.values())
    print_line(
        f"{backend.name}{', simulated' * (backend.mode == 'sim')}: {weights:,} weights, "
        f"{config.batch}×{config.seq} tokens a step, a vocabulary of {config.vocab:,}",
        "bold",
    )
    show_arithmetic(backend)
    reference = _reference(job, reference_steps, backend.arithmetic)
    try:
        failure = _learn(job, backend, trainer, reference)
        if failure:
            print_line(f"failed: {failure}", "bold red")
            return 1
        if tokens:
            _generate(job, backend, trainer, tokens)
    except UsageError:
        raise
    except Exception as error:
        lacks_op = isinstance(error, AttributeError) and error.obj is backend.ops
        if lacks_op or isinstance(error, NotImplementedError):
            raise UsageError(f"{backend.name} cannot run the model: {error}") from None
        print_line(f"failed: {type(error).__name__}: {error}", "bold red")
        return 1
    judged = len(reference.values)
    print_line(f"passed: it tracked the reference for {judged} of {job.steps} steps", "bold green")
    if judged < min(job.steps, reference_steps):
        print_line("After those, float32's own error could hide one of 1%.")
    if judged < job.steps:
        print_line("The later steps only had to stay finite, and not end far above the first.")
    return 0


def _reference(job: Job, steps: int, arithmetic: Arithmetic) -> ReferenceCurve:
    """Refuses settings with which a wrong backend would pass."""
    compared = islice(job.batches("cpu"), steps)
    reference = reference_curve(job.config, compared, arithmetic, seed=job.seed, lr=job.lr)
    # The second step's loss is the first to show an update.
    if len(reference.values) < 2:
        raise UsageError(
            "with these settings, float32's own error could hide one of 1% by the second step. "
            "Try a lower --lr, or a larger vocabulary"
        )
    if not shows_learning(reference, job.config, job.batches("cpu"), job.seed):
        raise UsageError(
            f"at --lr {job.lr:g}, a backend that never changed the weights would pass. "
            "Try a higher one"
        )
    return reference


def _learn(job: Job, backend: OpenBackend, trainer: Trainer, reference: ReferenceCurve) -> str:
    """Prints a row for each step, and says why the curve is wrong if it is."""
    results, transfers = [], []
    for batch in job.batches(backend.device):
        with counted(backend.device) as seen:
            results.append(trainer.step(batch[:, :-1], batch[:, 1:]))
        transfers.append(seen.count)
    curve = torch.stack([torch.stack(pair) for pair in results]).cpu().double()
    rates = None
    failure = _departure(curve, reference) or divergence(
        curve[:, 0], job.config, job.batches("cpu"), seed=job.seed, lr=job.lr
    )
    if not failure and backend.mode != "sim":
        timed_curve, seconds = _timed(job, backend)
        if failure := _departure(timed_curve, reference):
            curve = timed_curve
        else:
            rates = [job.config.batch * job.config.seq / each for each in seconds]

    headers = ["step", "loss", "reference", "grad. norm", "err/bound", "host transfers"]
    rows, ratios = [], reference.ratios(curve).amax(1).tolist()
    for at, (loss, norm) in enumerate(curve.tolist()):
        row: list[str | Text] = [str(at + 1), f"{loss:.6f}", "", f"{norm:.4g}", ""]
        if at < len(ratios):
            row[2] = f"{reference.values[at, 0]:.6f}"
            row[4] = Text(f"{ratios[at]:,.2f}", "red" * (ratios[at] > 1))
        rows.append([*row, str(transfers[at]), *([f"{rates[at]:,.0f}"] if rates else [])])
    print_table(headers + ["tokens/s"] * bool(rates), rows)
    if backend.mode == "sim":
        print_line("Simulated on this CPU, so nothing is timed.")
    if backend.device == "cpu":
        print_line(
            "The tensors are on the host: transfers are the calls that would make one elsewhere."
        )
    return failure


def _timed(job: Job, backend: OpenBackend) -> tuple[Tensor, list[float]]:
    """A second run: the kernels are built by now, and no counting slows it."""
    trainer, curve, seconds = job.trainer(backend), [], []
    for batch in job.batches(backend.device):
        start = time.perf_counter()
        results = trainer.step(batch[:, :-1], batch[:, 1:])
        # Reading waits for all of the step.
        curve.append(torch.stack(results).tolist())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(curve, dtype=torch.float64), seconds


def _departure(curve: Tensor, reference: ReferenceCurve) -> str:
    for at, which in (reference.ratios(curve) > 1).nonzero().tolist():
        culprit = ("a forward kernel", "a backward kernel, or the norm")[which]
        return (
            f"at step {at + 1} the {QUANTITIES[which]} is {curve[at, which]:.7g}, and the "
            f"reference's is {reference.values[at, which]:.7g} ± {reference.bounds[at, which]:.1g}"
            + (f". Nothing has been learnt yet, so look at {culprit}" if at == 0 else "")
        )
    for at, which in (~curve.isfinite()).nonzero().tolist():
        return f"at step {at + 1} the {QUANTITIES[which]} is {curve[at, which]}"
    return ""


def _generate(job: Job, backend: OpenBackend, trainer: Trainer, count: int) -> None:
    start = job.corpus.tokens[: job.config.seq]
    prompt = start[None].to(backend.device)
    with counted(backend.device) as seen:
        generated = trainer.generate(prompt, count, seed=job.seed)
    tokens, rate = generated[0].tolist(), ""
    require_kept(trainer, job.config, start.tolist(), tokens)
    began = time.perf_counter()
    again = trainer.generate(prompt, count, seed=job.seed)[0].tolist()
    if backend.mode != "sim":
        rate = f", {count / (time.perf_counter() - began):,.0f} tokens/s"
    if again != tokens:
        raise KernelFault("the same seed then generated other tokens")
    require_each_strategy(trainer, job.config, prompt, count)
    print_line("")
    print_line(
        f"Generated {count} tokens, with {seen.count / count:.3g} host transfers a token{rate}"
    )
    print_line(f"prompt: {job.corpus.spelt(start.tolist())}")
    print_line(f"then:   {job.corpus.spelt(tokens)}")
