"""Compares what a replay overwrites or switches off, since the gradients cannot show a change of that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rig.parity.modules import RELATIVE
from rig.parity.runs import unequal
from rig.parity.shards import Run, data_ranks, is_by_hand
from rig.report.wording import listed
from rig.store.recording import Recording
from rig.store.report import Skipped
from rig.store.traces import COMPILE, LOSS_SCALING, StepTrace, Trace

_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")  # no update reads them
_ONLY_ROUNDING = (COMPILE, LOSS_SCALING)  # whether they change more than that cannot be seen while they are off


@dataclass(frozen=True)
class Change:
    message: str
    step: int = 0
    tensor: str | None = None


@dataclass(frozen=True)
class Doubt:
    """The runs may differ in this, so they cannot be called the same."""

    what: str
    reason: str


Output = Change | Doubt | Skipped


def compare(a: Recording, b: Recording) -> Iterator[Output]:
    for part in (_names, _precision, _switches, _batch_size, _weights, _settings):
        yield from part(a, b)


def precision(trace: Trace) -> str:
    """Such as "float32 with bfloat16 autocast"."""
    dtypes = {2.0**-7: "bfloat16", 2.0**-10: "float16", 2.0**-23: "float32", 2.0**-52: "float64"}
    weights = " and ".join(sorted({dtypes.get(each, "float8") for each in trace.epsilons.values()}))
    return " with ".join(filter(None, [weights, " and ".join(sorted(trace.precisions))]))


def global_batch(run: Run) -> int:
    """The samples of a step that the script asks of its data loader. 0 if it has no such loader, or several."""
    sizes = set(run[0].batch_sizes.values())
    return sizes.pop() * len(data_ranks(run)) * len(run[0].steps[0].micro_batches) if len(sizes) == 1 else 0


def _names(a: Recording, b: Recording) -> Iterator[Output]:
    for own, other in ((a, b), (b, a)):
        ours, theirs = own.run[0].steps, other.run[0].steps
        for number, (x, y) in enumerate(zip(ours, theirs, strict=False)):
            if names := _missing([*x.weights, *x.gradients], [*y.weights, *y.gradients]):
                yield Change(f"Only {own.name} trains {listed(names)}.", number)
                break
        if names := _missing(ours[0].untrained, [*theirs[0].untrained, *theirs[0].weights]):
            yield Skipped(what=listed(names), reason=f"only {own.name} has such a buffer or frozen parameter")
        if names := _missing(_modules(ours[0]), _modules(theirs[0])):
            yield Skipped(what=f"the output of {listed(names)}", reason=f"only {own.name} has one")


def _missing(names: Iterable[str], others: Iterable[str]) -> list[str]:
    known = set(others)
    return [name for name in dict.fromkeys(names) if name not in known]


def _modules(step: StepTrace) -> list[str]:
    return [key[0] or "the model" for batch in step.micro_batches for key in batch.outputs]


def _precision(a: Recording, b: Recording) -> Iterator[Output]:
    if (old := precision(a.run[0])) != (new := precision(b.run[0])):
        yield Change(f"The precision is {old} in {a.name}, and {new} in {b.name}.")


def _switches(a: Recording, b: Recording) -> Iterator[Output]:
    for what in dict.fromkeys([*a.run[0].switched_off, *b.run[0].switched_off]):
        users = [each.name for each in (a, b) if what in each.run[0].switched_off]
        old, new = (", ".join(f"{rate:g}" for rate in sorted(each.run[0].rates.get(what, []))) for each in (a, b))
        if len(users) == 1 and what in _ONLY_ROUNDING:
            yield Doubt(what, f"only {users[0]} uses it, and a recording switches it off")
            continue
        if len(users) == 1:
            yield Change(f"Only {users[0]} uses {what}.")
        elif old != new:
            yield Change(f"The rate of {what} is {old} in {a.name}, and {new} in {b.name}.")
        yield Skipped(what=f"the effect of {what}", reason="a recording switches it off")


def _batch_size(a: Recording, b: Recording) -> Iterator[Output]:
    old, new = global_batch(a.run), global_batch(b.run)
    sizes = [list(dict.fromkeys(each.run[0].batch_sizes.values())) for each in (a, b)]
    if old and new and old != new:
        text = f"{a.name} asks for {old} samples in a step, and {b.name} for {new}"
        if len(data_ranks(a.run)) == len(data_ranks(b.run)):
            yield Change(f"The global batch differs: {text}.")
        else:
            yield Skipped(what="the size of the global batch", reason=f"{text}; a replay gets the recorded samples")
    elif not (old and new) and a.run[0].oversize != b.run[0].oversize:
        name = a.name if a.run[0].oversize else b.name
        if _layout(a.run) == _layout(b.run):
            yield Change(f"{name} asks for smaller batches, and was given the recorded ones.")
        else:
            yield Skipped(what="the size of the global batch", reason=f"{name} got larger batches than it asked for")
    elif not (old and new) and sizes[0] != sizes[1]:
        reason = f"the data loaders ask for {sizes[0]} in {a.name}, and for {sizes[1]} in {b.name}"
        yield Skipped(what="the batch sizes", reason=reason)


def _weights(a: Recording, b: Recording) -> Iterator[Output]:
    """A trained weight is compared once: its later changes are the updates. A buffer may change at any step."""
    ours, theirs = a.run[0].steps, b.run[0].steps
    cast = set(a.run[0].epsilons.values()) ^ set(b.run[0].epsilons.values())  # the dtypes that only one run has
    relative = max([RELATIVE, *cast])
    if names := unequal(theirs[0].weights | theirs[0].untrained, ours[0].weights | ours[0].untrained, relative):
        yield Change(f"The initial values or shapes of {listed(names)} differ.")
    relative = max([relative, *a.run[0].precisions.values(), *b.run[0].precisions.values()])
    for number, (x, y) in enumerate(zip(ours, theirs, strict=False)):
        if later := _missing(unequal(y.untrained, x.untrained, relative), names):
            if _layout(a.run) == _layout(b.run):
                yield Change(f"{listed(later)}, which no optimizer trains, got other values.", number)
            else:
                reason = f"it differs from step {number} on, but a buffer may depend on the rank's own batch"
                yield Skipped(what=listed(later), reason=reason)
            return


def _layout(run: Run) -> tuple[int, int, int]:
    return len(data_ranks(run)), run[0].replicas, len(run[0].steps[0].micro_batches)


def _settings(a: Recording, b: Recording) -> Iterator[Output]:
    """A trace leaves out a setting that is an integer, which is how torch writes a default of 0."""
    reported = set[str]()
    # Ranks that hold other layers have other groups, and so has a fused table.
    same_optimizers = a.run[0].fused == b.run[0].fused and (
        len(a.run) == len(b.run) or not is_by_hand([*a.run, *b.run])
    )
    for number, (x, y) in enumerate(zip(a.run[0].steps, b.run[0].steps, strict=False)):
        if not number and x.settings.keys() != y.settings.keys() and same_optimizers:
            yield Change(
                f"The optimizers have other parameter groups, at {min(x.settings.keys() ^ y.settings.keys())}."
            )
        for group in (group for group in x.settings if group in y.settings):
            for key in _missing(x.settings[group] | y.settings[group], [*_OF_SCHEDULERS, *reported]):
                old, new = x.settings[group].get(key), y.settings[group].get(key)
                if not _is_close(old or 0.0, new or 0.0):
                    reported.add(key)
                    old_text, new_text = ("not set" if each is None else each for each in (old, new))
                    values = f"{old_text} in {a.name}, and {new_text} in {b.name}"
                    yield Change(f"At step {number}, the optimizer's {key} is {values}, for {group}.", number)


def _is_close(left: float | tuple[float, ...], right: float | tuple[float, ...]) -> bool:
    xs, ys = (each if isinstance(each, tuple) else (each,) for each in (left, right))
    return len(xs) == len(ys) and all(math.isclose(x, y, rel_tol=1e-7) for x, y in zip(xs, ys, strict=True))
