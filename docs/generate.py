"""Writes ops.md and cli.md from the code: `make docs`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from typer.main import get_command

from hwbench import Input, Op
from hwbench.cli.app import app
from hwbench.core.lists import flattened
from hwbench.core.op import VALUES
from hwbench.core.parameters import make_case
from hwbench.core.suites import SUITES, suite_cases
from hwbench.plugins.registry import registry

_NOTICE = "<!-- `make docs` writes this page from the code. -->"
_COMMON = ("dtype", "values", "layout", "only", "grad", "gguf", "tensor")


def ops_page() -> Iterator[str]:
    yield f"# Ops\n\n{_NOTICE}\n"
    yield "Parameters are shown with their defaults, and tensors with their shapes in that case."
    yield "[Checking a kernel](kernels.md#choose-cases) has the parameters that all ops share."
    for op in registry().ops.values():
        yield f"\n## {op.name}\n"
        yield f"`{op.name}({', '.join(op.argument_names)}) -> {', '.join(op.output_names)}`\n"
        yield f"{op.summary}.\n"
        yield from (f"- **{title}:** {', '.join(items)}" for title, items in _facts(op) if items)


def _facts(op: Op) -> Iterator[tuple[str, list[str]]]:
    case = make_case(op, {})
    common = {*_COMMON, *op.common_options}
    own = {name: value for name, value in op.defaults.items() if name not in common}
    inputs = {n: spec for n, spec in _firsts(op.arguments(case)).items() if isinstance(spec, Input)}
    yield "Parameters", [f"`{name}={str(value).lower()}`" for name, value in own.items()]
    for title, specs in (("Inputs", inputs), ("Outputs", _firsts(op.outputs(case)))):
        yield title, [f"`{name}` {spec.dtype} {list(spec.shape)}" for name, spec in specs.items()]
    yield "Further values", [f"`{name}`" for name in op.extra_values if name not in VALUES]
    yield "Gradients", ["with `grad=true`" if op.differentiable else "none"]
    yield "Real weights", ["with `gguf=FILE,tensor=NAME`"] if op.from_gguf else []
    counts = {suite: len(suite_cases(op, suite)) for suite in SUITES}
    yield "Cases", [f"{count} in `{suite}`" for suite, count in counts.items() if count]
    for title, functions in (("Mutants", op.mutants), ("Honest variants", op.variants)):
        yield title, [function.__name__.replace("_", " ") for function in functions]


def _firsts(named: Mapping[str, Any]) -> dict[str, Any]:
    """A list is shown by its first item."""
    return flattened(
        {n: given[:1] if isinstance(given, list) else given for n, given in named.items()}
    )


def cli_page() -> Iterator[str]:
    yield f"# Command line\n\n{_NOTICE}\n"
    yield "[Results](results.md) has the exit statuses."
    group: Any = get_command(app)
    for name, command in group.commands.items():
        arguments = [p.metavar for p in command.params if p.param_type_name == "argument"]
        yield f"\n## {name}\n\n`hwbench {' '.join([name, *arguments])}`\n\n{command.help}"
        if options := [p for p in command.params if p.param_type_name == "option"]:
            yield "\n| Option | Does | Default |\n|---|---|---|"
            yield from map(_option_row, options)


def _option_row(option: Any) -> str:
    value = "" if option.is_flag else f" {option.metavar or 'NUMBER'}"
    default = "" if option.default is None or option.is_flag else f"`{option.default}`"
    cells = (f"`{option.opts[0]}{value}`", option.help, default)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def pages() -> dict[str, str]:
    return {"ops.md": "\n".join(ops_page()) + "\n", "cli.md": "\n".join(cli_page()) + "\n"}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
