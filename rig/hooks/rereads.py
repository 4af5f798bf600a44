"""Finds out whether an update was kept, where the next update reads other rows: in a large table, or in light mode.

Now and then, the rows of one update are read before it, after it, and again before the next.
"""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs
from torch import Tensor

from rig.hooks.models import History
from rig.hooks.readings import Rows
from rig.sparse.reads import Read
from rig.store.events import BeforeUpdate, SinceLast

_PERIOD = 15  # updates. In light mode, each share then has its turn
_IN_A_ROW = 4  # at first, and after an update that was undone. On a GPU, a result arrives two updates later


class _Reread(Struct, gc=False):
    rows: Rows
    update: int
    before: str = ""
    after: str = ""
    again: str = ""

    def read(self, weights: Tensor, field: str) -> Read:
        read = self.rows.read_swept if self.rows.window is None else self.rows.read_touched
        return read("fingerprint", weights, self, field)


class Rereads:
    """Of one parameter."""

    def __init__(self) -> None:
        self._open: _Reread | None = None
        self._due = _IN_A_ROW
        self._last: SinceLast | None = None
        self._seems_undone = False  # all shares are then read, since the rows that learn may be few

    def before(
        self, weights: Tensor, rows: Rows, history: History, record: BeforeUpdate, then: list[Callable[[], None]]
    ) -> list[Read]:
        """`then` gets what must be called once the reads are filled in."""
        last, self._open, reads = self._open, None, []
        if last is not None and last.update + 1 == history.updates:
            reads.append(last.read(weights, "again"))
            then.append(partial(self._compare, last, record))
        if (self._due or not history.sweep % _PERIOD) and (rows.window is None or rows.touched is not None):
            # The ids may be a view of the script's input.
            touched = None if rows.window is None or rows.touched is None else rows.touched.clone()
            rows = structs.replace(rows, touched=touched, share=None if self._seems_undone else rows.share)
            self._open, self._due = _Reread(rows, history.updates), max(0, self._due - 1)
            reads.append(self._open.read(weights, "before"))
        return reads

    def after(self, weights: Tensor) -> list[Read]:
        return [] if self._open is None else [self._open.read(weights, "after")]

    def _compare(self, reread: _Reread, record: BeforeUpdate) -> None:
        """Any result but "undone" is recorded only when it is new, so that a healthy job's steps repeat."""
        if not reread.after or reread.before == reread.after == reread.again:
            return
        self._seems_undone = undone = reread.again == reread.before
        self._due = _IN_A_ROW * undone
        if undone and reread.rows.share is not None:
            return
        result: SinceLast = "undone" if undone else "kept" if reread.again == reread.after else "written"
        if undone or result != self._last:
            record.since_last = self._last = result
