"""Counts the steps ahead that repeat the last one, over all ranks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from numpy.typing import NDArray

from rig.checks.ranks import RankState
from rig.checks.steady.condition import Condition, Windows
from rig.store.events import Event, Fed, Inspected, Loaded, Loss, Updated, Updating
from rig.store.segments import Span
from rig.store.steps import Step, Steps
from rig.store.templates import Template, Templated

_KNOWN = 2  # the rows at the start of a window
_FEWEST_ROWS, _MOST_ROWS = 8, 1024
_MOST_BYTES, _MOST_WINDOW_BYTES = 128 << 20, 2 << 20  # the second lets one rank's rows stay in the cache


@dataclass
class Repeats:
    """The steps ahead in which the checks would find nothing new. Rows are counted from the first of them."""

    count: int = 0
    awaited: int | None = None  # a rank that has not written the step after them
    spans: dict[int, list[Span]] = field(default_factory=dict)
    loaded: dict[int, dict[int, list[Event]]] = field(default_factory=dict)  # by row and rank
    wide: dict[int, NDArray[Any]] = field(default_factory=dict)  # by rank: times and losses


def may_repeat(step: Step, ranks: Mapping[int, RankState]) -> bool:
    """Tensor and pipeline parallelism, and shards made by hand, have checks for which there is no condition."""
    plain = all(issubclass(kind, Templated | Loaded) for kind in step.kinds) and step.missing is None
    everyone = len(step.completed) == len(step.events) == len(ranks)
    return plain and everyone and not any(each.model_parallel or each.followed.shards for each in ranks.values())


class RepeatFinder:
    """It holds until the checks see another step."""

    def __init__(self, steps: Steps, windows: Windows, conditions: Iterable[Condition]) -> None:
        self.templates = {rank: window.template for rank, window in windows.items()}
        self._steps, self._conditions = steps, [*conditions]
        by_memory = _MOST_BYTES // (1 + sum(each.bytes_per_step for each in self._conditions))
        by_cache = _MOST_WINDOW_BYTES // (1 + 8 * max(each.words for each in self.templates.values()))
        self._rows, self._most_rows = _FEWEST_ROWS, max(_FEWEST_ROWS, min(_MOST_ROWS, by_memory, by_cache))

    @classmethod
    def of(cls, steps: Steps, conditions: Callable[[Windows], Iterable[Condition]]) -> "RepeatFinder | None":
        windows, is_plain = {}, cache(_is_plain)
        for rank in steps.journals:
            if (window := steps.window(rank, _KNOWN)) is None or not is_plain(window.template):
                return None
            windows[rank] = window
        return cls(steps, windows, conditions(windows))

    def look_ahead(self) -> Repeats:
        found, rows, written, slowest = Repeats(), self._rows, self._rows, None
        for condition in self._conditions:
            condition.start(rows)
        for rank, template in self.templates.items():
            # One more row shows whether the rank has gone on.
            window = self._steps.window(rank, min(rows + 1, self._rows))
            if window is None or window.template is not template:
                return Repeats()
            if (own := sum(span.rows for span in window.spans)) < written:
                written, slowest = own, rank
            window = replace(window, rows=window.rows[:rows])
            for row, events in window.rare.items():
                if all(isinstance(each, Loaded) for each in events):
                    found.loaded.setdefault(row - _KNOWN, {})[rank] = events
                else:
                    rows = min(rows, row)
            rows = min(rows, *(condition.see(rank, window) for condition in self._conditions))
            found.spans[rank], found.wide[rank] = window.spans, template.section(window.rows[_KNOWN:], "wide").copy()
            if rows <= _KNOWN:
                return Repeats(awaited=slowest if written == _KNOWN else None)
        rows = min(condition.finish(rows) for condition in self._conditions)
        found.count, found.awaited = max(0, rows - _KNOWN), slowest if rows == written else None
        self._rows = min(8 * self._rows, self._most_rows)
        return found


def _is_plain(template: Template) -> bool:
    """Whether the step completes its updates, and has nothing that a check adds up or remembers for later steps."""
    of = template.columns_of
    begun, ended = ([each for event in of(kind) for each in event.parameters] for kind in (Updating, Updated))
    return 0 < len(begun) == len(ended) and not (
        any(each.start is not None or each.again for each in begun)
        or any(each.descent is not None for each in ended)
        or any(each.in_join for each in of(Updating))
        or any(each.value is None for each in of(Loss))
        or any(each.parts for each in of(Fed))
        or any(each.constants for each in of(Inspected))
    )
