"""Computes the geometry of the loss plot and the heat map. The template turns it into SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby

from rig.report import marks
from rig.store.report import HeatMap

WIDTH, HEIGHT = 1000, 200  # of the loss plot, in its own units
MOST_RANKS = 8

_NAMES = ("nothing", "alone", "agree", "state", "gradient", "weights", "warning", "error")
_CLASSES = dict(zip(marks.MEANINGS, _NAMES, strict=True))  # in page.css

Series = Sequence[tuple[int, float | None]]


@dataclass(frozen=True)
class LossChart:
    paths: dict[int, str]
    not_finite: dict[int, int]
    """The first step at which a rank's loss was not finite."""
    low: float
    high: float
    last_step: int
    omitted: int


def loss_chart(losses: Mapping[int, Series], first: Sequence[int], most_points: int) -> LossChart | None:
    """If there are too many ranks to draw, those in `first` have priority."""
    ranks = [rank for rank in dict.fromkeys([*first, *sorted(losses)]) if losses.get(rank)]
    if not ranks:
        return None
    shown = {rank: _thinned(losses[rank], most_points) for rank in sorted(ranks[:MOST_RANKS])}
    values = [value for series in shown.values() for _, value in series if value is not None]
    low, high = min(values, default=0.0), max(values, default=0.0)
    last_step = max(series[-1][0] for series in shown.values())

    def path(series: Series) -> Iterator[str]:
        pen_down = False
        for step, value in series:
            if value is not None:
                x = (step + 0.5) / (last_step + 1) * WIDTH  # the middle of the heat map's column
                y = (high / 2 - value / 2) / (high / 2 - low / 2) * HEIGHT if high / 2 > low / 2 else HEIGHT / 2
                yield f"L{x:.0f} {y:.0f}" if pen_down else f"M{x:.0f} {y:.0f}h0"
            pen_down = value is not None

    not_finite = {rank: min(gaps) for rank in ranks if (gaps := [at for at, loss in losses[rank] if loss is None])}
    paths = {rank: "".join(path(series)) for rank, series in shown.items()}
    return LossChart(paths, not_finite, low, high, last_step, omitted=len(ranks) - len(shown))


def spans(heat_map: HeatMap, row: str) -> Iterator[tuple[int, int, str, str | None]]:
    """Each stretch of equal marks: its first column, width, CSS class and tooltip."""
    column = 0
    for mark, run in groupby(row):
        width = len(list(run))
        if mark != marks.NOTHING and mark in marks.MEANINGS:
            first, last = column * heat_map.stride, (column + width) * heat_map.stride - 1
            steps = f"step {first}" if first == last else f"steps {first}-{last}"
            title = f"{steps}: {marks.MEANINGS[mark]}" if marks.is_problem(mark) else None
            yield column, width, _CLASSES[mark], title
        column += width


def legend(heat_map: HeatMap) -> dict[str, str]:
    used = set("".join(heat_map.rows.values()))
    return {_CLASSES[mark]: meaning for mark, meaning in marks.MEANINGS.items() if mark in used}


def ticks(columns: int, stride: int) -> list[tuple[int, float]]:
    """A few round steps, each with the middle of its column as a percentage."""
    steps = columns * stride
    gap = next(size * 10**power for power in count() for size in (1, 2, 5) if steps <= 12 * size * 10**power)
    return [(step, round((step + 0.5) / steps * 100, 2)) for step in range(0, steps, gap)]


def _thinned(series: Series, most: int) -> Series:
    """Each stretch keeps its highest point, so that a spike stays in the picture."""
    if len(series) <= most:
        return series
    size = math.ceil(len(series) / most)
    stretches = (series[start : start + size] for start in range(1, len(series) - 1, size))
    peaks = (max(part, key=lambda point: math.inf if point[1] is None else point[1]) for part in stretches)
    return [series[0], *peaks, series[-1]]
