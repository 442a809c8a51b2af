"""What a run showed about a model's weights: how much was checked, and a decoding step's time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hwbench.results.records import ModelWeights, Report, Result, TensorGroup


def model_summaries(report: Report) -> Iterator[str]:
    by_case: dict[str, list[Result]] = defaultdict(list)
    # Times from unlike devices are never added up.
    timed: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in report.results:
        by_case[result.case].append(result)
        if result.timing and result.status == "passed":
            timed[report.device_of(result).device][result.case].append(result)
    for model in report.environment.models:
        yield _share_checked(model, by_case, report.interrupted)
        for device, results in timed.items():
            if step := _decoding_step(model, results):
                yield f"One decoding step{f' on {device}' * (len(timed) > 1)}: {step}"


def _share_checked(
    model: ModelWeights, by_case: Mapping[str, Sequence[Result]], interrupted: bool
) -> str:
    def tried(group: TensorGroup) -> list[Sequence[Result]]:
        # Only in a run that ended was a case with no result left out on purpose.
        return [by_case.get(case, ()) for case in group.cases if interrupted or case in by_case]

    def shows_nothing(group: TensorGroup) -> list[Result]:
        return [result for results in tried(group) for result in results if result.also_passes]

    def is_checked(group: TensorGroup) -> bool:
        verdicts = [any(result.is_checked for result in results) for results in tried(group)]
        return bool(verdicts) and all(verdicts) and not shows_nothing(group)

    checked = list(filter(is_checked, model.groups))
    hollow = "".join(
        f" Not counted, since {result.also_passes} would pass: {result.case}."
        for group in model.groups
        for result in shows_nothing(group)[-1:]
    )
    covered, whole = (sum(g.stored_bytes for g in groups) for groups in (checked, model.groups))
    tensors, all_tensors = (sum(g.tensors for g in groups) for groups in (checked, model.groups))
    # Rounded down, so that 100% means all.
    share = 1000 * covered // max(whole, 1) / 10
    return (
        f"{model.file}{f' ({model.parts} parts)' * (model.parts > 1)}: {share:g}% of "
        f"{whole / 1e6:,.1f} MB checked, {tensors} of {all_tensors} tensors, by the first of each "
        f"shape and format.{hollow}"
    )


def _decoding_step(model: ModelWeights, timed: Mapping[str, Sequence[Result]]) -> str | None:
    count, time_us, floors, kernels = 0, 0.0, [], []
    for group in model.groups:
        if group.products_a_step and group.product and group.product in timed:
            timings = {r.kernel: r.timing for r in timed[group.product] if r.timing}
            kernel, timing = min(timings.items(), key=lambda item: item[1].median_us)
            count += group.products_a_step
            time_us += group.products_a_step * timing.median_us
            floors.append(group.products_a_step * (timing.floor_us or 0))
            kernels.append(kernel)
    if not count:
        return None
    needed = sum(group.products_a_step for group in model.groups)
    which = f"its {count}" if count == needed else f"only {count} of its {needed}"
    floor = (
        f"; the floor is {sum(floors):,.1f} µs ({sum(floors) / time_us:.0%})" if all(floors) else ""
    )
    return (
        f"{which} mat-vecs add up to {time_us:,.1f} µs with the fastest kernel for each "
        f"({', '.join(dict.fromkeys(kernels))}){floor}."
    )
