"""Formats numbers and lists for messages."""

from collections.abc import Iterable
from itertools import groupby

# Near the top of report.html and junit.xml. A later release must find the same words there.
SIGNATURE = "Written by sparse-rig, which may replace this file."


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 1`, or `ranks 0, 2-5`."""
    ordered = sorted(set(numbers))
    spans = []
    for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        span = [str(number) for _, number in run]
        spans += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else span
    return f"{noun}{'s' * (len(ordered) != 1)} {', '.join(spans)}"


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names) if len(names) <= most else f"{', '.join(names[:most])} and {len(names) - most} more"
