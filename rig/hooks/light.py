"""Light mode: which share of a parameter's rows an update reads, and what must be read besides.

The share follows from the parameter's shape and its count of updates, so ranks agree on it without communicating.
"""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct
from torch import Tensor

from rig.hooks.models import History
from rig.hooks.recorder import Recorder
from rig.sparse.reads import SEGMENT, SHARES, Read
from rig.store.events import Gradient

FIRST_UPDATES = 16  # of a parameter, which are read as by default
_FEWEST_ROWS = 2 * SHARES  # so that every share has some
_FEWEST_VALUES = 4096


def share_of(recorder: Recorder, history: History, shape: Sequence[int]) -> int | None:
    """For the parameter's next update, and the backward passes before it. `None`: all rows."""
    if not recorder.light or (turn := history.sweep) < FIRST_UPDATES or turn == history.restored_at:
        return None
    shape = shape if history.shard is None else history.shard.box.shape
    if len(shape) < 2:
        return turn % SHARES if shape and shape[0] >= _FEWEST_ROWS * SEGMENT else None
    return turn % SHARES if shape[0] >= _FEWEST_ROWS and math.prod(shape) >= _FEWEST_VALUES else None


def note_restore(history: History) -> None:
    """A rank that restores alone cannot be compared at the update that it reads whole, so that must be rare."""
    if not 0 <= history.sweep - history.restored_at < SHARES:
        history.restored_at = history.sweep


class _Reading(Struct):
    fingerprint: str = ""
    peak: float | None = None


class AppliedGradients:
    """Of one parameter: whether a gradient is zero, and whether it repeats the last. Two shares show neither."""

    def __init__(self) -> None:
        self._last: tuple[Gradient | _Reading, int | None] | None = None  # the fullest reading, and its share
        self._nonzero = False  # some gradient has been

    def reads(
        self, gradient: Tensor, described: Gradient, share: int | None, again: bool, then: list[Callable[[], None]]
    ) -> list[Read]:
        """What must be read besides `described`. `then` gets what must be called once all reads are filled in."""
        last, self._last = self._last, (described, share)
        if self._nonzero and not again:
            return []
        readings: dict[int | None, Gradient | _Reading] = {share: described}
        reads = []
        for wanted in (None, last[1] if again and last else None):
            if wanted not in readings:
                readings[wanted] = _Reading()
                reads.append(Read("summary", [gradient], readings[wanted], ("fingerprint", "peak"), share=wanted))
        self._last = readings[None], None

        def complete() -> None:
            self._nonzero |= readings[None].peak != 0
            described.nonzero_elsewhere = described.peak == 0 and readings[None].peak != 0
            if again and last:
                now = readings[last[1]]
                described.repeated = now.peak != 0 and now.fingerprint == last[0].fingerprint

        then.append(complete)
        return reads
