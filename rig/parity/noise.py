"""Finds, in the recording, random draws for each sample that are the same on all ranks or at all steps."""

import pickle

from rig.parity.shards import Run, data_ranks
from rig.store.parity import Mismatch

_FEWEST_DRAWS = 3
# Dropout and masks do little harm, and a permutation is applied to each rank's own samples.
_HARMLESS = ("#bernoulli", "#randperm")


def compare(recorded: Run) -> list[Mismatch]:
    first, *others = data_ranks(recorded)
    batches = [[batch.inputs for step in each.steps for batch in step.micro_batches] for each in (first, *others)]
    own_samples = all(
        any(value.tobytes() != theirs.get(key, value).tobytes() for key, value in ours.items())
        for other in batches[1:]
        for ours, theirs in zip(batches[0], other, strict=False)
    )
    sizes = {len(value) for inputs in batches[0] for value in inputs.values()} - {1}
    passes = max(len(step.micro_batches) for step in first.steps)
    for key, draws in first.draws.items():
        if len(draws) < _FEWEST_DRAWS or "without gradients" in key or any(each in key for each in _HARMLESS):
            continue
        drawn, line = pickle.loads(draws[0]), key.rpartition(" #")[0]
        is_drop_path = drawn.ndim > 2 and drawn.size == len(drawn)
        if not drawn.ndim or len(drawn) not in sizes or is_drop_path or (drawn == drawn.flat[0]).all():
            continue
        if len(draws) > passes and len(set(draws)) == 1:
            return [Mismatch(kind="repeated-noise", step=1, certain=False, line=line)]
        if others and own_samples and all(each.draws.get(key) == draws for each in others):
            return [Mismatch(kind="same-noise", step=0, certain=False, line=line)]
    return []
