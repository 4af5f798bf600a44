"""Compares one step with the four references, on rank 0.

A reference that agrees needs no more. One that differs is a finding only once the healthy reasons are ruled out.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rig import virtual
from rig.hooks.recorder import Recorder
from rig.patterns import matches_any
from rig.replay import distance, exemptions, partition, shards
from rig.replay.copies import Snapshot, communication_hooks
from rig.replay.distance import HALF, Rule, exceeds, widened
from rig.replay.exact_check import ExactCheck
from rig.replay.rank_summary import RankSummary, disputed
from rig.replay.replay import Conditions, Enough, NotApplicable, Pass, Replay, until_update
from rig.replay.trace import Gradients, Trace
from rig.replay.updates import UpdateReplay
from rig.store.measurements import Compared, Difference, Reference
from rig.training.setup import DTYPES, Setup, Training
from rig.training.workload import Workload


@dataclass
class Evidence:
    """What the run did in a step."""

    training: Training
    snapshot: Snapshot
    trace: Trace
    rank_summaries: list[RankSummary]


class StepComparison:
    def __init__(self, setup: Setup, recorder: Recorder, evidence: Evidence, replay: Replay) -> None:
        self._config, self._rank_info, self._recorder = setup.config, setup.rank_info, recorder
        self._evidence, self._replay, self._told = evidence, replay, evidence.rank_summaries
        self._exact_checks: list[ExactCheck] = []
        self._mean: shards.Average | None = None
        self._alibi: str | None = None  # why rank 0's state cannot stand for the other ranks'
        self._global_differs = False
        self._results: dict[Reference, Compared] = {}
        run = evidence.training
        self._hooks = [
            hook
            for each in evidence.snapshot.wrappers
            if isinstance(each, DistributedDataParallel)
            for hook in communication_hooks(each)
        ]
        apart = disputed(self._told, lambda told: told.applied)
        self._names = [
            name
            for name in evidence.trace.applied
            if name not in apart and not matches_any(name, run.workload.rank_local)
        ]
        for name in evidence.trace.applied.keys() - set(self._names) if self._names else ():
            recorder.unchecked("parity", f"the gradient of {name}", "it differs by rank")
        with virtual.suspended():
            self._dtypes = {name: run.trained[name].dtype for name in self._names}
            self._applied = widened(evidence.trace.applied, self._names)
            self._backward = widened(evidence.trace.backward, self._names)
        self._half = next((each for each in (DTYPES[self._config.dtype], *self._dtypes.values()) if each in HALF), None)

    def hold(self) -> None:
        updates = UpdateReplay(self._evidence.trace, self._config.tolerance)
        made: Pass | None = None
        with self._attempt("shard replay"):
            self._replay_shards()
        exact_checks = None if self._mean else self._exact_checks
        if self._rank_info.world_size > 1:
            with self._attempt("global batch"):
                if self._config.hunt_case:
                    raise NotApplicable("the hunt rewrites each share's ids on its own")
                self._require_comparable()
                if self._replay.small:  # one pass serves two references
                    made = self._replay.run(None, updates.steer, exact_checks=exact_checks)
                self._compare_global(made or self._replay.run(None, self._without_updates, exact_checks=exact_checks))
        with self._attempt("optimizer replay"):
            self._compare_updates(updates, made or self._replay.run(None, updates.steer, last=not self._replay.small))
        self._report()

    def _require_comparable(self) -> None:
        if not self._names:
            raise NotApplicable("the ranks disagree")
        if not distance.is_finite(self._applied):
            raise NotApplicable("a gradient is not finite")
        for hook in self._hooks:
            name = getattr(hook, "__name__", "")
            if getattr(hook, "__module__", "").startswith("torch.distributed.algorithms") and name != "allreduce_hook":
                raise NotApplicable(f"{name} changes gradients on purpose")

    def _replay_shards(self) -> None:
        if differing := disputed(self._told, lambda told: told.model_tensors):
            self._alibi = f"{differing[0]} differs by rank"
        self._mean = mean = shards.average(self._replay, self._told, self._names, exact_checks=self._exact_checks)
        if shards.reproduces(mean, self._told):
            self._alibi = None
        elif len({told.state for told in self._told}) > 1:
            self._alibi = self._alibi or "the workload's own state differs by rank"
        self._require_comparable()
        local = disputed(self._told, lambda told: told.backward)
        if not (names := [name for name in self._names if name not in local]):
            raise NotApplicable("backward does not reduce the gradients")
        rule = shards.rule(mean, self._dtypes, len(self._told), self._half if self._order_is_open() else None)

        def again() -> Gradients:
            return shards.average(self._replay, self._told, names).gradients

        differences = self._settled(self._backward, {name: mean.gradients[name] for name in names}, rule, again)
        if exceeds(differences):
            self._rule_out_ranks()
        self._results["shard replay"] = _compared("shard replay", differences, hooked=bool(self._hooks))

    def _order_is_open(self) -> bool:
        """Whether half-precision sums may be made in another order than the replay's."""
        replicas = self._rank_info.strategy == "dp" and self._rank_info.world_size > 1
        real_gpu = self._rank_info.device.type == "cuda" and not virtual.is_active()
        accumulates = len(self._told) > 1 and (len(self._told[0].losses) > 1 or self._evidence.trace.inherits)
        return replicas or real_gpu or (accumulates and not self._config.autocast)

    def _rule_out_ranks(self) -> None:
        if self._alibi:
            raise NotApplicable(self._alibi)
        if self._evidence.trace.inherits and set(disputed(self._told, lambda told: told.carried)) & set(self._names):
            raise NotApplicable("each rank carries a gradient of its own from an earlier step")

    def _without_updates(self, made: Pass) -> None:
        """Collect the gradients, and leave the large tables shared with the snapshot."""
        trace, trained, wanted = made.trace, made.copy.trained, len(self._evidence.trace.updates)

        def after_backward() -> None:
            if trace.updates:
                raise Enough

        def before_update(optimizer: Any, update: Any) -> None:
            if len(trace.updates) >= wanted:
                raise Enough
            for name in update.gradients:
                trained[name].grad = None

        trace.on_backward, trace.on_update = after_backward, before_update

    def _compare_global(self, made: Pass) -> None:
        self._global_differs = True
        with virtual.suspended():
            reference = widened(made.trace.applied, [name for name in self._names if name in made.trace.applied])
            untouched = not exceeds(distance.compare(self._applied, self._backward, Rule(1e-6, 0)))
        if not reference:
            raise NotApplicable("one process makes no update at this step")
        rule = Rule()
        if self._half:
            eps, sizes = torch.finfo(self._half).eps, self._mean.magnitudes if self._mean else {}
            rule = Rule(
                own=0.25, whole=0.05, extra={name: 8 * eps * size for name, size in sizes.items()}, least_row=None
            )

        def again() -> Gradients:
            # With no shards' mean there is no second comparison, so TF32's rounding counts as noise.
            trace = self._replay.run(None, self._without_updates, Conditions(ieee=self._mean is None)).trace
            with virtual.suspended():
                return widened(trace.applied, [name for name in reference if name in trace.applied])

        differences = self._settled(self._applied, reference, rule, again)
        differs, quirks = exceeds(differences), made.quirks | (self._mean.quirks if self._mean else {})
        self._global_differs = differs
        in_training = quirks if differs else {}
        if (differs or self._half) and (calm := self._calmly(differs and bool(quirks))) is not None:
            if exceeds(calm[0]) or not differs or untouched or quirks:
                differences, quirks = calm
        elif self._half and not differs:
            self._recorder.unchecked("parity", "small differences from the global batch", "half precision hides them")
        sharding = self._rule_out_batches(made, differences, quirks) if exceeds(differences) else None
        if in_training:
            self._recorder.unchecked("parity", "the global batch in training mode", exemptions.because_of(in_training))
        self._global_differs &= not exceeds(differences)
        self._results["global batch"] = _compared("global batch", differences, sharding=sharding)

    def _calmly(self, evaluating: bool) -> tuple[list[Difference], dict[str, None]] | None:
        """The shards' mean against the global batch where neither rounding nor training mode can part them."""
        if self._mean is None:
            return None
        first = torch.float32 if self._half else None
        ladder = [first, torch.float64] if first or evaluating else [torch.float64]
        result = None
        for dtype in ladder if self._replay.small else [None] * (not first):
            conditions = Conditions(evaluating or bool(self._half and self._mean.quirks), dtype, ieee=True)
            try:
                # Only a twin sees draws from a generator that the step makes itself.
                mean = shards.average(self._replay, self._told, self._names, conditions, [] if evaluating else None)
                made = self._replay.run(None, until_update, conditions)
            except NotApplicable:
                continue
            with virtual.suspended():
                reference = widened(made.trace.backward, self._names)
                if distance.is_finite(reference) and distance.is_finite(mean.gradients):
                    result = distance.compare(mean.gradients, reference, self._with_tolerance(Rule())), mean.quirks
                    if not exceeds(result[0]):
                        break
        return result

    def _rule_out_batches(self, made: Pass, differences: list[Difference], quirks: dict[str, None]) -> Any:
        self._rule_out_ranks()
        if made.trace.repeats or self._evidence.trace.repeats:
            raise NotApplicable("a step makes several updates, each from a part of its batch")
        sharding: partition.BatchSplit = "partition"
        if len(self._told) > 1:
            whole, parts = self._replay.batches()
            with virtual.suspended():
                sharding = partition.sharding(whole, parts)
        if sharding == "unrelated":
            raise NotApplicable("the ranks' batches do not partition batch(step, 0, 1)")
        if sharding != "partition":
            return sharding
        if quirks:
            raise NotApplicable(exemptions.because_of(quirks))
        by_hand = not self._evidence.snapshot.wrappers and len(self._told) > 1
        if by_hand and exemptions.divides_by_a_constant(made.trace, self._applied, len(self._told)):
            raise NotApplicable(f"one process divides its gradients by {len(self._told)} too, as if it had peers")
        name = exemptions.kept_world_size(made.copy, self._told[0].global_state, self._rank_info.world_size)
        if name and (
            exemptions.off_by_the_world_size(differences, self._rank_info.world_size) or self._uses_world_size(made)
        ):
            raise NotApplicable(f"`{name}` keeps the world size from before the step")
        return None

    def _uses_world_size(self, made: Pass) -> bool:
        """Whether one process gets other gradients once the variables that keep the world size are 1."""
        try:
            alone = self._replay.run(None, self._without_updates, Conditions(forgetting=True))
        except NotApplicable:
            return True
        with virtual.suspended():
            found, usual = (widened(each.trace.applied, self._names) for each in (alone, made))
            return not distance.is_finite(found) or exceeds(distance.compare(found, usual, Rule()))

    def _compare_updates(self, updates: UpdateReplay, made: Pass) -> None:
        run, trace = self._evidence.training, self._evidence.trace
        with virtual.suspended():
            differences = updates.compare(run, made.copy)
        if exceeds(differences):
            scaled = any(issubclass(kind, torch.amp.GradScaler) for kind in self._evidence.snapshot.kinds)
            unsure = self._global_differs or (self._rank_info.world_size > 1 and "global batch" not in self._results)
            if len(made.trace.updates) != len(trace.updates) and (scaled or made.trace.repeats):
                raise NotApplicable("one process makes another number of updates")
            if made.trace.repeats or (unsure and type(run.workload).train_step is not Workload.train_step):
                raise NotApplicable("`train_step` may change weights by what it computes from its own batch")
        self._results["optimizer replay"] = _compared("optimizer replay", differences)

    def _settled(
        self, actual: Gradients, reference: Gradients, rule: Rule, again: Callable[[], Gradients]
    ) -> list[Difference]:
        """Compare; where that fails, allow for how much the reference differs from itself."""
        rule = self._with_tolerance(rule)
        with virtual.suspended():
            if not (distance.is_finite(reference) and distance.is_finite(actual)):
                raise NotApplicable("a gradient is not finite")
            if not exceeds(differences := distance.compare(actual, reference, rule)):
                return differences
        second = again()
        with virtual.suspended():
            noise = {name: distance.norm(distance.plus(each, reference[name], -1)) for name, each in second.items()}
            if not math.hypot(*noise.values()) <= 0.05 * math.hypot(*map(distance.norm, reference.values())):
                raise NotApplicable("the step gives other gradients each time, from the same state")
            if not any(noise.values()):
                return differences
            # One sample of a small tensor's noise can be far too low, so each gets a share of the whole's too.
            spread = math.hypot(*noise.values())
            extra = {name: rule.extra.get(name, 0.0) + 4 * noise.get(name, 0.0) + 2 * spread for name in reference}
            return distance.compare(actual, reference, replace(rule, extra=extra, least_row=None))

    def _with_tolerance(self, rule: Rule) -> Rule:
        tolerance = self._config.tolerance
        return rule if tolerance is None else Rule(own=tolerance, whole=tolerance / 10, least_row=None)

    def _report(self) -> None:
        results = self._results
        if (replayed := results.get("shard replay")) and (whole := results.get("global batch")):
            scales = [each.scale or 0 for each in replayed.differences if each.exceeds]
            summed = scales and all(math.isclose(scale, len(self._told), rel_tol=0.02) for scale in scales)
            if summed and not self._global_differs and not exceeds(whole.differences):
                del results["shard replay"]
                self._recorder.unchecked(
                    "parity", "shard replay", "the ranks sum their gradients, and the step allows for it"
                )
        for exact_check in self._exact_checks:
            for what, reason in exact_check.skipped.items():
                self._recorder.unchecked("parity", what, reason)
        if exact := [difference for exact_check in self._exact_checks for difference in exact_check.differences]:
            self._recorder.emit(_compared("exact twin", exact))
        for result in results.values():
            self._recorder.emit(result)

    @contextmanager
    def _attempt(self, reference: Reference) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            self._recorder.unchecked("parity", reference, str(reason))


def _compared(reference: Reference, differences: list[Difference], **details: Any) -> Compared:
    ranked = sorted(differences, key=lambda each: -each.error / (each.threshold or 1e-300))
    kept = [each for each in differences if each.exceeds] or ranked[:1]
    return Compared(reference=reference, tensors=len(differences), differences=kept, **details)
