"""Compares one step with the four references, on rank 0.

A difference is reported only after the reasons for which a healthy step can differ are ruled out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rig import devices
from rig.config.schema import Config
from rig.hooks.recorder import Recorder
from rig.parity import modules
from rig.patterns import matches_any
from rig.replay import module_errors, world_size
from rig.replay.batch_split import BatchSplit, classify_split
from rig.replay.exact_check import ExactCheck
from rig.replay.fused_update import FusedUpdate
from rig.replay.optimizer_replay import OptimizerReplay
from rig.replay.rank_average import Average, average_ranks
from rig.replay.rank_summary import RankSummary, differing_by_rank
from rig.replay.replay import SAME_AS_RUN, Conditions, GradientsOnly, NotApplicable, Replay, Rerun
from rig.replay.snapshot import Snapshot
from rig.replay.tolerance import HALF, Tolerance, add, all_finite, compare, doubles, exceeds, norm
from rig.replay.trace import Gradients, Trace
from rig.store.measurements import Compared, Difference, Reference
from rig.training.setup import DTYPES, Training
from rig.training.strategies import RankInfo

_ROUNDINGS = 16  # the error that an activation may have in half precision


@dataclass
class RecordedStep:
    training: Training  # after the step
    snapshot: Snapshot  # before the step
    trace: Trace
    summaries: list[RankSummary]
    rank_local: Sequence[str]  # patterns of the tensors that differ by rank on purpose
    custom_step: bool  # the user wrote the step, so it may change weights outside the optimizers
    fused: dict[str, FusedUpdate] = field(default_factory=dict)
    mixed_precision: torch.dtype | None = None  # FSDP computes in this dtype, and the reruns in that of the weights


@dataclass
class Explained:
    """What the earlier steps of the run have given. Each takes reruns, so it is made only once."""

    table: bool = False
    mismatch: bool = False


class StepComparison:
    def __init__(
        self, config: Config, rank_info: RankInfo, recorder: Recorder, run: RecordedStep, replay: Replay
    ) -> None:
        self._config, self._rank_info, self._recorder = config, rank_info, recorder
        self._run, self._replay = run, replay
        self._ranks, self._gradients_only = len(run.summaries), GradientsOnly(len(run.trace.updates))
        self._exact_checks: list[ExactCheck] = []
        self._mean: Average | None = None
        self._state_differs: str | None = None  # why rank 0's snapshot cannot represent the other ranks
        self._global_exempt = False  # the global batch may give other gradients, and that is not reported
        self._results: dict[Reference, Compared] = {}
        self._differences: dict[Reference, list[Difference]] = {}  # of all tensors
        self._conditions = SAME_AS_RUN  # of the reruns that decided the comparison with the global batch
        self._comm_hooks = [hook for wrapper in run.snapshot.ddp_wrappers for hook, _ in wrapper._comm_hooks]
        local = differing_by_rank(each.applied for each in run.summaries)
        self._names = [name for name in run.trace.applied if not (name in local or matches_any(name, run.rank_local))]
        for name in run.trace.applied.keys() - set(self._names) if self._names else ():
            self._skip(f"the gradient of {name}", "it differs by rank")
        self._names += [name for name in run.fused if self._names and name not in self._names]
        # The run has no gradients of these that a rerun could match. Shard replay's stand for them.
        self._replayed = [name for name in self._names if run.mixed_precision or name in run.fused]
        self._dtypes = {name: run.training.trained[name].dtype for name in self._names}
        self._applied = doubles(run.trace.applied, self._names)
        self._backward = doubles(run.trace.backward, self._names)
        self._half = next((each for each in (DTYPES[config.dtype], *self._dtypes.values()) if each in HALF), None)

    def compare(self, step: int, explained: Explained) -> None:
        replay, updates = self._replay, OptimizerReplay(self._run.trace, self._config.tolerance)
        rerun: Rerun | None = None
        with self._attempt("shard replay"):
            self._compare_rank_average()
        exact_checks = None if self._mean else self._exact_checks
        if self._rank_info.world_size > 1:
            with self._attempt("global batch"):
                if self._config.hunt_case:
                    raise NotApplicable("the hunt rewrites each rank's ids separately")
                self._require_comparable()
                if replay.small:  # one rerun serves two references
                    rerun = replay.run(None, updates, exact_checks=exact_checks)
                self._compare_global_batch(rerun or replay.run(None, self._gradients_only, exact_checks=exact_checks))
        self._accept_compensated_sum()
        try:
            self._compare_modules(step, explained)  # before the last rerun, which uses up the snapshot
        except BaseException:
            self._emit()  # a difference still counts without its explanation
            raise
        for name, update in self._run.fused.items():
            with self._attempt(f"the update of {name}"):
                self._compare_fused(update)
        with self._attempt("optimizer replay"):
            self._compare_updates(updates, rerun or replay.run(None, updates, last=not replay.small))
        self._emit()

    def _require_comparable(self) -> None:
        if not self._names:
            raise NotApplicable("the ranks disagree")
        if not all_finite(self._applied):
            raise NotApplicable("a gradient is not finite")
        if any(update.passes > 1 for update in self._run.fused.values()):
            raise NotApplicable("TorchRec updates its tables in each of the step's backward passes")
        for hook in self._comm_hooks:
            name = getattr(hook, "__name__", "")
            if getattr(hook, "__module__", "").startswith("torch.distributed.algorithms") and name != "allreduce_hook":
                raise NotApplicable(f"{name} changes gradients on purpose")

    def _require_same_state(self) -> None:
        if self._state_differs:
            raise NotApplicable(self._state_differs)
        accumulated = differing_by_rank(each.accumulated for each in self._run.summaries)
        if self._run.trace.accumulates and set(accumulated) & set(self._names):
            raise NotApplicable("each rank has its own accumulated gradient from an earlier step")

    def _compare_rank_average(self) -> None:
        summaries = self._run.summaries
        if differing := differing_by_rank(each.model_tensors for each in summaries):
            self._state_differs = f"{differing[0]} differs by rank"
        self._mean = mean = average_ranks(self._replay, summaries, self._names, exact_checks=self._exact_checks)
        for name in self._replayed:
            self._applied[name] = self._backward[name] = mean.gradients[name]
        if mean.same_losses:
            self._state_differs = None
        elif len({each.state for each in summaries}) > 1:
            self._state_differs = self._state_differs or "the workload's own state differs by rank"
        self._require_comparable()
        if dtype := self._run.mixed_precision:
            raise NotApplicable(
                f"FSDP computes in {dtype} and a rerun does not, so the global batch is compared with reruns of the "
                "ranks' batches, and not with the run's own gradients"
            )
        unreduced = [*differing_by_rank(each.backward for each in summaries), *self._replayed]
        if not (names := [name for name in self._names if name not in unreduced]):
            raise NotApplicable("backward does not reduce the gradients")
        differences = self._compare_allowing_noise(
            self._backward,
            {name: mean.gradients[name] for name in names},
            mean.tolerance(self._dtypes, self._ranks, self._half if self._sum_order_is_unknown() else None),
            lambda: average_ranks(self._replay, summaries, names).gradients,
        )
        if exceeds(differences):
            self._require_same_state()
        self._record("shard replay", differences, hooked=bool(self._comm_hooks))

    def _sum_order_is_unknown(self) -> bool:
        replicas = self._rank_info.strategy == "dp" and self._rank_info.world_size > 1
        real_gpu = self._rank_info.device.type == "cuda" and not devices.current.emulated
        accumulates = self._ranks > 1 and (len(self._run.trace.losses) > 1 or self._run.trace.accumulates)
        return replicas or bool(self._run.fused) or real_gpu or (accumulates and not self._config.autocast)

    def _compare_global_batch(self, rerun: Rerun) -> None:
        self._global_exempt = True
        if self._run.mixed_precision and self._mean is None:
            raise NotApplicable("under FSDP's mixed precision it needs the ranks' batches rerun in one process")
        applied = self._comparable(rerun.trace)
        if not (reference := doubles(applied, [name for name in self._names if name in applied])):
            raise NotApplicable("one process makes no update at this step")
        tolerance = Tolerance()
        if self._half:
            eps, sizes = torch.finfo(self._half).eps, self._mean.magnitudes if self._mean else {}
            tolerance = Tolerance(0.25, 0.05, {name: 8 * eps * size for name, size in sizes.items()}, None)

        def again() -> Gradients:
            # Without the ranks' average there is no precise comparison later, so TF32's rounding counts as noise.
            trace = self._replay.run(None, self._gradients_only, Conditions(ieee=self._mean is None)).trace
            second = self._comparable(trace)
            return doubles(second, [name for name in reference if name in second])

        differences = self._compare_allowing_noise(self._applied, reference, tolerance, again)
        self._global_exempt = differs = exceeds(differences)
        effects = rerun.batch_effects | (self._mean.batch_effects if self._mean else set())
        training_effects = effects if differs else set()
        if (differs or self._half) and (precise := self._compare_precisely(bool(training_effects))) is not None:
            # It ends at backward, so it cannot clear a step that edits its gradients afterwards, as clipping does.
            edited = exceeds(compare(self._applied, self._backward, Tolerance(1e-6, 0)))
            if exceeds(precise[0]) or not differs or not edited or effects:
                differences, effects, self._conditions = precise
        elif self._half and not differs:
            self._skip("small differences from the global batch", "half precision hides them")
        split = self._rule_out_exemptions(rerun, differences, effects) if exceeds(differences) else None
        if training_effects:
            self._skip("the global batch in training mode", _describe(training_effects))
        self._global_exempt &= not exceeds(differences)
        self._record("global batch", differences, sharding=split, pairs_samples=rerun.trace.pairs_samples)

    def _comparable(self, trace: Trace) -> Gradients:
        """The gradients of a rerun that correspond to `_applied`."""
        applied = {name: each for name, each in trace.applied.items() if name not in self._replayed}
        return applied | {name: trace.backward.get(name) for name in self._replayed if trace.updates and self._mean}

    def _compare_precisely(self, eval_mode: bool) -> tuple[list[Difference], set[str], Conditions] | None:
        """Compare the ranks' average with the global batch in higher precision, and in eval mode if asked."""
        if self._mean is None:
            return None
        dtypes: list[torch.dtype | None] = [torch.float32] if self._half else [None]
        if self._replay.small:
            dtypes = [*dtypes, torch.float64] if self._half or eval_mode else [torch.float64]
        elif self._half:
            return None
        # Only an ExactCheck notices draws from a generator that the step creates itself.
        exact_checks: list[ExactCheck] | None = [] if eval_mode else None
        result = None
        for dtype in dtypes:
            conditions = Conditions(eval_mode or bool(self._half and self._mean.batch_effects), dtype, ieee=True)
            try:
                mean = average_ranks(self._replay, self._run.summaries, self._names, conditions, exact_checks)
                reference = doubles(self._replay.run(None, GradientsOnly(), conditions).trace.backward, self._names)
            except NotApplicable:
                continue
            if all_finite(reference) and all_finite(mean.gradients):
                result = (
                    compare(mean.gradients, reference, self._configured(Tolerance())),
                    mean.batch_effects,
                    conditions,
                )
                if not exceeds(result[0]):
                    break
        return result

    def _rule_out_exemptions(self, rerun: Rerun, differences: list[Difference], effects: set[str]) -> BatchSplit | None:
        """Raise if a healthy step could differ from the global batch. Return the split of the batch, if it is wrong."""
        self._require_same_state()
        if rerun.trace.updates_twice or self._run.trace.updates_twice:
            raise NotApplicable("a step makes several updates, each from a part of its batch")
        if self._ranks > 1:
            split = classify_split(self._replay.batch(None), [self._replay.batch(rank) for rank in range(self._ranks)])
            if split == "unrelated":
                raise NotApplicable("the ranks' batches do not partition batch(step, 0, 1)")
            if split != "partition":
                return split
        if effects:
            raise NotApplicable(_describe(effects))
        if not self._run.snapshot.wrappers and self._ranks > 1 and self._divides_by_a_constant(rerun.trace):
            raise NotApplicable(f"one process divides its gradients by {self._ranks} too, as if there were other ranks")
        size = self._rank_info.world_size
        if name := world_size.find_variable(rerun.copy, self._run.summaries[0].global_state, size):
            # Resetting the variable does not reset a value that was derived from it, such as a local batch size.
            scaled = any(_has_scale(each, size) or _has_scale(each, 1 / size) for each in differences)
            if scaled or self._uses_stored_world_size(rerun.trace):
                raise NotApplicable(f"`{name}` keeps the world size from before the step")
        return None

    def _divides_by_a_constant(self, trace: Trace) -> bool:
        """Whether a hand-written reduction is correct, but has the world size hard-coded."""
        raw, applied = doubles(trace.backward, self._names), doubles(trace.applied, self._names)
        with devices.current.suspended():
            undone = {name: add(None, each, self._ranks) for name, each in applied.items()}
        return not any(exceeds(compare(each, raw, Tolerance())) for each in (undone, self._applied))

    def _uses_stored_world_size(self, trace: Trace) -> bool:
        try:
            reset = self._replay.run(None, self._gradients_only, Conditions(reset_world_size=True)).trace
        except NotApplicable:
            return True
        found, usual = doubles(reset.applied, self._names), doubles(trace.applied, self._names)
        return not all_finite(found) or exceeds(compare(found, usual, Tolerance()))

    def _compare_modules(self, step: int, explained: Explained) -> None:
        """Add the table of modules to the first comparison of gradients that failed, or else to the global batch's."""
        failed = next((each for each in self._results.values() if exceeds(each.differences)), None)
        result = failed or (self._results.get("global batch") if self._replay.small and not explained.table else None)
        if result is None or explained.mismatch:
            return
        explained.table, explained.mismatch = True, failed is not None
        # Against shard replay it is the real step that differs, and its activations are not recorded.
        whole = result.reference == "global batch"
        ranks = self._run.summaries if whole and self._mean is not None and not result.sharding else []
        relative = self._configured(Tolerance()).relative
        if self._half and self._conditions.dtype is None:
            relative = max(relative, _ROUNDINGS * torch.finfo(self._half).eps)
        comparison = module_errors.rerun(self._replay, ranks, replace(self._conditions, ieee=True), relative)
        result.modules = module_errors.table(comparison, self._differences[result.reference])
        if failed and not result.sharding:
            result.mismatch = module_errors.mismatch(step, comparison, result.modules, result.differences)
            result.modules = modules.marked(result.modules, result.mismatch.module)

    def _compare_updates(self, updates: OptimizerReplay, rerun: Rerun) -> None:
        run, differences = self._run, updates.compare(self._run.training, rerun.copy)
        if exceeds(differences):
            has_scaler = run.snapshot.contains(torch.amp.GradScaler)
            unsure = self._global_exempt or (self._rank_info.world_size > 1 and "global batch" not in self._results)
            if len(rerun.trace.updates) != len(run.trace.updates) and (has_scaler or rerun.trace.updates_twice):
                raise NotApplicable("one process makes a different number of updates")
            if rerun.trace.updates_twice or (unsure and run.custom_step):
                raise NotApplicable("`train_step` may change weights with values from its own batch")
        self._record("optimizer replay", [*self._differences.get("optimizer replay", ()), *differences])

    def _compare_fused(self, update: FusedUpdate) -> None:
        if self._mean is None or "shard replay" not in self._results:
            raise NotApplicable("its gradient comes from shard replay, which does not apply")
        default = Tolerance(4 * torch.finfo(self._half).eps) if self._half else Tolerance()
        difference = update.compare(self._mean.gradients[update.name], self._configured(default).relative)
        if difference.exceeds:
            self._require_same_state()
        self._record("optimizer replay", [*self._differences.get("optimizer replay", ()), difference])

    def _compare_allowing_noise(
        self, actual: Gradients, reference: Gradients, tolerance: Tolerance, again: Callable[[], Gradients]
    ) -> list[Difference]:
        """If the comparison fails, run the reference again, and add its difference from itself to the tolerance."""
        tolerance = self._configured(tolerance)
        if not (all_finite(reference) and all_finite(actual)):
            raise NotApplicable("a gradient is not finite")
        if not exceeds(differences := compare(actual, reference, tolerance)):
            return differences
        second = again()
        with devices.current.suspended():
            noise = {name: norm(add(each, reference[name], -1)) for name, each in second.items()}
            total, size = math.hypot(*noise.values()), math.hypot(*map(norm, reference.values()))
        if not total <= 0.05 * size:
            raise NotApplicable("the step gives different gradients each time, from the same state")
        if not total:
            return differences
        # One sample of a small tensor's noise can be far too low, so each tensor also gets a share of the total.
        wider = {name: tolerance.absolute.get(name, 0.0) + 4 * noise.get(name, 0.0) + 2 * total for name in reference}
        return compare(actual, reference, replace(tolerance, absolute=wider, min_lost_row=None))

    def _configured(self, default: Tolerance) -> Tolerance:
        return default if self._config.tolerance is None else Tolerance.of(self._config.tolerance)

    def _record(self, reference: Reference, differences: list[Difference], **details: Any) -> None:
        closest = sorted(differences, key=lambda each: -each.error / (each.threshold or 1e-300))[:1]
        kept = [each for each in differences if each.exceeds] or closest
        self._differences[reference] = differences
        self._results[reference] = Compared(reference=reference, tensors=len(differences), differences=kept, **details)

    def _accept_compensated_sum(self) -> None:
        if (average := self._results.get("shard replay")) and (whole := self._results.get("global batch")):
            summed = exceeds(average.differences) and all(_has_scale(each, self._ranks) for each in average.differences)
            if summed and not self._global_exempt and not exceeds(whole.differences):
                del self._results["shard replay"]
                self._skip("shard replay", "the ranks sum their gradients, and the step compensates for that")

    def _emit(self) -> None:
        for check in self._exact_checks:
            for what, reason in check.skipped.items():
                self._skip(what, reason)
        if exact := [difference for check in self._exact_checks for difference in check.differences]:
            self._record("exact twin", exact)
        # A wrong kernel comes first, since it is the cause of any other difference.
        for result in sorted(self._results.values(), key=lambda each: each.reference != "exact twin"):
            self._recorder.emit(result)

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            self._skip(what, str(reason))

    def _skip(self, what: str, reason: str) -> None:
        self._recorder.unchecked("parity", what, reason)


def _has_scale(difference: Difference, scale: float) -> bool:
    return math.isclose(difference.scale or 0, scale, rel_tol=0.02)


def _describe(batch_effects: set[str]) -> str:
    return f"{' and '.join(sorted(batch_effects))} make its gradients differ from the ranks'"
