"""Checks that a step gives the gradients and the update that one process computes from the same state."""

import math
from dataclasses import replace

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.explanations import explanation, fix_case, meaning
from rig.checks.findings import Count, Inconclusive, ModuleTable, RawFinding, Skip
from rig.checks.updates import PairedStep
from rig.report.codes import CODES
from rig.report.wording import numbered
from rig.store.measurements import Compared, Difference
from rig.store.parity import Mismatch
from rig.store.records import WATCH

_AGAINST = {
    "shard replay": "the mean over the ranks' batches, replayed in one process",
    "global batch": "one process's on the global batch",
    "optimizer replay": "one process's from the same gradient and state",
    "exact twin": "plain indexing in float64",
}
_GLOBAL = "parity.global-batch-differs"
_PAIRS = "If the loss pairs samples"
_SHARDING = {"dropped": "lack samples of", "repeated": "repeat samples of"}


class ParityCheck(JournalCheck):
    family = "parity"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: RawFinding | None = None
        self._any_tensor = self._any_gradient = self._other_objective = False

    @property
    def applies(self) -> bool:
        return self.plan.strategy != WATCH  # a script has no references

    def see(self, step: PairedStep) -> Outputs:
        for rank, compared in step.of(Compared):
            self._any_tensor |= compared.tensors > 0
            self._any_gradient |= compared.reference in ("shard replay", "global batch") and compared.tensors > 0
            yield Count(compared.tensors)
            if compared.modules:
                yield ModuleTable(compared.modules)
            for index, difference in enumerate(each for each in compared.differences if each.exceeds):
                raw = self._finding(compared, difference, None if index else compared.mismatch)
                if raw.code == _GLOBAL and compared.pairs_samples and self._may_be_meant(compared.mismatch):
                    raw = replace(raw, severity="warning", case=_PAIRS)
                yield self.at(rank, compared, replace(raw, cause=self._first))
                self._first = self._first or raw

    def finish(self) -> Outputs:
        if not self.plan.parity:
            yield Skip("any step", "it is switched off")
        elif self._any_tensor and not self._any_gradient:
            yield Skip("the gradients", "they were all zero, or neither shard replay nor the global batch applied")
            yield Inconclusive(self.family)

    def _may_be_meant(self, mismatch: Mismatch | None) -> bool:
        """Each rank may use its own samples as negatives. Only the first step that differs has a mismatch."""
        if mismatch is not None:
            self._other_objective = mismatch.kind in ("objective", "unlocated")
        return self._other_objective and _GLOBAL not in self.plan.expect

    def _finding(self, compared: Compared, difference: Difference, mismatch: Mismatch | None) -> RawFinding:
        code, case = self._classify(compared, difference, mismatch)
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
        if mismatch:
            lines += explanation(mismatch, 1)  # the details already say what the factor means
        if compared.sharding:
            lines.append(f"The ranks' batches {_SHARDING[compared.sharding]} batch(step, 0, 1).")
        everyone = list(range(self.plan.world_size))
        return RawFinding(code, "\n".join(lines), difference.tensor, everyone, where=difference.where, case=case)

    def _classify(
        self, compared: Compared, difference: Difference, mismatch: Mismatch | None
    ) -> tuple[str, str | None]:
        if compared.reference == "exact twin":
            long_sum = difference.dtype in ("bfloat16", "float16") and difference.terms > 32
            return ("parity.saturated-sum" if long_sum else "parity.wrong-kernel"), None
        if compared.reference == "shard replay":
            return "parity.replay-differs", "With a communication hook" if compared.hooked else None
        if compared.reference == "optimizer replay":
            return "parity.update-differs", None
        if compared.sharding:
            return "parity.wrong-shards", None
        code, world = _GLOBAL, self.plan.world_size
        case = fix_case(mismatch, world) if mismatch else None
        if mismatch and mismatch.kind == "activation":
            return code, case
        if world > 1 and math.isclose(difference.scale or 0, 1 / world, rel_tol=0.02):
            return code, "If the loss is a sum"
        # The other cases are about the reduction across ranks, which DataParallel does not have.
        return code, case if self.plan.ranks > 1 and case in CODES[code].cases and case != _PAIRS else None

    def _details(self, difference: Difference) -> list[str]:
        details = []
        if difference.worst is not None:
            found, exact = difference.worst
            terms = f", a sum of {difference.terms:,} terms in {difference.dtype}" if difference.terms > 1 else ""
            details.append(f"Row {difference.rows[0]} has {found:.6g} instead of {exact:.6g}{terms}.")
        elif difference.scale is not None:
            digits = 2 if abs(difference.scale - 1) >= 0.0095 else 5
            hint = meaning(difference.scale, self.plan.world_size)
            details.append(f"It is {difference.scale:.{digits}f} x the reference{hint}.")
        if difference.lost_rows:
            details.append(f"It is zero in {numbered('row', difference.lost_rows)}, where the reference is not.")
        if difference.rows:
            details.append(f"Worst rows: {', '.join(map(str, difference.rows))}.")
        return details
