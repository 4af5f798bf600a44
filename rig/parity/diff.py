"""Compares two stored recordings of a script. A is the reference, and B is the run after a change."""

import math
import shlex
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from rig.parity import modules, places, samples, setups
from rig.parity.routes import Replay, Routes
from rig.parity.runs import differing, is_fed, unequal
from rig.parity.setups import Change, Doubt
from rig.parity.shards import Run, data_ranks
from rig.parity.steps import Comparison, compare_modules
from rig.report.codes import CODES
from rig.report.model import Report
from rig.report.wording import listed
from rig.store.parity import Mismatch
from rig.store.recording import Recording
from rig.store.report import CheckResult, Finding, RunSummary, Skipped, Verdict
from rig.store.traces import LOSS_SCALING, MicroBatch, StepTrace, Trace

_NUMBERS, _SETUP = "parity.runs-differ", "parity.setup-differs"


def report(a: Recording, b: Recording, out: Path) -> Report:
    """`out` is the folder in which the report will be stored."""
    apart = _sharded_apart(a, b)
    found = [] if apart else list(setups.compare(a, b))
    steps, doubts = (0, [apart]) if apart else _comparable_steps(a, b)
    result = _compare(a, b, steps) if steps else Comparison()
    doubts += [each for each in found if isinstance(each, Doubt)]
    doubts += [*_undecided(a, b, steps, result), *_unreduced_in_one(a, b, steps)]
    changes = [(_SETUP, each, None) for each in found if isinstance(each, Change)]
    numbers: list[tuple[Change, str | None]] = [(each, None) for each in _non_finite(a, b, steps)]
    for mismatch in result.mismatches:
        if doubt := _doubt(a, b, mismatch):
            doubts.append(doubt)
        else:
            numbers.append(
                (Change(_describe(mismatch, a.name, b.name), mismatch.step, mismatch.tensor), mismatch.where)
            )
    ordered = sorted([*((_NUMBERS, *each) for each in numbers), *changes], key=lambda each: each[1].step)
    findings = [_finding(number, *each) for number, each in enumerate(ordered, 1)]
    verdict: Verdict = "fail" if findings else "incomplete" if doubts or result.doubted or not result.steps else "pass"
    skipped = [
        *(Skipped(what=each.what, reason=each.reason) for each in doubts),
        *(each for each in found if isinstance(each, Skipped)),
        *_not_compared(a, b),
        *(each for each in result.skipped if each.reason not in result.doubted),
    ]
    check = CheckResult(
        status="failed" if findings else "passed" if verdict == "pass" else "not_checked",
        compared=result.compared,
        skipped=skipped,
    )
    return Report(
        verdict=verdict,
        emulated=a.index.emulated or b.index.emulated,
        findings=findings,
        checks={"parity": check},
        run=_summary(a, b, steps, out),
        modules=result.modules,
    )


def _sharded_apart(a: Recording, b: Recording) -> Doubt | None:
    ours, theirs = ([trace.places for trace in each.run] for each in (a, b))
    if ours == theirs or places.keep_names([*ours, *theirs]):
        return None
    reason = (
        "the ranks hold different tensors under one name, so a recording can be compared only with one whose ranks "
        "divide them in the same way. `rig check` compares such a script with one process"
    )
    return Doubt("any step", reason)


def _comparable_steps(a: Recording, b: Recording) -> tuple[int, list[Doubt]]:
    """Runs that were recorded apart can be compared only while they happen to have the same weights and samples."""
    steps = min(len(trace.steps) for trace in (*a.run, *b.run))
    if a.index.origin == b.index.origin:
        return steps, []
    for step in range(steps):
        x, y = a.run[0].steps[step], b.run[0].steps[step]
        if unequal(x.weights | x.untrained, y.weights | y.untrained, 0.0):
            other = "weights"
        elif not samples.are_same(_batches(b.run, step), _batches(a.run, step), False):
            other = "samples"
        elif _draws(a.run) != _draws(b.run):
            other = "random draws"
        else:
            continue
        reason = f"the runs were recorded apart, and have other {other}. {_advice(a, b)}"
        return step, [Doubt(f"step {step} and later", reason)]
    return steps, []


def _advice(a: Recording, b: Recording) -> str:
    words = [word for word in shlex.split(b.index.command)[4:] if not word.startswith("--like=")]
    like = a.name if a.index.id == a.index.origin else f"<what {a.name} replays>"
    return f"Record {b.name} again with: python -m rig record --like {shlex.quote(like)} {shlex.join(words)}"


def _batches(run: Run, step: int) -> list[MicroBatch]:
    return [batch for trace in data_ranks(run) for batch in trace.steps[step].micro_batches]


def _draws(run: Run) -> list[list[list[bytes]]]:
    return [list(each.draws.values()) for each in data_ranks(run)]


def _compare(a: Recording, b: Recording, steps: int) -> Comparison:
    """Rounding is that of the more precise run, or else a change of precision would excuse its own effect."""
    finer = min((a, b), key=lambda each: max([0.0, *each.run[0].epsilons.values(), *each.run[0].precisions.values()]))
    want, got = ([_cut(trace, steps, finer.run[0]) for trace in each.run] for each in (a, b))
    result = Routes(finer.run, lambda replay, _: finer.perturbed[replay.perturbation]).confirmed(got, want, Replay())
    # Parity lets the parameters decide. Here an output that differs counts too, even if the gradients agree.
    for step in range(min([steps, *result.failed_steps])):
        if samples.are_same(_batches(got, step), _batches(want, step), False):
            tries = (compare_modules(got, want, step, [(finer.run, each)]) for each in finer.perturbed.values())
            located = next(tries)
            if all(each.locate(None).kind == "activation" for each in chain([located], tries)):
                module = located.locate(None).module
                result.mismatches.insert(0, Mismatch(kind="activation", step=step, module=module))
                result.modules = modules.marked(located.table({}, matched=False), module)
                break
    return result


def _undecided(a: Recording, b: Recording, steps: int, result: Comparison) -> Iterator[Doubt]:
    for step in range(steps if result.doubted else 0):
        if not samples.are_same(_batches(b.run, step), _batches(a.run, step), is_fed(b.run)):
            reason = (
                "the gradients differ, but so do the model's inputs. Your change may come before the model. Or the "
                "samples were not replayed: they come from a new line, or from neither a DataLoader nor torch's "
                "random functions"
            )
            yield Doubt(f"step {step}", reason)
            break
    # That flag's advice is for the comparison with one process.
    yield from (Doubt("a step", reason) for reason in dict.fromkeys(result.doubted) if "--parity-args" not in reason)


def _unreduced_in_one(a: Recording, b: Recording, steps: int) -> Iterator[Doubt]:
    """A replay overwrites these gradients, so the weights do not show a reduction that was lost."""
    local = [{name for step in range(steps) for name in differing(each.run, step, "gradients")} for each in (a, b)]
    for own, names in ((a, local[0] - local[1]), (b, local[1] - local[0])):
        if names:
            yield Doubt(f"the gradient of {listed(sorted(names), 1)}", f"it differs by rank only in {own.name}")


def _cut(trace: Trace, steps: int, finer: Trace) -> Trace:
    last_weights = trace.steps[steps].weights if steps < len(trace.steps) else trace.last_weights
    return replace(trace, steps=trace.steps[:steps], last_weights=last_weights, epsilons=finer.epsilons)


def _non_finite(a: Recording, b: Recording, steps: int) -> Iterator[Change]:
    """Loss scaling would have skipped such a step."""
    for step in range(steps):
        for own, other in ((a, b), (b, a)):
            ours, theirs = (_not_finite(each.run[0].steps[step]) for each in (own, other))
            if ours and not theirs and LOSS_SCALING not in own.run[0].switched_off:
                yield Change(f"Only in {own.name}, the gradient of {listed(ours)} is not finite.", step, ours[0])
                return


def _not_finite(step: StepTrace) -> list[str]:
    return [name for name, each in step.gradients.items() if each is not None and not np.isfinite(each).all()]


def _doubt(a: Recording, b: Recording, mismatch: Mismatch) -> Doubt | None:
    """Why the way of recording may have caused the mismatch."""
    what, so_far = f"step {mismatch.step}", zip(a.run[0].steps[: mismatch.step + 1], b.run[0].steps, strict=False)
    apart = a.index.origin != b.index.origin
    if mismatch.kind == "update" and apart and any(unequal(x.gradients, y.gradients, 0.0) for x, y in so_far):
        return Doubt(what, f"the updates differ, but an optimizer can amplify rounding. {_advice(a, b)}")
    old, new = setups.global_batch(a.run), setups.global_batch(b.run)
    factor = mismatch.factors[0] if mismatch.kind == "scaled" and mismatch.factors else 0.0
    if old and new and old != new and math.isclose(factor, old / new, rel_tol=1e-3):
        reason = (
            f"the gradient is {factor:.4g} x that of {a.name}, as if the script divided by a batch size that the "
            f"replay did not give it. Make both runs ask for {old} samples in a step"
        )
        return Doubt(what, reason)
    return None


def _describe(mismatch: Mismatch, a: str, b: str) -> str:
    module, tensor, (low, high) = mismatch.module or "the model itself", mismatch.tensor, mismatch.factors or (1.0, 1.0)
    size = f"relative error {mismatch.error:.2g}, tolerance {mismatch.threshold:.2g}"
    first, times = f"The first module that differs is {module}", f"{low:.4g} x that of {a}"
    if mismatch.kind == "none":
        ours, theirs = ("zero", "None") if low else ("None", "zero")
        return f"The gradient of {tensor} is {theirs} in {a}, and {ours} in {b}. An optimizer skips None."
    if mismatch.kind == "update":
        factor = f" The change is {times}." if mismatch.factors else ""
        return (
            f"From the same weights, gradient and settings, the optimizer changes {tensor} otherwise: {size}.{factor}"
        )
    place = {
        "activation": f"{first}: its output differs, and all earlier outputs match.",
        "scaled": f"{first}: its gradient is {times}.",
        "weighted": f"{first}: a sample's gradient is {low:.4g} to {high:.4g} x that of {a}, depending on its batch.",
        "same-loss": f"{first}: the loss is equal, but the gradient of its output is not.",
        "objective": f"{first}: all outputs match, but the loss differs, and so does the gradient of its output.",
        "parameters": f"{first}: only its parameters' gradients differ.",
        "clipping": "The gradients differ only after clipping" + (f": they are {times}." if mismatch.factors else "."),
    }.get(mismatch.kind, "The loss differs. The activations could not be aligned by sample, so no module is named.")
    if tensor is None:
        return f"{place}\nThe gradients of the parameters agree at this step."
    what = "fused update" if mismatch.fused else "gradient"
    return f"{place}\nFrom the same weights and samples, the {what} of {tensor} differs: {size}."


def _finding(number: int, code: str, change: Change, where: str | None) -> Finding:
    return Finding(
        id=number,
        code=code,
        severity="error",
        step=change.step,
        tensor=change.tensor,
        where=where,
        message=change.message,
        fix=CODES[code].fix,
    )


def _not_compared(a: Recording, b: Recording) -> Iterator[Skipped]:
    replays = [each for each in (a, b) if each.index.id != each.index.origin]
    for each in replays:
        for line in each.run[0].edited_lines:
            yield Skipped(what=f"the edit of `{line}`", reason=f"{each.name} got the recorded data at that line")
    if replays:
        yield Skipped(what="the dataset, the sampler and random draws", reason="a replay gets the recorded ones")
    fewer, more = sorted(len(each.run[0].steps) for each in (a, b))
    if fewer < more:
        yield Skipped(what=f"step {fewer} and later", reason="only one of the recordings has them")


def _summary(a: Recording, b: Recording, steps: int, out: Path) -> RunSummary:
    def both(old: object, new: object) -> str:
        return str(old) if old == new else f"{old} -> {new}"

    x, y = a.run[0], b.run[0]
    return RunSummary(
        id=f"{a.index.id}-{b.index.id}",
        name=f"{a.name} -> {b.name}",
        strategy="diff",
        world_size=0,
        device=f"world size {both(max(x.ranks, x.replicas), max(y.ranks, y.replicas))}",
        dtype=both(setups.precision(x), setups.precision(y)),
        torch=both(x.torch, y.torch),
        steps=steps,
        command=shlex.join(["python", "-m", "rig", "diff", a.name, b.name]),
        out=str(out),
    )
