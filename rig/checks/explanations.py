"""Explains a wrong gradient: what its factor means, where it begins, and which fix applies."""

import math

from rig.store.parity import Mismatch


def meaning(scale: float, ranks: int, tolerance: float = 0.01) -> str:
    """The likely cause of a gradient that is `scale` times the correct one."""
    for factor, words in (
        (ranks, "the world size: summed, not averaged"),
        (1 / ranks, "one over the world size: averaged twice"),
        (ranks**-0.5, "one over the root of the world size: clipped by a norm that was summed over ranks"),
    ):
        if ranks > 1 and math.isclose(scale, factor, rel_tol=tolerance):
            return f", {words}"
    return ""


def explanation(mismatch: Mismatch, world_size: int) -> list[str]:
    """The first wrong module, and what is wrong there."""
    module, (low, high) = mismatch.module or "the model itself", mismatch.factors or (1.0, 1.0)
    times = f"{low:.4g} x the reference{meaning(low, world_size)}"
    sentence = {
        "activation": f"The first wrong module is {module}: its output differs, and all earlier outputs match.",
        "scaled": f"The first wrong module is {module}: its gradient is {times}.",
        "weighted": f"The first wrong module is {module}: a sample's gradient is {low:.4g} to {high:.4g} x the "
        "reference, depending on the batch that it is in.",
        "same-loss": f"The first wrong module is {module}: the loss is equal, but the gradient of its output is not.",
        "objective": f"All outputs match, but the loss differs. The first wrong gradient is at the output of {module}"
        ". A sample's loss depends on the other samples of its batch, which may be intended.",
        "global-loss": "The loss differs. It also differs if every rank and the one process get the same batch, so it "
        "uses the other ranks' samples or the world size, and not as one process does.",
        "batch-size": "The loss differs. It does not depend on which samples share a batch, but a part of it depends "
        "on the size of the batch, as a sum does that is added to a mean.",
        "parameters": f"The first wrong module is {module}: only its parameters' gradients differ.",
        "unlocated": "The loss differs too. The activations could not be aligned by sample, so the cause is unknown.",
        "unrecorded": f"The first wrong module is {module}, going backward by the gradients of parameters. The ranks' "
        "activations could not be compared.",
        "clipping": "It matches before clipping, and differs after it"
        + (f": it is {times}." if mismatch.factors else "."),
        "update": f"The change is {times}." if mismatch.factors else None,
    }.get(mismatch.kind)
    return [sentence] if sentence else []


def fix_case(mismatch: Mismatch, world_size: int) -> str | None:
    factor = mismatch.factors[0] if mismatch.factors else 1.0
    if mismatch.kind == "scaled" and mismatch.model_parallel:
        return "If the model is split across ranks"
    if mismatch.kind == "scaled" and math.isclose(factor, world_size, rel_tol=0.01):
        return "If it is too large by the world size"
    if mismatch.kind == "scaled" and math.isclose(factor, 1 / world_size, rel_tol=0.01):
        return "If it is too small by the world size"
    if mismatch.kind == "parameters" and mismatch.regrouped:
        return "If the micro-batches do not add up"
    return {
        "activation": "If an output differs",
        "scaled": "If it has another factor",
        "same-loss": "If only the backward pass differs",
        "objective": "If the loss pairs samples",
        "global-loss": "If the loss uses other ranks",
        "batch-size": "If a part of the loss is a sum",
        "parameters": "If only parameters' gradients differ",
        "clipping": "If it differs after clipping",
    }.get(mismatch.kind)
