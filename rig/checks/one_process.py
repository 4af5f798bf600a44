"""Reports how a script's ranks compared with one process in parity's extra runs."""

import math

from rig.checks.check import JournalCheck, Outputs
from rig.checks.explanations import explanation, fix_case
from rig.checks.findings import Count, ModuleTable, RawFinding, Skip
from rig.errors import UsageError
from rig.store.parity import Mismatch
from rig.store.records import WATCH

_CODE = "parity.one-rank-differs"
_BY_UPDATE = "If the ranks reduce in or after the optimizer's step"


class OneProcessCheck(JournalCheck):
    family = "parity"

    @property
    def applies(self) -> bool:
        return self.plan.strategy == WATCH and not self.context.run.folder.reference.plan.exists()

    def start(self) -> Outputs:
        if not self.plan.parity:
            yield Skip("the comparison with one process", "`rig check` and `rig watch --parity` make it")

    def finish(self) -> Outputs:
        if not self.plan.parity:
            return
        try:
            result = self.context.run.parity()
        except UsageError as error:
            yield Skip("any step", str(error))
            return
        if result.no_verdict is not None or min(result.steps, result.compared) <= 0:
            yield Skip("any step", result.no_verdict or "the extra runs compared no gradient")
            return
        yield from (Count(result.compared), ModuleTable(result.modules))
        yield from (finding(each, result.world_size, list(self.ranks)) for each in result.mismatches)
        yield from (Skip(each.what, each.reason) for each in result.skipped)
        if len(self.ranks) not in (1, result.world_size):  # on several nodes, or after an elastic restart
            yield Skip(f"{len(self.ranks)} ranks", f"the extra runs had {result.world_size}, on one node")
        if result.steps < max((state.trained for state in self.ranks.values()), default=0):
            yield Skip(f"step {result.steps} and later", "only the first steps are compared; see --max-steps")


def finding(mismatch: Mismatch, world_size: int, ranks: list[int]) -> RawFinding:
    if mismatch.kind in ("same-noise", "repeated-noise"):
        when = "on all ranks, for their different samples" if mismatch.kind == "same-noise" else "at every step"
        message = f"`{mismatch.line}` draws the same random numbers {when}."
        return RawFinding(f"data.{mismatch.kind}", message, None, ranks, mismatch.step, math.inf, subject="noise")
    code, case, lines = _CODE, None, [_headline(mismatch), *explanation(mismatch, world_size)]
    match mismatch.kind:
        case "update":
            code, case = "parity.update-differs", _BY_UPDATE if mismatch.by_update else None
        case "none":
            code = "parity.none-gradient"
        case "scheduler-steps" | "schedule":
            code = "parity.schedule-differs"
        case _:
            case = fix_case(mismatch, world_size)
    return RawFinding(
        code,
        "\n".join(lines),
        mismatch.tensor,
        ranks,
        step=mismatch.step,
        time=math.inf,
        where=mismatch.where,
        severity="error" if mismatch.certain else "warning",
        case=case,
    )


def _headline(mismatch: Mismatch) -> str:
    name, (first, later) = mismatch.tensor, mismatch.factors or (1.0, 1.0)
    size = f"relative error {mismatch.error:.2g}, tolerance {mismatch.threshold:.2g}"
    match mismatch.kind:
        case "update" if mismatch.by_update:
            return f"From the same weights, samples and settings, {name} changes differently from one process: {size}."
        case "update":
            return f"From the same weights, gradient and settings, {name} changes differently from one process: {size}."
        case "none":
            ours, theirs = ("zero", "None") if first else ("None", "zero")
            return f"The gradient of {name} is {ours} on the ranks, and {theirs} in one process."
        case "scheduler-steps":
            return f"Between two updates, the ranks step a scheduler {first:g} times, and one process {later:g} times."
        case "schedule":
            return f"The learning rate began at {first:.3g} x that of one process, and is now {later:.3g} x."
    other = "the same samples in other batches" if mismatch.regrouped else "one process on the same samples"
    what = "fused update" if mismatch.fused else "update" if mismatch.by_update else "gradient"
    return f"From the same weights, the {what} of {name} differs from that of {other}: {size}."
