"""The format of `parity.json`: how a script's ranks compared with one process."""

from typing import Literal

from msgspec import Struct

from rig.store.report import ModuleErrors, Skipped

FORMAT = 1
IN_ONE_RUN = "only one of the runs trains it"  # the reason for a tensor in `skipped`

Kind = Literal[
    "activation",  # a module's output differs
    "scaled",  # the gradient differs by one factor
    "weighted",  # by a factor that depends on a sample's batch
    "same-loss",  # the loss is equal, and the gradient of a module's output is not
    "objective",  # the loss differs, and no factor explains that
    "global-loss",  # the same, and it also differs if all ranks and the one process get one batch
    "batch-size",  # the same, and it depends on the size of a batch, but not on which samples share one
    "parameters",  # only the gradients of parameters differ
    "unlocated",  # the loss and the gradients differ, and the activations could not be aligned
    "unrecorded",  # the ranks' activations are not known, so only the gradients of parameters locate it
    "clipping",  # the gradient is equal before clipping, and differs after it
    "update",  # the same gradient and settings give other weights
    "none",  # a gradient is None in one run, and zero in the other
    "scheduler-steps",  # the user's code steps a scheduler more or less often
    "schedule",  # the ratio of the learning rates changes
    "same-noise",  # a random draw for each sample is the same on all ranks
    "repeated-noise",  # or at all steps
]
_BESIDE_GRADIENTS = ("none", "scheduler-steps", "schedule", "same-noise", "repeated-noise")


class Mismatch(Struct, kw_only=True, omit_defaults=True):
    kind: Kind
    step: int
    certain: bool = True  # no healthy script would differ in this way
    module: str | None = None
    tensor: str | None = None
    error: float = 0.0  # relative to the reference's norm, like `threshold`
    threshold: float = 0.0
    factors: tuple[float, float] | None = None  # the least and the greatest; for a schedule, the first and a later one
    regrouped: bool = False  # it showed only when the step's samples were grouped into other batches
    where: str | None = None
    fused: bool = False  # a kernel updates `tensor`, so its change was compared in place of its gradient
    by_update: bool = False  # the same, since the ranks do not reduce its gradient before the optimizer gets it
    model_parallel: bool = False  # no data-parallel reduction averages the gradients that differ
    line: str | None = None  # the text of the line that draws random numbers


class ParityResult(Struct, kw_only=True):
    format: int = FORMAT
    run_id: str = ""
    world_size: int = 0  # ranks or replicas
    steps: int = 0
    compared: int = 0
    mismatches: list[Mismatch] = []
    modules: list[ModuleErrors] = []
    skipped: list[Skipped] = []
    no_verdict: str | None = None  # the reason
    applies: bool = True  # False: `rig check` found a script that is written for one device

    def gradients_matched(self, step: int) -> bool:
        """Whether all of that step's gradients were compared, and no step's gradient or update differed."""
        left_out = any(each.what == f"step {step}" or each.reason == IN_ONE_RUN for each in self.skipped)
        differed = any(each.kind not in _BESIDE_GRADIENTS for each in self.mismatches)
        return self.no_verdict is None and self.compared > 0 and step < self.steps and not (left_out or differed)
