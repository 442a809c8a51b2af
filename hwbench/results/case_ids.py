"""What a case's id says by itself, for those who have a result and not its op."""


def spelled_out(case: str) -> dict[str, str]:
    """The sizes, the types, and then any other parameter that is away from its default."""
    items = (item.partition("=") for item in case.partition("[")[2].removesuffix("]").split(","))
    return {name: value for name, _, value in items if value}


def is_type(parameter: str) -> bool:
    """As `Op.type_options` has it."""
    return parameter == "dtype" or parameter.rpartition("_")[2] == "format"


def dtype_of(case: str) -> str:
    """For quantised data, its format."""
    return " ".join(value for name, value in spelled_out(case).items() if is_type(name))
