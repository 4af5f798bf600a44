"""Draws the steps and tensors at which the ranks diverged. It illustrates the findings, and decides nothing."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rig.checks.ranks import RankState
from rig.checks.updates import PairedStep, Update
from rig.report import marks
from rig.store.report import Finding, HeatMap

MOST_COLUMNS = 128
MOST_ROWS = 32

# Ranks may differ by design, as in a model-parallel table. So differences go on layers of their own, by whether the
# tensor is in DDP, and the findings decide at the end which layers show.
_ALWAYS, _IN_DDP, _OUTSIDE_DDP = range(3)


class HeatMapPainter:
    """A column covers more steps as the run grows, so memory does not depend on the number of steps."""

    def __init__(self, ranks: Mapping[int, RankState]) -> None:
        self._ranks, self._stride, self._last_step = ranks, 1, 0
        self._rows: dict[tuple[str, int], list[str]] = {}
        self._painted: list[tuple[str, int, str]] = []  # in the last step
        self._first_problem: dict[tuple[str, int], tuple[int, bool]] = {}

    def see(self, step: PairedStep) -> None:
        self._extend(step.number)
        self._painted = []
        for name, by_rank in step.updates.items():
            peers: dict[object, list[Update]] = defaultdict(list)  # by process group, position in the step and share
            for rank, updates in by_rank.items():
                for index, update in enumerate(updates):
                    peers[self._ranks[rank].groups.get(name, ())[:1], index, update.before.share].append(update)
            mark = marks.worst(marks.ALONE, *(_compare(each) for each in peers.values() if len(each) > 1))
            self._painted.append((name, _ALWAYS, marks.ALONE if marks.is_problem(mark) else mark))
            if marks.is_problem(mark):
                in_ddp = any(name in self._ranks[rank].groups for rank in by_rank)
                self._painted.append((name, _IN_DDP if in_ddp else _OUTSIDE_DDP, mark))
        self.repeat(range(step.number, step.number + 1))

    def repeat(self, steps: range) -> None:
        """These steps are like the last one seen."""
        self._extend(steps[-1])
        for step in sorted({*steps[:: self._stride], steps[-1]}):
            for name, layer, mark in self._painted:
                self._paint(name, layer, step, mark)

    def finish(self, findings: Sequence[Finding]) -> HeatMap:
        """More steps may follow, so the findings are painted on a copy."""
        return copy.deepcopy(self, {id(self._ranks): self._ranks})._with(findings)

    def _with(self, findings: Sequence[Finding]) -> HeatMap:
        """The tensors that went wrong first come first."""
        for each in findings:
            if each.caused_by is None and each.step is not None and each.severity != "note":
                mark = marks.ERROR if each.severity == "error" else marks.WARNING
                if each.tensor is not None or mark == marks.ERROR:
                    self._paint(each.tensor or "(no tensor)", _ALWAYS, each.step, mark)
        blamed = {each.tensor for each in findings if each.code.startswith("step.")}
        shown: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for name, layer in self._rows:
            if layer == _ALWAYS or name in blamed or (blamed and layer == _IN_DDP):
                shown[name].append((name, layer))
        never, width = (self._last_step + 1, True), self._last_step // self._stride + 1
        names = sorted(shown, key=lambda name: min(self._first_problem.get(key, never) for key in shown[name]))
        rows = {
            name: "".join(map(marks.worst, *map(self._rows.__getitem__, shown[name])))[:width]
            for name in names[:MOST_ROWS]
        }
        return HeatMap(stride=self._stride, rows=rows, omitted=len(names) - len(rows))

    def _extend(self, step: int) -> None:
        self._last_step = max(self._last_step, step)
        while step >= self._stride * MOST_COLUMNS:
            self._stride *= 2
            for row in self._rows.values():
                row[:] = [*map(marks.worst, row[::2], row[1::2]), *marks.NOTHING * (MOST_COLUMNS // 2)]

    def _paint(self, name: str, layer: int, step: int, mark: str) -> None:
        self._extend(step)
        row = self._rows.get((name, layer)) or self._rows.setdefault((name, layer), [marks.NOTHING] * MOST_COLUMNS)
        row[step // self._stride] = marks.worst(row[step // self._stride], mark)
        if marks.is_problem(mark):
            when = step, mark != marks.ERROR
            self._first_problem[name, layer] = min(self._first_problem.get((name, layer), when), when)


def _compare(updates: Sequence[Update]) -> str:
    def differ(values: Sequence[object]) -> bool:
        return any(value != values[0] for value in values)

    afters = [update.after for update in updates if update.after is not None]
    if differ([after.weights for after in afters]):
        return marks.WEIGHTS
    if differ([update.before.gradient and update.before.gradient.fingerprint for update in updates]):
        return marks.GRADIENT
    if differ([update.settings for update in updates]) or differ([e.state for e in afters if e.owner is None]):
        return marks.STATE
    return marks.AGREE
