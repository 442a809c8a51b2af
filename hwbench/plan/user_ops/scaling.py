"""Scales sizes down until a problem fits. docs/problems.md states the rule."""

from collections.abc import Callable, Collection, Mapping

Sizes = dict[str, int]
Elements = Callable[[Sizes], int | None]
"""How many the inputs, the weights and the largest intermediate hold. None for refused sizes."""

_FLOORS = (16, 8, 4, 2)


def scaled_down(
    stated: Mapping[str, int], elements: Elements, most: int, pinned: Collection[str] = ()
) -> Sizes:
    """Halves the sizes in turn, largest first. It gives the smallest found if none fits."""
    sizes = dict(stated)
    held = elements(sizes)
    for floor in _FLOORS:
        before = None
        while sizes != before:
            before = sizes
            for name in sorted(before, key=before.__getitem__, reverse=True):
                if held is None or held <= most:
                    return sizes
                size = before[name]
                if name in pinned or size < 2 * floor or sizes[name] < size:
                    continue
                # Where one cannot change alone, it may have to stay equal to others.
                equal = [other for other in sizes if sizes[other] == size and other not in pinned]
                for names in ([name], equal):
                    smaller = {**sizes, **dict.fromkeys(names, size // 2)}
                    # Fewer groups save nothing, but let the sizes that they divide fall.
                    if (now := elements(smaller)) and (now < held or floor == _FLOORS[0]):
                        sizes, held = smaller, now
                        break
    return sizes
