"""Crashes while a checkpoint is read or restored."""

import re
from collections.abc import Iterator

from rig.checks.crashes.context import CrashContext
from rig.checks.findings import RawFinding
from rig.store.names import unwrapped

_CODE = "step.lost-on-resume"
_INCOMPLETE = r"PytorchStreamReader|Ran out of input|EOF|No such file|pickle data was truncated|Invalid argument|zip"


def _keys(context: CrashContext) -> Iterator[RawFinding]:
    if not context.within(r"\w+\.load_state_dict"):
        return
    text = context.error.message
    if resized := re.search(
        r"size mismatch for (\S+): .* shape torch.Size\((\[.*?\])\).* torch.Size\((\[.*?\])\)", text
    ):
        message = f"{(name := unwrapped(resized[1]))} is {resized[2]} in the checkpoint, and {resized[3]} in the model."
        yield RawFinding(_CODE, message, name, case="If shapes do not match")
    elif key := re.search(r'(Missing|Unexpected) key\(s\) in state_dict: "([^"]+)"', text):
        message = f"{'The checkpoint' if key[1] == 'Missing' else 'The model'} has no key {key[2]}."
        yield RawFinding(_CODE, message, unwrapped(key[2]), case="If keys do not match")
    elif context.says("loaded state dict (has a different number|contains a parameter group)"):
        message = "The saved optimizer had other parameters than the one that loads its state."
        yield RawFinding(_CODE, message, case="If shapes do not match")


def _schedule(context: CrashContext) -> Iterator[RawFinding]:
    if context.error.type == "KeyError" and context.says("initial_lr") and context.within(r"\w+\.__init__"):
        message = "A scheduler was built with `last_epoch`, for an optimizer whose `initial_lr` was not restored."
        yield RawFinding(_CODE, message, case="For a scheduler")


def _read_too_early(context: CrashContext) -> Iterator[RawFinding]:
    """Another rank that has trained as far is the likely writer."""
    reading = context.within("load") and re.search(_INCOMPLETE, f"{context.error.type} {context.error.message}")
    failed = (each.crash and each.crash.errors[0].calls == context.error.calls for each in context.ranks.values())
    if reading and context.state.trained and not all(failed):
        message = "This rank read a file that is missing or incomplete, and another rank did not fail on it."
        yield RawFinding(_CODE, message, case="If it is not written yet")


EXPLAINERS = (_keys, _schedule, _read_too_early)
