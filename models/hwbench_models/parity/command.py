"""`hwbench parity`: the table, and what it says about a failure."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import mode

import torch
from rich.text import Text
from torch import Tensor

from hwbench import KernelFault, OpenBackend, UsageError, print_line, print_table
from hwbench_models.config import Config
from hwbench_models.parity.bounds import Expected, Verdict, expectations
from hwbench_models.parity.dump import (
    Dump,
    read_config,
    read_dump,
    require_empty,
    require_memory,
    write_dump,
)
from hwbench_models.parity.evaluation import evaluate, random_dump
from hwbench_models.parity.mistakes import explanation, possible_mistakes
from hwbench_models.parity.printing import Printing, too_few_digits
from hwbench_models.transformer import References

_NAMED = 12
_MORE_DIGITS = "Print at least six significant digits, as with %g or %e"


def write(folder: Path, config_file: Path | None, seed: int) -> None:
    config = read_config(config_file, complete=False) if config_file else Config()
    require_empty(folder)
    require_memory(config, config_file)
    write_dump(folder, random_dump(config, seed))
    print_line(f"Wrote a dump to {folder}: float32 weights, and what they give in float64.")


def judge(folder: Path, backend: OpenBackend | None, fused: bool) -> int:
    """The exit status."""
    dump = read_dump(folder)
    if broken := [name for name, weight in dump.weights.items() if not weight.isfinite().all()]:
        for name in broken:
            print_line(
                f"w_{name} failed: it holds NaN or infinity, so nothing can agree with it", "red"
            )
        return 1
    expected = expectations(dump, References())
    doubted = [name for name, each in expected.items() if each.judge(dump.results[name]).reason]
    # Lost digits can excuse a tensor, but never make it pass.
    coarse = too_few_digits(dump) if doubted else {}
    allowed = expectations(dump, References(), coarse) if coarse else expected
    failed = [_show("dump", dump.results, allowed, doubted)]
    if failed[0]:
        _show_mistakes(dump, coarse, logits_wrong="logits" in failed[0])
        if coarse:
            print_line(f"The bounds allow for {_coarse_files(coarse, dump)}. {_MORE_DIGITS}.")
    if backend:
        simulated = ", simulated" if backend.mode == "sim" else ""
        title = f"{backend.name} kernels{simulated}, {'' if fused else 'un'}fused attention"
        print_line("")
        try:
            results = evaluate(dump, backend.ops, backend.device, torch.float32, fused)
        except (NotImplementedError, AttributeError) as reason:
            raise UsageError(f"{backend.name} cannot run the model: {reason}") from None
        except (KernelFault, RuntimeError) as error:
            print_line(f"{title}: failed: {type(error).__name__}: {error}", "red")
            return 1
        if show_arithmetic(backend):
            expected = expectations(dump, References(), arithmetic=backend.arithmetic)
        failed.append(_show(title, results, expected))
    if any(failed):
        return 1
    if doubted:
        raise UsageError(
            f"the dump agrees only as far as its digits can show, with "
            f"{_coarse_files(coarse, dump)}. {_MORE_DIGITS}"
        )
    if blurred := [name for name, each in expected.items() if each.is_blurred]:
        raise UsageError(
            f"with these weights, float32's own error could hide one of 1% in {_listed(blurred)}. "
            "Try weights that are better conditioned, such as those of --write"
        )
    return 0


def show_arithmetic(backend: OpenBackend) -> bool:
    """Whether the backend declares any."""
    if declared := str(backend.arithmetic):
        print_line(
            f"The bounds allow for the arithmetic declared for {backend.name}: {declared}.",
            "yellow",
        )
    return bool(declared)


def _coarse_files(coarse: Mapping[str, Printing], dump: Dump) -> str:
    printing = mode(coarse.values())
    name = next(name for name in coarse if coarse[name] == printing)
    others = f" (and too few in {len(coarse) - 1} more)" * (len(coarse) > 1)
    return f"only {printing} in {'w_' * (name in dump.weights)}{name}.txt{others}"


def _show(
    title: str,
    results: Mapping[str, Tensor],
    expected: Mapping[str, Expected],
    doubted: Collection[str] = (),
) -> list[str]:
    """Prints one row for each tensor, and gives the names of those that failed."""
    unsure = {name for name, each in expected.items() if each.is_blurred or name in doubted}
    verdicts = {name: each.judge(results[name]) for name, each in expected.items()}
    print_line(f"{title} against float64", "bold")
    print_table(
        ["tensor", "shape", "status", "rel. L2 error", "err/bound", "at worst"],
        (_row(name, expected[name], verdict, name in unsure) for name, verdict in verdicts.items()),
    )
    failed = [name for name, verdict in verdicts.items() if verdict.reason]
    blurred = len(unsure.difference(failed))
    counts = f"{len(verdicts) - len(failed) - blurred} passed, {len(failed)} failed"
    print_line(counts + (f", {blurred} inconclusive" if blurred else ""), "bold")
    if failed:
        print_line(f"failed: {_listed(failed)}", "red")
        caveat = " Inconclusive tensors agree only within wide bounds." * bool(blurred)
        print_line(_extent_of_agreement(list(verdicts), failed) + caveat)
    return failed


def _row(name: str, expected: Expected, verdict: Verdict, unsure: bool) -> list[str | Text]:
    status = Text("inconclusive", "yellow") if unsure else Text("passed", "green")
    return [
        name,
        "×".join(map(str, expected.value.shape)),
        Text("failed", "red") if verdict.reason else status,
        f"{verdict.error:.1e}" if verdict.error < 1e6 else "",
        f"{verdict.ratio:,.2f}" if verdict.ratio < 1e9 else "∞" * math.isinf(verdict.ratio),
        verdict.reason,
    ]


def _extent_of_agreement(in_order: list[str], failed: list[str]) -> str:
    first = in_order.index(failed[0])
    later = in_order[first + 1 :]
    if later and len(failed) == 1:
        return f"Everything before and after {failed[0]} agrees: look at how it alone is produced."
    if failed[0] == "logits":
        return "The logits already differ, so the forward pass is at fault."
    if failed[0] == "loss":
        return "The logits agree and the loss does not: look at the loss and its targets."
    reach = (
        f"gradients agree back through the model as far as {in_order[first - 1]}"
        if in_order[first - 1] != "loss"
        else "no gradient agrees before it"
    )
    return f"The logits and the loss agree. The first to differ is {failed[0]}; {reach}."


def _show_mistakes(dump: Dump, coarse: Mapping[str, Printing], logits_wrong: bool) -> None:
    mistakes, whole = explanation(dump, coarse)
    if whole:
        print_line(f"The whole dump is explained by {', and '.join(mistakes)}.", "bold yellow")
    elif mistakes and logits_wrong:
        print_line(
            f"The logits, but not all the rest, are explained by {', and '.join(mistakes)}.",
            "yellow",
        )
    else:
        tried = len(possible_mistakes(dump))
        print_line(f"None of the {tried} common mistakes that could apply explains it.")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
