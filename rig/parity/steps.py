"""Compares the steps of two runs that started each step from the same weights: gradients first, then the update."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from rig.parity import modules, shards
from rig.parity.doubts import doubt_of_sharding, doubt_of_step, doubt_of_tensor, guessed_tensors
from rig.parity.modules import HEADROOM, RELATIVE, ModuleComparison
from rig.parity.runs import are_equal, differing, distance, side_of
from rig.parity.shards import Run
from rig.parity.unreduced import compared_by_update
from rig.report.wording import listed
from rig.store.parity import IN_ONE_RUN, Mismatch
from rig.store.report import Deviation, ModuleErrors, Skipped
from rig.store.traces import Array, Trace

_OF_TOTAL = 1e-6  # of the whole gradient's norm, for a tensor whose own gradient is only rounding
_ROUNDINGS = 16
_FUSED = 1e-3  # under an adaptive optimizer, `eps` alone changes the update of a small gradient this much
_IN_BF16 = 0.6  # Muon's iteration makes up to half of this out of the roundings of other shapes
_GROSS = 0.05  # more than a reduction in 16 bits changes an update
_COARSE = 0.01  # a tolerance above this is mentioned in the report
_LEAST_FACTOR = 0.01  # by which a factor must differ from 1 to count as one
_USELESS = 0.4  # it would hide a factor of one half


class NoVerdict(Exception):
    """The runs cannot be compared. The message says why."""


@dataclass
class Comparison:
    steps: int = 0
    compared: int = 0
    failed_steps: list[int] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    """If a step failed, its mismatch comes first."""
    modules: list[ModuleErrors] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    doubted: list[str] = field(default_factory=list)
    """For each step that differed although it may be healthy, the reason."""
    gap: str | None = None
    """The reason, if doubted steps cover all updates of a parameter, or the last two steps."""
    unsure: int = 0
    """How many of the doubted steps would match if their differences turned out to be rounding."""

    @property
    def no_verdict(self) -> str | None:
        if self.failed_steps:
            return None
        if len(self.doubted) >= self.steps:
            return self.doubted[0] if self.doubted else "the replay made no step"
        return self.gap


@dataclass(frozen=True)
class _Tensor:
    part: str
    name: str
    got: Array
    want: Array
    allowed: float

    @property
    def exceeds(self) -> bool:
        return distance(self.got, self.want) > self.allowed

    @property
    def deviation(self) -> Deviation:
        size = float(self.want[-1] or self.got[-1]) or 1.0
        return Deviation(distance(self.got, self.want) / size, self.allowed / size)


def compare(got: Run, want: Run, perturbed: Sequence[tuple[Run, Run]] = (), *, mirrored: bool = False) -> Comparison:
    """`perturbed` pairs a run with the same run on weights that were moved by a few rounding errors.

    `mirrored`: every rank of `got` had the batches of `want`.
    """
    result, noise, coarsest = Comparison(), _noise(perturbed), 0.0
    by_update = compared_by_update(got, want)
    matched, unmatched, earlier_doubt = set[str](), dict[str, str](), False
    guessed = guessed_tensors(got, want)
    for step in range(min(len(each.steps) for each in (*got, *want))):
        gradients = [each for each in _gradients(got, want, step, noise) if each.name not in by_update]
        updates = list(_updates(got, want, step))
        in_place = list(_in_place_of_gradients([each for each in updates if each.name in by_update], noise))
        gradients, updates = gradients + in_place, [each for each in updates if each.name not in by_update]
        wrong = [each for each in (*gradients, *updates) if each.exceeds]
        doubts = {each.name: why for each in wrong if (why := doubt_of_tensor(got, want, step, each.name))}
        if any(each.name not in doubts for each in wrong):
            gradients, wrong = ([each for each in own if each.name not in doubts] for own in (gradients, wrong))
        first = _first(gradients)
        first_match = not any(each.exceeds for each in first)
        doubt = _obstacle(got, step, gradients, updates) or (
            wrong and doubt_of_step(got, want, step, mirrored or first_match)
        )
        if not doubt and result.doubted and any(each.name in by_update for each in wrong):
            doubt = result.doubted[0]  # that step's gradients are still in the optimizer's state
        guessed -= {each.name for each in gradients if not each.exceeds}  # they are in their places
        if gradients and first_match:  # and so are the frozen ones
            guessed &= want[0].steps[step].gradients.keys()
        if wrong and not doubt:
            doubt = doubts.get(wrong[0].name) or doubt_of_sharding(got, want, step)
            if not doubt and guessed:
                doubt = _doubt_of_places(wrong, compare_modules(got[:1] if mirrored else got, want, step, perturbed))
            result.unsure += bool(doubt)
        result.gap, earlier_doubt = doubt if doubt and earlier_doubt else None, bool(doubt)
        if doubt:
            unmatched |= {each.name: doubt for each in wrong}
            result.doubted.append(doubt)
            result.skipped.append(Skipped(what=f"step {step}", reason=doubt))
            continue
        matched |= {each.name for each in gradients}
        result.steps, result.compared = result.steps + 1, result.compared + len(gradients)
        left_out = _left_out(got, want, step, updates + in_place)
        result.skipped += [each for each in left_out if each not in result.skipped]
        coarsest = max(
            coarsest, math.hypot(*(t.allowed for t in first)) / math.hypot(*(t.want[-1] or t.got[-1] for t in first))
        )
        if not result.modules or (wrong and not result.failed_steps):
            located = compare_modules(got[:1] if mirrored else got, want, step, perturbed)
            result.modules = located.table({each.name: each.deviation for each in first}, matched=not wrong)
            if wrong:
                mismatch = replace(_explain(step, wrong, first, located), where=got[0].steps[step].where)
                mismatch.fused = mismatch.tensor in got[0].fused
                mismatch.model_parallel = _is_model_parallel(got, wrong)
                mismatch.certain |= mismatch.kind == "unlocated" and _has_same_batches(got, want, step)
                mismatch.certain &= mismatch.kind != "update" or mismatch.tensor not in _rounded(got, want)
                if mismatch.tensor in by_update:
                    mismatch = _of_update(mismatch, in_place, got[0].shapes, may_compress=not mirrored)
                result.mismatches.insert(0, mismatch)
                result.modules = modules.marked(result.modules, mismatch.module)
        result.failed_steps += [step] if wrong else []
        if not any(each.kind == "none" for each in result.mismatches):
            result.mismatches += _none_against_zero(got, want, step)
    result.gap = next((doubt for name, doubt in unmatched.items() if name not in matched), result.gap)
    if names := sorted(by_update & matched):
        reason = "the ranks do not reduce it before the optimizer gets it, so the update was compared in its place"
        result.skipped.append(Skipped(what=f"the gradient of {listed(names, 1)}", reason=reason))
    local = {name for step in range(len(got[0].steps)) for name in differing(got, step, "gradients")}
    if names := sorted((local | by_update) - (by_update & matched)):
        result.skipped.append(Skipped(what=listed(names, 1), reason="the gradient differs by rank"))
    if coarsest > _USELESS and not result.failed_steps:
        result.doubted += [
            f"rounding alone changes the gradient so much that {coarsest:.0%} would go unseen"
        ] * result.steps
        result.steps = 0
    elif coarsest > _COARSE:
        result.skipped.append(Skipped(what=f"differences below {coarsest:.0%}", reason="rounding can cause as much"))
    return result


def _noise(perturbed: Sequence[tuple[Run, Run]]) -> Mapping[tuple[str, str], float]:
    noise: dict[tuple[str, str], float] = defaultdict(float)
    for base, moved in perturbed:
        for ours, theirs in zip(base[0].steps, moved[0].steps, strict=False):
            for part in ("unclipped", "gradients"):
                for name, sketch in getattr(ours, part).items():
                    other = getattr(theirs, part).get(name)
                    if sketch is not None and other is not None and np.isfinite(gap := distance(sketch, other)):
                        noise[part, name] = max(noise[part, name], gap)
        for step in range(min(len(base[0].steps), len(moved[0].steps))):
            before, after = (_weights_after(run[0], step) for run in (base, moved))
            for name in before.keys() & after.keys():
                if np.isfinite(gap := distance(before[name], after[name])):
                    noise["weights", name] = max(noise["weights", name], gap)
    return noise


def _gradients(got: Run, want: Run, step: int, noise: Mapping[tuple[str, str], float]) -> Iterator[_Tensor]:
    """Those that are not zero in both runs. Clipping can hide a wrong factor, so those before it come first."""
    for part in ("unclipped", "gradients"):
        ours, theirs = (getattr(run[0].steps[step], part) for run in (got, want))
        local = differing(got, step, part) | differing(want, step, part) | ({*got[0].fused} ^ {*want[0].fused})
        whole = math.hypot(*(each[-1] for each in theirs.values() if each is not None and np.isfinite(each[-1])))
        for name in (name for name in ours if name in theirs and name not in local):
            if (
                known := next((s for s in (ours[name], theirs[name]) if s is not None and s[-1] != 0), None)
            ) is not None:
                x, y = (np.zeros_like(known) if each is None else each for each in (ours[name], theirs[name]))
                allowed = _relative(got, want, name) * y[-1] + _OF_TOTAL * whole + HEADROOM * noise[part, name]
                yield _Tensor(part, name, x, y, float(allowed))


def _first(gradients: Sequence[_Tensor]) -> list[_Tensor]:
    """Each parameter's gradient before clipping, if it is clipped."""
    clipped = {each.name for each in gradients if each.part == "unclipped"}
    return [each for each in gradients if each.part == "unclipped" or each.name not in clipped]


def _epsilon(got: Run, want: Run, name: str) -> float:
    return max(run[0].epsilons.get(name, 0.0) for run in (got, want))


def _relative(got: Run, want: Run, name: str) -> float:
    return max(_FUSED if name in got[0].fused else RELATIVE, _ROUNDINGS * _epsilon(got, want, name))


def _weights_after(trace: Trace, step: int) -> dict[str, Array]:
    return trace.steps[step + 1].weights if step + 1 < len(trace.steps) else trace.last_weights


def _updates(got: Run, want: Run, step: int) -> Iterator[_Tensor]:
    """The changes of the weights. A replay applies the recorded gradient and settings, so they should be equal.

    If only `got` fuses a table, its changes are all that the runs have in common.
    """
    if got[0].manual:
        return
    rounded, skipped = _rounded(got, want), want[0].fused  # a fused table's change has been compared as its gradient
    before, ours, theirs = got[0].steps[step].weights, _weights_after(got[0], step), _weights_after(want[0], step)
    for name in (name for name in got[0].steps[step].gradients if name in before and name in ours and name in theirs):
        if name not in skipped and all(are_equal(ours[name], _weights_after(each, step).get(name)) for each in got):
            x, y = (
                np.append((after - before[name])[:-1], distance(after, before[name]))
                for after in (ours[name], theirs[name])
            )
            if x[-1] and not y[-1]:  # an optimizer that divides its work may need all ranks
                continue
            relative = _IN_BF16 if name in rounded else _FUSED if name in got[0].fused else RELATIVE
            yield _Tensor(
                "weights", name, x, y, float(2 * _epsilon(got, want, name) * ours[name][-1] + relative * y[-1])
            )


def _in_place_of_gradients(updates: Sequence[_Tensor], noise: Mapping[tuple[str, str], float]) -> Iterator[_Tensor]:
    """Each run made these from its own gradients. A match that is mostly rounding, as Adam's of a zero is, is none."""
    for each in updates:
        allowed = each.allowed + _FUSED * each.want[-1] + HEADROOM * noise["weights", each.name]
        update = _Tensor("gradients", each.name, each.got, each.want, float(allowed))
        if update.exceeds or not allowed >= _USELESS * each.want[-1]:
            yield update


def _of_update(
    mismatch: Mismatch, updates: Sequence[_Tensor], shapes: Mapping[str, tuple[int, ...]], *, may_compress: bool
) -> Mismatch:
    """An optimizer may compress what it reduces. That gives no common factor, and treats tensors of one shape alike."""
    if mismatch.kind not in ("parameters", "scaled"):  # the modules show a cause before the optimizer
        return replace(mismatch, by_update=True)
    own = next(each for each in updates if each.name == mismatch.tensor)
    wrong = [each for each in updates if each.exceeds]
    factor = modules.fit(*(np.concatenate([getattr(t, side)[:-1] for t in wrong]) for side in ("got", "want")))
    spares = any(not each.exceeds and shapes.get(each.name) == shapes.get(own.name) for each in updates)
    return replace(
        mismatch,
        kind="update",
        by_update=True,
        certain=own.deviation.error > _GROSS and (factor is not None or spares or not may_compress),
        factors=None if factor is None else (factor, factor),
    )


def _rounded(got: Run, want: Run) -> set[str]:
    """Without shards, both runs make the same roundings."""
    runs = (*got, *want)
    return {name for each in runs for name in each.rounded} & {name for each in runs for name in each.sharded}


def _left_out(got: Run, want: Run, step: int, updates: Sequence[_Tensor]) -> Iterator[Skipped]:
    if names := sorted(got[0].steps[step].gradients.keys() ^ want[0].steps[step].gradients.keys()):
        yield Skipped(what=listed(names, 1), reason=IN_ONE_RUN)
    if names := sorted({*want[0].fused} - {*got[0].fused}):
        yield Skipped(what=listed(names, 1), reason="only one process updates it in a fused kernel")
    if names := sorted(_rounded(got, want)):
        what = f"differences below {_IN_BF16:.0%} in the update of {listed(names, 1)}"
        yield Skipped(what=what, reason="its optimizer computes in bf16")
    compared, after = {each.name for each in updates}, _weights_after(want[0], step)
    if updates and (
        names := [n for n in got[0].steps[step].gradients if n in after and n not in {*compared, *want[0].fused}]
    ):
        reason = "it differs by rank, one process makes none, or it is mostly rounding"
        yield Skipped(what=f"the update of {listed(names, 1)}", reason=reason)
    if got[0].manual:
        yield Skipped(what="the updates", reason="no torch optimizer makes them, so only their gradients are compared")
    elif not updates and got[0].steps[step].gradients.keys() - got[0].fused:
        reason = "the ranks' weights differ after it, or a run ended before they were read"
        yield Skipped(what=f"the update of step {step}", reason=reason)


def _obstacle(got: Run, step: int, gradients: Sequence[_Tensor], updates: Sequence[_Tensor]) -> str | None:
    """Why a step cannot be compared at all."""
    if not all(np.isfinite(each.got).all() and np.isfinite(each.want).all() for each in gradients):
        return "a gradient is not finite"
    if any(np.isfinite(each.got).all() != np.isfinite(each.want).all() for each in updates):
        return "after the update, a weight is finite in only one of the runs"
    if any(each.part == "gradients" for each in gradients):
        return None
    if differing(got, step, "gradients"):
        return "the ranks have no gradient in common; under local SGD, --max-steps must go past the first averaging"
    return "every gradient is zero, or the runs name their parameters differently"


def _has_same_batches(got: Run, want: Run, step: int) -> bool:
    """Whether all ranks work on the batches of one process, so that no loss can differ by the size of its batch."""
    counts = {len(each.steps[step].micro_batches) for each in (*got, *want)}
    return len(got) > len(shards.data_ranks(got)) == 1 and len(counts) == 1


def _doubt_of_places(wrong: Sequence[_Tensor], located: ModuleComparison) -> str | None:
    """Wrong places cannot give a multiple of the right gradient, or the right output with a wrong gradient of it."""
    factors = (modules.fit(each.got[:-1], each.want[:-1]) for each in wrong if each.part != "weights")
    if all(each is not None and abs(each - 1) > _LEAST_FACTOR for each in factors):
        return None
    if located.same_loss() and any(abs(each.got[-1] - each.want[-1]) > each.allowed for each in wrong):
        return None  # the weights are in their places, and no order changes a norm
    if located.locate(None).kind in ("scaled", "weighted", "same-loss", "objective"):
        return None
    return (
        f"the gradient of {wrong[0].name} differs, but the rig joined the script's own shards by their names and "
        "shapes, and they may belong in another order"
    )


def _is_model_parallel(run: Run, wrong: Sequence[_Tensor]) -> bool:
    """Whether no data-parallel reduction can have caused it."""
    unreduced = {*run[0].fused, *(name for name, by in run[0].sharded.items() if by in ("hand", "DTensor"))}
    return len(run) > len(shards.data_ranks(run)) == 1 or all(each.name in unreduced for each in wrong)


def compare_modules(got: Run, want: Run, step: int, perturbed: Sequence[tuple[Run, Run]]) -> ModuleComparison:
    usable = (pair for pair in perturbed if all(step < len(each.steps) for run in pair for each in run))
    pair = next(((side_of(base, step), side_of(moved, step)) for base, moved in usable), None)
    relative = max(_relative(got, want, name) for name in got[0].steps[step].gradients)
    return ModuleComparison(side_of(got, step), side_of(want, step), pair, relative)


def _explain(step: int, wrong: Sequence[_Tensor], first: Sequence[_Tensor], located: ModuleComparison) -> Mismatch:
    """`first` has each parameter's gradient before clipping, if it is clipped."""
    early = [each for each in first if each.exceeds]
    same_part = early or [each for each in wrong if each.part == wrong[0].part]
    factor = modules.fit(*(np.concatenate([getattr(t, side)[:-1] for t in same_part]) for side in ("got", "want")))
    if not early:
        factors = None if factor is None else (factor, factor)
        location = modules.Location("update" if wrong[0].part == "weights" else "clipping", None, factors)
    else:
        location = located.locate(factor)
    inside = (each for each in same_part if location.module and each.name.startswith(f"{location.module}."))
    tensor = next(inside, max(same_part, key=lambda each: each.deviation.error / (each.deviation.threshold or 1e-300)))
    return Mismatch(
        kind=location.kind,
        step=step,
        certain=location.kind not in ("objective", "unlocated"),
        module=tensor.name.rpartition(".")[0] if location.module is None else location.module,
        tensor=tensor.name,
        error=tensor.deviation.error if factor is None else abs(factor - 1),
        threshold=tensor.deviation.threshold,
        factors=location.factors,
    )


def _none_against_zero(got: Run, want: Run, step: int) -> list[Mismatch]:
    """An optimizer skips None, and applies momentum and weight decay to zeros. `factors` is 0 if `got` has None."""
    ours, theirs, after = got[0].steps[step], want[0].steps[step], _weights_after(got[0], step)
    for name in (name for name in ours.gradients if name in theirs.gradients and name in after):
        present = [each for each in (ours.gradients[name], theirs.gradients[name]) if each is not None]
        is_none = ours.gradients[name] is None
        moved = is_none or distance(after[name], ours.weights.get(name, after[name])) > 0
        if len(present) == 1 and not present[0][-1] and moved and not differing(got, step, "gradients"):
            factors = (0.0, 0.0) if is_none else None
            return [Mismatch(kind="none", step=step, certain=False, tensor=name, factors=factors, where=ours.where)]
    return []
