"""Checks that a weight changes by its updates and keeps them, and that an entry with a masked gradient does not."""

import operator
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding, Skip
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.updates import Updates, least_step
from rig.checks.updates import PairedStep, Update
from rig.report.wording import count, listed
from rig.store.events import LASTING_STEPS, MANUAL, Masked, Restored, StaleMaster, Wrapping

_FEWEST_UPDATES = 3


@dataclass
class _Course:
    """The updates of one parameter on one rank."""

    first: Update
    last: Update
    updates: int = 0  # with a gradient and a learning rate
    changed: int = 0
    followed: int = 0  # the changes after which another update was seen
    undone: int = 0
    written: bool = False  # between two updates
    streak: int = 0  # of undone changes; once it has reached `LASTING_STEPS`, it stays
    streak_from: Update | None = None
    step: int = -1  # the latest in which it was updated
    before_step: tuple[int, ...] = (0, 0, 0, 0)  # the four counts

    @property
    def seems_undone(self) -> bool:
        return 0 < self.followed == self.undone

    @property
    def is_reported(self) -> bool:
        return self.seems_undone or self.streak == LASTING_STEPS

    @property
    def counts(self) -> tuple[int, ...]:
        return self.updates, self.changed, self.followed, self.undone

    def repeat(self, times: int) -> None:
        """Count its latest step so many times more."""
        gains = [times * (now - before) for now, before in zip(self.counts, self.before_step, strict=True)]
        self.updates, self.changed, self.followed, self.undone = map(operator.add, self.counts, gains)
        self.before_step = tuple(map(operator.add, self.before_step, gains))


class ChangeCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._courses: dict[tuple[int, str], _Course] = {}
        self._masks: dict[tuple[int, str], list[Masked]] = {}  # the first, and the latest until one has not moved
        self._released = False  # a mask varies, as when the script keeps the largest entries
        self._stale: dict[str, tuple[int, StaleMaster]] = {}
        self._half: set[str] = set()
        self._learning: defaultdict[int, set[str]] = defaultdict(set)  # by rank

    def see(self, step: PairedStep) -> tuple[()]:
        loaded = {rank for kind in (Restored, Wrapping) for rank, _ in step.of(kind)} | step.resharded
        for rank, update in step.each_update():
            if update.after is not None:
                self._follow(rank, update, rank in loaded, step)
            if update.before.start is not None:
                self._learning[rank].discard(update.before.name)
            elif update.before.name not in self._learning[rank] and self._shows_learning(rank, update):
                self._learning[rank].add(update.before.name)
        for rank, stale in step.of(StaleMaster):
            self._stale.setdefault(stale.name, (rank, stale))
        for rank, masked in step.of(Masked):
            self._released |= masked.released > 0
            seen = self._masks.setdefault((rank, masked.name), [])
            if all(each.moved for each in seen):
                seen[1:] = [masked]
        return ()

    def is_steady(self, step: PairedStep) -> bool:
        courses = (each for each in self._courses.values() if each.step == step.number)
        return not any(0 < each.streak < LASTING_STEPS for each in courses)

    def conditions(self, windows: Windows) -> list[Condition]:
        return [Updates(windows, self.ranks, self._learning)]

    def _shows_learning(self, rank: int, update: Update) -> bool:
        """Whether a gradient has changed the weights, and not every change has been undone."""
        before, after = update.before, update.after
        if after is None or not (before.gradient and before.gradient.peak):
            return False
        if before.period > 1:
            return bool(after.touched) and after.touched != before.touched
        course = self._courses[rank, before.name]
        kept = course.followed > course.undone or (before.share is not None and not course.followed)
        return kept and course.changed > 0 and after.weights != before.swept

    def _follow(self, rank: int, update: Update, loaded: bool, step: PairedStep) -> None:
        before, after = update.before, update.after
        if (course := self._courses.get(key := (rank, before.name))) is None:
            course = self._courses[key] = _Course(update, update)
        last, course.last = course.last, update
        is_first, course.step = course.step != step.number, step.number
        if step.repeats:
            course.repeat((step.repeats + 1) * is_first)
            return
        if is_first:
            course.before_step = course.counts
        written, undone = self._since(last, update, step)
        course.written |= written and not (loaded or last.event.in_join)
        if undone is not None:
            course.followed, course.undone = course.followed + 1, course.undone + undone
            if course.streak < LASTING_STEPS:
                course.streak_from = course.streak_from if course.streak else last
                course.streak = (course.streak + 1) * undone
        if before.period > 1:
            return
        course.changed += after is not None and after.weights != before.swept
        with suppress(ValueError):  # a learning rate can be None
            size = float(update.settings.get("lr", 0)) * ((before.gradient and before.gradient.peak) or 0)
            course.updates += size > least_step(half := self.ranks[rank].is_half(before.name))
            self._half.update([before.name] if half else [])

    def _since(self, last: Update, update: Update, step: PairedStep) -> tuple[bool, bool | None]:
        """Whether the weights were written between the two, and whether that undid the first. `None`: unknown."""
        if self.plan.every > 1:  # the pairs within a step are no fair sample
            return False, None
        if (told := update.before.since_last) is not None:
            return told != "kept", told == "undone"
        same_rows = last.before.period == update.before.period == 1 and last.before.share == update.before.share
        if last is update or last.after is None or not same_rows or step.missing is not None:
            return False, None
        before, after, now = last.before.swept, last.after.weights, update.before.swept
        return now != after, None if after == before else now == before

    def finish(self) -> Outputs:
        firsts: dict[str, RawFinding] = {}
        for name, (rank, stale) in self._stale.items():
            if (course := self._courses.get((rank, name))) and course.last.event.optimizer == MANUAL:
                message = f"The optimizer's master copy does not have the weights of {name}, and overwrites them."
                yield self.at(rank, stale, RawFinding("step.stale-master", message, name, where=stale.where))
        any_change = any(each.changed for each in self._courses.values())
        for (rank, name), course in self._courses.items():
            since = course.first
            if _FEWEST_UPDATES <= course.followed == course.undone:
                message = f"After every update, {name} was set back to its earlier weights, so it never learns."
                raw = RawFinding("step.update-undone", message, name)
            elif course.updates >= _FEWEST_UPDATES and not course.changed and any_change:
                message = f"{count(course.updates, 'update')} with a gradient left {name} exactly as it was."
                raw = RawFinding(
                    "step.never-changed", message, name, case="In half precision" if name in self._half else None
                )
            elif course.streak == LASTING_STEPS and course.streak_from:
                message = f"From here on, for {LASTING_STEPS} updates or more, {name} was set back after each."
                raw, since = RawFinding("step.update-undone", message, name, severity="warning"), course.streak_from
            else:
                continue
            first = firsts.setdefault(raw.code, raw)
            yield self.at(rank, since.event, replace(raw, cause=None if first.key == raw.key else first))
        if written := dict.fromkeys(
            name for (_, name), each in self._courses.items() if each.written and not each.is_reported
        ):
            yield Skip(f"changes of {listed(written, 1)} between updates", "no optimizer made them")
        for (rank, name), seen in () if self._released else self._masks.items():
            if len(seen) > 1 and all(each.moved for each in seen):
                message = (
                    f"The script sets the gradient of some entries of {name} to zero at every step, and they move all "
                    f"the same: {seen[-1].moved:,} of {seen[-1].entries:,} that were followed."
                )
                raw = RawFinding("step.masked-entries-move", message, name, where=seen[0].where)
                yield replace(self.at(rank, seen[0], raw), step=max(0, seen[0].step - 1))
