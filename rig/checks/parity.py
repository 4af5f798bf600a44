"""From the same state, does a step give the gradients and the update that one process computes?"""

import math

from rig.checks import resumes
from rig.checks.check import Check
from rig.checks.finding_log import FindingLog, RawFinding
from rig.checks.ranks import RankState
from rig.report.wording import numbered
from rig.store.measurements import Compared, Difference, Resumed
from rig.store.reader import Step
from rig.store.records import Plan

_AGAINST = {
    "shard replay": "the mean of the ranks' own, replayed in one process",
    "global batch": "one process's on the global batch",
    "optimizer replay": "one process's from the same gradient and state",
    "exact twin": "plain indexing in float64",
}
_SHARDING = {"dropped": "lack samples of", "repeated": "repeat samples of"}

# The warnings of other families that each finding confirms.
_HINTS = {
    "parity.replay-differs": ("reduction.not-the-mean",),
    "parity.global-batch-differs": ("reduction.not-the-mean",),
    "parity.wrong-shards": ("data.same-samples",),
    "parity.update-differs": ("step.updated-twice",),
}


class ParityCheck(Check):
    family = "parity"

    def __init__(self, plan: Plan, ranks: dict[int, RankState], log: FindingLog) -> None:
        super().__init__(plan, ranks, log)
        self._own: list[RawFinding] = []
        self._any_gradient = False
        self._resumed = False

    def see(self, step: Step) -> None:
        for rank, resumed in step.of(Resumed):
            self._resumed = True
            self.log.compared["step"] += resumed.compared
            for raw in resumes.raw_findings(resumed):
                self.found(raw, rank, resumed)
        for rank, compared in step.of(Compared):
            self._any_gradient |= compared.reference in ("shard replay", "global batch") and compared.tensors > 0
            self.count(compared.tensors)
            for difference in compared.differences:
                if difference.exceeds:
                    raw = self._finding(compared, difference)
                    raw.cause = self._own[0] if self._own else None
                    if self.found(raw, rank, compared) is raw:
                        self._own.append(raw)

    def finish(self) -> None:
        if self.plan.resume is not None and not self._resumed and self.ran_to_the_end:
            reasons = (each.reason for each in self.log.skipped["step"] if each.what == "the resume")
            self.log.add(RawFinding("run.not-checked", "\n".join(["The resume was not compared.", *reasons])))
        if not self.plan.parity:
            self.skip("any step", "it is switched off")
        elif self.log.compared[self.family] and not self._any_gradient:
            self.skip("the gradients", "they were all zero, or neither shard replay nor the global batch applied")
            self.log.incomplete_families.add(self.family)
        if self._own:
            first = self._own[0]
            earlier = (raw for raw in self.log.raw_findings if raw not in self._own and _may_cause(raw, first))
            first.cause = next(earlier, None)
        for own in self._own:
            for hint in self.log.find(*_HINTS.get(own.code, ())):
                if hint.level == "warning" and hint.cause is None:
                    hint.cause = own

    def _finding(self, compared: Compared, difference: Difference) -> RawFinding:
        code, case = self._classify(compared, difference)
        against = _AGAINST[compared.reference]
        if compared.reference == "shard replay" and self.plan.ranks == 1:
            against = "a replay of the same step without the wrapper"
        subject = f"The {difference.what}" + (f" of {difference.tensor}" if difference.tensor else "")
        if compared.reference == "exact twin" and difference.tensor:
            subject = f"The {difference.what} ({difference.tensor})"
        lines = [
            f"{subject} differs from {against}: "
            f"relative error {difference.error:.2g}, threshold {difference.threshold:.2g}.",
            *self._details(difference),
        ]
        if compared.sharding:
            lines.append(f"The ranks' batches {_SHARDING[compared.sharding]} batch(step, 0, 1).")
        everyone = list(range(self.plan.world_size))
        return RawFinding(code, "\n".join(lines), difference.tensor, everyone, where=difference.where, case=case)

    def _classify(self, compared: Compared, difference: Difference) -> tuple[str, str | None]:
        if compared.reference == "exact twin":
            long_sum = difference.dtype in ("bfloat16", "float16") and difference.terms > 32
            return ("parity.saturated-sum" if long_sum else "parity.wrong-kernel"), None
        if compared.reference == "shard replay":
            return "parity.replay-differs", "With a communication hook" if compared.hooked else None
        if compared.reference == "optimizer replay":
            return "parity.update-differs", None
        if compared.sharding:
            return "parity.wrong-shards", None
        return "parity.global-batch-differs", "If the loss is a sum" if self._is(difference, -1) else None

    def _details(self, difference: Difference) -> list[str]:
        details = []
        if difference.worst is not None:
            found, exact = difference.worst
            terms = f", a sum of {difference.terms:,} terms in {difference.dtype}" if difference.terms > 1 else ""
            details.append(f"Row {difference.rows[0]} has {found:.6g} where {exact:.6g} belongs{terms}.")
        elif difference.scale is not None:
            digits = 2 if abs(difference.scale - 1) >= 0.0095 else 5
            hint = ", the world size: summed, not averaged" if self._is(difference, 1) else ""
            hint = ", one over the world size: divided once too often" if self._is(difference, -1) else hint
            details.append(f"It is {difference.scale:.{digits}f} x the reference{hint}.")
        if difference.lost_rows:
            details.append(f"It is zero in {numbered('row', difference.lost_rows)}, where the reference is not.")
        if difference.rows:
            details.append(f"Worst rows: {', '.join(map(str, difference.rows))}.")
        return details

    def _is(self, difference: Difference, power: int) -> bool:
        """Whether the fitted scale is this power of the world size."""
        world = self.plan.world_size
        return world > 1 and math.isclose(difference.scale or 0, world**power, rel_tol=0.02)


def _may_cause(raw: RawFinding, mismatch: RawFinding) -> bool:
    """An error that came no later. A wrong kernel needs no other cause."""
    independent = mismatch.code in ("parity.wrong-kernel", "parity.saturated-sum")
    return not independent and raw.root.level == "error" and (raw.step or 0) <= (mismatch.step or 0)
