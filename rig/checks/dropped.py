"""Checks that the gradients of every backward pass reach an update, and that clipping gets them on the way."""

from collections import defaultdict

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.store.events import Dropped, IdleClip, Loss, PassEnded, Sparsified, Unattached
from rig.store.report import Severity

_FEWEST_STEPS = 2  # once can be a warm-up, or a batch that is skipped
_FEWEST_UNATTACHED = 3  # the steps that the hooks follow


class DroppedCheck(JournalCheck):
    family = "gradient"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._by_line: dict[tuple[int, str | None], dict[int, Dropped]] = defaultdict(dict)  # and then by step
        self._used: set[tuple[int, str | None]] = set()  # the script does something else with that line's gradients
        self._unattached: dict[tuple[int, str | None], dict[int, Unattached]] = {}  # by rank, line and step
        self._idle_clips: dict[tuple[int, str | None], int] = {}
        self._epoch_ends: set[tuple[int, int]] = set()

    def see(self, step: PairedStep) -> Outputs:
        for rank, term in step.of(Unattached):
            self._unattached.setdefault((rank, term.where), {}).setdefault(step.number, term)
        for rank, sparse in step.of(Sparsified):
            yield from self._check_sparsified(rank, sparse)
        for rank, clip in step.of(IdleClip):
            if step.number > self._idle_clips.setdefault((rank, clip.where), step.number):  # it recurs
                message = "This clipping gets none of the gradients that the next update applies."
                yield RawFinding("gradient.not-clipped", message, None, [rank], step.number - 1, clip.time, clip.where)
        self._epoch_ends.update((rank, step.number) for rank, _ in step.of(PassEnded))
        if all(loss.value is not None for _, loss in step.of(Loss)):
            for rank, each in step.of(Dropped):
                self._by_line[rank, each.where].setdefault(step.number, each)
                if each.moved or each.read:
                    self._used.add((rank, each.where))

    def _check_sparsified(self, rank: int, sparse: Sparsified) -> Outputs:
        """To keep the largest or the visible rows may be meant. That would not keep rows of zeros in their place."""
        if not sparse.empty:
            yield Skip(f"some rows of the gradient of {sparse.name}", "the script leaves them out, which may be meant")
            return
        message = (
            f"The script makes the gradient of {sparse.name} sparse, and leaves out {sparse.left_out:,} of the "
            f"{sparse.rows:,} rows that have one. It keeps {sparse.empty:,} with none."
        )
        raw = RawFinding("gradient.dropped", message, sparse.name, where=sparse.where, case="If it is made sparse")
        yield self.at(rank, sparse, raw)

    def _unattached_terms(self) -> Outputs:
        for (rank, where), by_step in self._unattached.items():
            if len(by_step) >= _FEWEST_UNATTACHED:
                first = next(iter(by_step.values()))
                message = f"The loss does not use the result of {first.function}.apply, so its term gets no gradient."
                if first.collective:
                    message = (
                        f"The loss uses the result of this {first.function}, which autograd does not follow, "
                        "so the activation that it was given gets no gradient."
                    )
                case = "After a collective" if first.collective else None
                yield self.at(
                    rank, first, RawFinding("gradient.unattached", message, first.name, where=where, case=case)
                )

    def finish(self) -> Outputs:
        yield from self._unattached_terms()
        for (rank, where), by_step in self._by_line.items():
            first, steps = next(iter(by_step.values())), list(by_step)
            in_a_row = len(steps) >= _FEWEST_STEPS and steps[-1] - steps[0] == (len(steps) - 1) * self.plan.every
            at_ends = all((rank, step) in self._epoch_ends for step in steps[:3])
            if (rank, where) in self._used or not (in_a_row or at_ends):
                yield Skip(f"some gradients from {where}", "they were cleared before any update, which may be meant")
            elif at_ends:
                message = "The last micro-batches of an epoch fill no step, and their gradients are cleared unused."
                yield self.at(
                    rank, first, RawFinding("gradient.dropped", message, where=where, case="At an epoch's end")
                )
            else:
                message = "In each step, the gradients of this backward pass are cleared before any update uses them."
                severity: Severity | None = "error" if first.next == where and len(steps) > _FEWEST_STEPS else None
                yield self.at(rank, first, RawFinding("gradient.dropped", message, where=where, severity=severity))
