"""The characters of a heat map's rows, from the mildest to the worst."""

NOTHING = "."
ALONE = "-"
AGREE = "="
STATE = "s"
GRADIENT = "g"
WEIGHTS = "w"
WARNING = "?"
ERROR = "!"

MEANINGS = {
    NOTHING: "no update",
    ALONE: "updated, not compared across ranks",
    AGREE: "the ranks agree",
    STATE: "optimizer settings or state differ",
    GRADIENT: "gradients differ",
    WEIGHTS: "weights differ",
    WARNING: "a warning begins here",
    ERROR: "an error begins here",
}
_ORDER = "".join(MEANINGS)


def worst(*marks: str) -> str:
    return max(marks, key=_ORDER.index)


def is_problem(mark: str) -> bool:
    return mark not in (NOTHING, ALONE, AGREE)
