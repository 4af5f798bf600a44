"""Judges the stored runs of earlier releases, in which `--parity` left the journal of a one-rank run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rig.checks import sketches
from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.explanations import meaning
from rig.checks.findings import Count, Inconclusive, RawFinding, Skip
from rig.checks.sketches import Vector
from rig.checks.updates import PairedStep, Update, updates_of
from rig.errors import UsageError
from rig.report.model import load_report
from rig.store.events import Fed
from rig.store.folder import RunFolder
from rig.store.records import WATCH
from rig.store.run import StoredRun, load_plan
from rig.store.steps import Step, Steps

_SAME_WEIGHTS = 1e-5  # of a tensor's norm; the two runs round differently, and drift apart
_TENSOR_TOLERANCE = 1e-3  # ten times the tolerance for identical weights, to allow for that drift
_TOTAL_TOLERANCE = 1e-4  # of the largest whole gradient so far: near a minimum, a gradient is mostly rounding
_ROUNDINGS = 16
_Pairs = Sequence[tuple[dict[int, list[Update]], Update]]  # a parameter's updates by rank, and in the one-rank run


class ReferenceRunCheck(JournalCheck):
    """It only warns: in-batch negatives and summed losses differ by design."""

    family = "parity"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._folder, self._largest = context.run.folder.reference, 0.0
        self._reference: Iterator[Step] | None = None
        self._any_compared = False
        self._first: RawFinding | None = None

    @property
    def applies(self) -> bool:
        return self.plan.strategy == WATCH and self._folder.plan.exists()

    def start(self) -> Outputs:
        if problem := self._open():
            yield Skip("any step", problem)
        yield from super().start()

    def see(self, step: PairedStep) -> Outputs:
        if self._reference is None or not step.updates:
            return
        alone = next((each for each in self._reference if each.number >= step.number), None)
        theirs = updates_of(alone) if alone is not None and alone.number == step.number else {}
        pairs = [(by_rank, theirs[name][0][0]) for name, by_rank in step.updates.items() if name in theirs]
        fed = [[each for each in events if isinstance(each, Fed)] for events in step.events.values()]
        reason: str | None = f"the one-rank run made no such update; see {RunFolder.REFERENCE}/report.json"
        if alone is not None and theirs:
            reason = _obstacle(pairs, fed, [each for _, each in alone.of(Fed)])
        if reason is None:
            yield from self._compare(pairs, next((each.autocast for own in fed for each in own if each.autocast), None))
            return
        self._reference = None
        if self._first is None:
            yield Skip(f"step {step.number} and later" if self._any_compared else "any step", reason)

    def finish(self) -> Outputs:
        if self.plan.parity and not self._reference_ended():
            yield Skip("the whole run", f"the one-rank run did not end well; see {RunFolder.REFERENCE}/report.json")
            yield Inconclusive(self.family)
        if self.plan.parity and len(self.ranks) == 1 and not any(each.replicated for each in self.ranks.values()):
            yield Skip("many ranks against one", "this run has one rank too")
            yield Inconclusive(self.family)

    def _reference_ended(self) -> bool:
        try:
            run = load_report(self._folder.report).checks.get("run")
        except UsageError:
            return False
        return run is not None and run.status == "passed"

    def _open(self) -> str | None:
        try:
            run = StoredRun(self._folder, load_plan(self._folder))
        except UsageError as error:
            return str(error)
        if run.plan.ranks != 1:
            return f"the script started {run.plan.ranks} ranks again; make it one through --parity-args"
        self._reference = iter(Steps(run.journals()))
        return None

    def _compare(self, pairs: _Pairs, autocast: str | None) -> Outputs:
        wanted = [_gradient(alone) for _, alone in pairs]
        self._largest = max(self._largest, math.hypot(*(each.norm for each in wanted if each)))
        for (by_rank, _), theirs in zip(pairs, wanted, strict=True):
            rank, (update, *_) = next(iter(by_rank.items()))
            name, ours = update.before.name, _gradient(update)
            if len({made[0].before.gradient and made[0].before.gradient.fingerprint for made in by_rank.values()}) > 1:
                yield Skip("gradients that differ by rank", "the ranks have no common gradient to compare")
            elif ours is not None and theirs is not None:
                yield Count()
                self._any_compared = True
                tensor = self.ranks[rank].tensors.get(name)
                roundoff = _ROUNDINGS * sketches.roundoff(autocast or (tensor.dtype if tensor else None))
                tolerance = max(_TENSOR_TOLERANCE, roundoff) * ours.norm
                tolerance += max(_TOTAL_TOLERANCE, roundoff / 10) * self._largest
                if (error := ours.distance(theirs)) > tolerance:
                    what = f"off that of the one-rank run by {error:.3g}; rounding explains {tolerance:.3g}"
                    if (scale := ours.multiple_of(theirs, tolerance)) is not None:
                        what = f"{scale:.3g} x that of the one-rank run{meaning(scale, len(self.ranks))}"
                    message = f"From the same weights and samples, the gradient of {name} is {what}."
                    raw = RawFinding("parity.one-rank-differs", message, name, list(by_rank), severity="warning")
                    self._first = self._first or raw
                    cause = None if self._first.key == raw.key else self._first
                    yield self.at(rank, update.event, replace(raw, where=update.event.where, cause=cause))


def _gradient(update: Update) -> Vector | None:
    return Vector.of(update.before.gradient.sketch) if update.before.gradient else None


def _obstacle(pairs: _Pairs, fed: list[list[Fed]], alone: list[Fed]) -> str | None:
    """Why the two runs' gradients need not be equal."""
    everything = [each for own in fed for each in own]
    if not pairs:
        return "the two runs name their parameters differently"
    if any(each.random for each in everything):
        return "the forward pass draws random numbers; turn dropout off for this check"
    if any(each.batch_statistics for each in everything):
        return "batch statistics differ with the batch size; put BatchNorm in eval mode for this check"
    if not _same_samples(fed, alone):
        return (
            "the two runs did not see the same samples; give the one-rank run the global batch size through "
            "--parity-args, and shuffle with the same seed at every world size"
        )
    for by_rank, theirs in pairs:
        ours, wanted = (Vector.of(each.before.sketch) for each in (next(iter(by_rank.values()))[0], theirs))
        if ours and wanted and ours.distance(wanted) > _SAME_WEIGHTS * wanted.norm:
            if theirs.event.step == 0:
                return f"the two runs start from different {theirs.before.name}; seed before building the model"
            return f"the two runs' {theirs.before.name} has drifted apart, as healthy runs do"
    return None


def _same_samples(fed: list[list[Fed]], alone: list[Fed]) -> bool:
    """Each input is either sharded across the ranks or replicated on all of them, as a whole graph is."""

    def totals(events: list[Fed]) -> dict[str, int]:
        sums: dict[str, int] = {}
        for event in events:
            for name, value in (event.rows | ({} if event.ids is None else {"ids": event.ids})).items():
                sums[name] = (sums.get(name, 0) + value) % 2**64
        return sums

    wanted, shares, summed = totals(alone), list(map(totals, fed)), totals([each for own in fed for each in own])
    sharded = {name for name, total in summed.items() if total == wanted.get(name)}
    replicated = {name for name, total in wanted.items() if all(share.get(name) == total for share in shares)}
    # Offsets and padding differ with the batch, so it is enough if the ids that were looked up match.
    return "ids" in sharded or (bool(wanted) and sharded | replicated >= wanted.keys())
