"""One case of the edge hunt, and its text form, which is the value of `hunt_case`."""

import re
from dataclasses import dataclass

from rig.errors import UsageError

KINDS = {
    "one-id": "one id everywhere",
    "empty": "all bags empty",
    "some-empty": "every other bag empty, the first and the last among them",
    "padding": "padding only",
    "ends": "only the first and the last row",
    "disjoint": "ranks on disjoint rows",
    "identical": "ranks on identical rows",
    "count": "a count of one id",
}
COUNTS = (*(edge + offset for edge in (32, 256, 1024, 2048, 3072, 16384) for offset in (-1, 0, 1)), 1, 2, 20481)
"""Kernels switch algorithms at these sizes, and half-precision sums stop growing."""
MOST_IDS = 1 << 24

_FORM = re.compile(r"([a-z-]+)(?:/ids:([0-9]{1,9}))?(?:/row:([0-9]{1,18}))?(?:/rank:([0-9]{1,9}))?(?:/table:(.*))?")


@dataclass(frozen=True)
class Case:
    kind: str
    ids: int | None = None
    """How many ids become `row`. None: all that there are, or for `count` each of COUNTS in turn."""
    row: int = 0
    """Modulo the table's size."""
    rank: int | None = None
    """The one rank or replica whose ids are rewritten. None: all."""
    table: str | None = None
    """The one module whose ids are rewritten. None: all."""

    @classmethod
    def parse(cls, text: str) -> "Case":
        found = _FORM.fullmatch(text)
        if found is None or found[1] not in KINDS:
            raise UsageError(
                f"hunt_case: {text!r} is not KIND[/ids:N][/row:N][/rank:N][/table:NAME]. Kinds: {', '.join(KINDS)}."
            )
        ids, row, rank = (None if each is None else int(each) for each in found.groups()[1:4])
        if ids is not None and (found[1] not in ("one-id", "count") or not 1 <= ids <= MOST_IDS):
            raise UsageError(f"hunt_case: `ids` goes with one-id and count, and is from 1 to {MOST_IDS}.")
        return cls(found[1], ids, row or 0, rank, found[5])

    def __str__(self) -> str:
        parts = {"ids": self.ids, "row": self.row or None, "rank": self.rank, "table": self.table}
        return "/".join([self.kind, *(f"{key}:{value}" for key, value in parts.items() if value is not None)])

    @property
    def steps(self) -> int:
        """The number of steps that the whole case needs."""
        return len(COUNTS) + 1 if self.kind == "count" and self.ids is None else 3

    def rewrites(self, step: int) -> bool:
        """Step 1 keeps its ids, so that the case is tested with both a fresh optimizer and one with state."""
        return step != 1

    def count_at(self, step: int) -> int | None:
        return COUNTS[max(0, step - 1) % len(COUNTS)] if self.kind == "count" and self.ids is None else self.ids

    def describe(self, unit: str) -> str:
        what = KINDS[self.kind] if self.ids is None else f"{self.ids:,} x row {self.row}"
        table = "every table" if self.table is None else self.table or "the model"
        return f"{what}, in {table}" + ("" if self.rank is None else f", on {unit} {self.rank} only")
