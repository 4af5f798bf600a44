"""Draws at which steps and tensors the ranks diverged. It illustrates the findings, and decides nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rig.checks.ranks import RankState
from rig.checks.updates import Update, updates_of
from rig.report import marks
from rig.report.model import Finding, HeatMap
from rig.store import reader
from rig.store.folder import RunFolder
from rig.store.records import Plan

MOST_COLUMNS = 128
MOST_ROWS = 32


class _Canvas:
    """Its columns widen as the run grows, so its size does not depend on the number of steps."""

    def __init__(self) -> None:
        self.stride, self.last_step = 1, 0
        self.rows: dict[str, list[str]] = defaultdict(lambda: [marks.NOTHING] * MOST_COLUMNS)
        self.first_trouble: dict[str, tuple[int, bool]] = {}

    def reach(self, step: int) -> None:
        self.last_step = max(self.last_step, step)
        while step >= self.stride * MOST_COLUMNS:
            self.stride *= 2
            for row in self.rows.values():
                row[:] = [*map(marks.worst, row[::2], row[1::2]), *marks.NOTHING * (MOST_COLUMNS // 2)]

    def paint(self, name: str, step: int, mark: str) -> None:
        self.reach(step)
        row = self.rows[name]
        row[step // self.stride] = marks.worst(row[step // self.stride], mark)
        if marks.is_trouble(mark):
            when = step, mark != marks.ERROR
            self.first_trouble[name] = min(self.first_trouble.get(name, when), when)

    def finished(self) -> HeatMap:
        """The tensors that went wrong first come first."""
        names = sorted(self.rows, key=lambda name: self.first_trouble.get(name, (self.last_step + 1, True)))
        width = self.last_step // self.stride + 1
        rows = {name: "".join(self.rows[name][:width]) for name in names[:MOST_ROWS]}
        return HeatMap(stride=self.stride, rows=rows, omitted=len(names) - len(rows))


def draw(folder: RunFolder, plan: Plan, findings: Sequence[Finding]) -> HeatMap:
    canvas, states = _Canvas(), {rank: RankState() for rank in range(plan.ranks)}
    # Ranks may differ by design, as in a model-parallel table. Only the checks can tell.
    blamed = {each.tensor for each in findings if each.code.startswith("step.")}
    journals = [reader.Journal(folder.rank(plan.attempt, rank).journal, plan.run_id, rank) for rank in states]
    for step in reader.steps(journals):
        canvas.reach(step.number)
        for rank, events in step.events.items():
            for event in events:
                states[rank].see(event)
        for name, by_rank in updates_of(step).items():
            mark = marks.worst(marks.ALONE, *(_compare(peers) for peers in _peers(name, by_rank, states)))
            shared = any(name in states[rank].groups for rank in by_rank)
            meant = marks.is_trouble(mark) and name not in blamed and not (blamed and shared)
            canvas.paint(name, step.number, marks.ALONE if meant else mark)
    for finding in findings:
        if finding.caused_by is None and finding.step is not None and finding.severity != "note":
            mark = marks.ERROR if finding.severity == "error" else marks.WARNING
            if finding.tensor is not None or mark == marks.ERROR:
                canvas.paint(finding.tensor or "(no tensor)", finding.step, mark)
    return canvas.finished()


def _peers(name: str, by_rank: Mapping[int, list[Update]], states: Mapping[int, RankState]) -> Iterator[list[Update]]:
    """The updates that should be alike: in one process group, and at the same place in the step."""
    alike: dict[object, list[Update]] = defaultdict(list)
    for rank, updates in by_rank.items():
        for index, update in enumerate(updates):
            alike[states[rank].groups.get(name), index].append(update)
    return (updates for updates in alike.values() if len(updates) > 1)


def _compare(updates: Sequence[Update]) -> str:
    def differ(values: Sequence[object]) -> bool:
        return any(value != values[0] for value in values)

    afters = [update.after for update in updates if update.after is not None]
    if differ([after.weights for after in afters]):
        return marks.WEIGHTS
    if differ([update.before.gradient and update.before.gradient.fingerprint for update in updates]):
        return marks.GRADIENT
    if differ([update.settings for update in updates]) or differ([after.state for after in afters]):
        return marks.STATE
    return marks.AGREE
