"""Tries the ways of giving one process the model and the samples of a script's ranks, until one gives a verdict."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rig.parity import noise, places, samples
from rig.parity.places import Places
from rig.parity.routes import Routes, Runner, ShardedByHand
from rig.parity.runs import may_stack_views
from rig.parity.shards import Run, data_ranks
from rig.parity.steps import NoVerdict
from rig.store.parity import Mismatch, ParityResult
from rig.store.report import Skipped

Recorder = Callable[[Places | None, bool], Run]
"""Makes the recording again: with the script's own shards at those places, and with the loop's variables or without."""


def against_one_process(recorded: Run, runner: Runner, record: Recorder | None = None) -> ParityResult:
    try:
        return _on_same_samples(recorded, runner, record, None)
    except ShardedByHand as found:
        whole, reasons = found.whole, []
    assert record is not None
    for guess in places.guesses(recorded, whole):
        try:
            return _on_same_samples(record(guess, False), runner, record, guess)
        except NoVerdict as reason:
            reasons.append(str(reason))
    if not reasons:
        name = next(iter(places.misfits(recorded, whole)))
        shape, own = whole.shapes[name], recorded[0].shapes.get(name, ())
        larger = f"; rank 0 alone has {list(own)}, so the model depends on the world size"
        reasons.append(
            f"the ranks' tensors cannot be joined into {name}, of shape {list(shape)} in one process"
            + larger * (math.prod(own) > math.prod(shape))
        )
    raise NoVerdict(reasons[0])


def _on_same_samples(recorded: Run, runner: Runner, record: Recorder | None, placed: Places | None) -> ParityResult:
    """If one process did not get the ranks' samples, there are two more ways to supply them."""
    routes = Routes(recorded, runner, finds_shards=record is not None and placed is None)
    try:
        return _result(recorded, routes)
    except NoVerdict as error:
        reason = str(error)
    if routes.has_reference and may_stack_views(recorded):
        with suppress(NoVerdict):
            stacked = Routes(recorded, lambda replay, purpose: runner(replace(replay, stacked=True), purpose))
            return _result(recorded, stacked)
    if record is None or not routes.lacks_samples:
        raise NoVerdict(reason)
    if samples.overlap(
        [[batch for step in each.steps for batch in step.micro_batches] for each in data_ranks(recorded)]
    ):
        raise NoVerdict(f"many samples go to more than one rank, and {reason}")
    try:
        return _result(again := record(placed, True), Routes(again, runner))
    except NoVerdict as error:
        raise NoVerdict(f"{reason}. With the batches taken from the script's variables, {error}") from None


def _result(recorded: Run, routes: Routes) -> ParityResult:
    size = max(len(recorded), recorded[0].replicas)
    if size == 1:
        raise NoVerdict(
            "the script runs as one process, so there are no ranks to compare. If it is written for torchrun, add "
            "--nproc-per-node 2. If it needs several GPUs, as DataParallel does, add --virtual-gpus 2. To check one "
            "process without this comparison, run `rig watch --max-steps 5` in place of `rig check`"
        )
    result = routes.compare()
    if result.no_verdict:
        raise NoVerdict(result.no_verdict)
    if (
        result.failed_steps
        and (first := result.mismatches[0]).by_update
        and first.kind == "update"
        and not first.certain
    ):
        raise NoVerdict(
            f"the update of {first.tensor} differs from that of one process by {first.error:.1%}, but the ranks reduce "
            "only in or after the optimizer's step, and may compress what they send"
        )
    skipped = [Skipped(what=each, reason="it was switched off in both runs") for each in recorded[0].switched_off]
    return ParityResult(
        world_size=size,
        steps=result.steps + len(result.doubted),
        compared=result.compared,
        mismatches=result.mismatches
        + [each for each in routes.schedule if isinstance(each, Mismatch)]
        + noise.compare(recorded),
        modules=result.modules,
        skipped=result.skipped
        + skipped
        + routes.notes
        + [each for each in routes.schedule if isinstance(each, Skipped)],
    )
