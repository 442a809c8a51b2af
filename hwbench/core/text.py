"""Users' text stays text."""


def visible(text: str) -> str:
    """One line, with control characters, and those that hide or reorder text, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def storable(text: str) -> str:
    """A message about undecodable bytes holds lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
