"""The characters of a heat map's rows, from the mildest to the worst."""

MEANINGS = {
    ".": "no update",
    "-": "updated, not compared across ranks",
    "=": "the ranks agree",
    "s": "optimizer settings or state differ",
    "g": "gradients differ",
    "w": "weights differ",
    "?": "a warning begins here",
    "!": "an error begins here",
}
NOTHING, ALONE, AGREE, STATE, GRADIENT, WEIGHTS, WARNING, ERROR = _ORDER = tuple(MEANINGS)


def worst(*marks: str) -> str:
    return max(marks, key=_ORDER.index)


def is_problem(mark: str) -> bool:
    return mark not in (NOTHING, ALONE, AGREE)
