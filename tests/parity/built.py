"""Builds the traces of a model with two linear layers, in NumPy. Every run starts each step from the same weights."""

import numpy as np

from rig.store.traces import MicroBatch, StepTrace, Trace

STEM, HEAD = "stem.weight", "head.weight"
SAMPLES = 16  # in a step


def sketch(array):
    flat = np.ravel(array)
    return np.append(np.random.default_rng(0).normal(size=(4, flat.size)) @ flat, np.linalg.norm(flat))


def weights(step, perturbation=0):
    draw = np.random.default_rng(step)
    exact = {STEM: draw.normal(size=(3, 4)), HEAD: draw.normal(size=(4, 2))}
    return {name: each * (1 + 5e-7 * perturbation * draw.choice([-1, 1], each.shape)) for name, each in exact.items()}


def mean(out, ranks):
    """A loss function. It returns the loss, and the gradient of `out`."""
    return (out**2).sum() / len(out), 2 * out / len(out)


def scaled(factor):
    """`factor(out, ranks)` times the mean."""
    return lambda out, ranks: tuple(each * factor(out, ranks) for each in mean(out, ranks))


def by_own_count(out, ranks):
    """Like a sum over tokens that is divided by the number of tokens in its own batch."""
    count = (1 + out[:, 0] ** 2).sum()
    return (out**2).sum() / count, 2 * out / count


def pairing(out, ranks):
    """Like in-batch negatives: a sample's loss depends on the others in its batch."""
    return mean(out - out.mean(0), ranks)


def run(ranks, loss=mean, *, steps=3, micro=1, grouping="same", perturbation=0, hidden=None, fed=True, seed=100):
    """`hidden` changes the output of the first layer. `seed` chooses the samples."""
    traces = [Trace(rank=rank, ranks=ranks, samples={"epoch": [[b""]]} if fed else {}) for rank in range(ranks)]
    for step in range(steps):
        inputs = np.random.default_rng(seed + step).normal(size=(SAMPLES, 3))
        if grouping == "shuffled":
            np.random.default_rng(step).shuffle(inputs)
        parts = [inputs[: SAMPLES // 2]] * ranks if grouping == "mirrored" else np.split(inputs, ranks * micro)
        done = [_backward(part, weights(step, perturbation), loss, hidden, ranks, micro) for part in parts]
        for rank, trace in enumerate(traces):
            gradients = {name: sketch(sum(each[name] for _, each in done) / ranks) for name in (STEM, HEAD)}
            batches, settings = [batch for batch, _ in done[rank::ranks]], {STEM: {"lr": 0.1}}
            own = StepTrace(weights=_sketches(step), micro_batches=batches, gradients=gradients, settings=settings)
            own.where = "train.py:9"
            trace.steps.append(own)
    for trace in traces:
        trace.last_weights, trace.epsilons = _sketches(steps), dict.fromkeys((STEM, HEAD), 2.0**-23)
    return traces


def edit(traces, change, *, step=None):
    """Call `change` with every rank's record of one step, or of all."""
    for trace in traces:
        for each in trace.steps if step is None else [trace.steps[step]]:
            change(each)
    return traces


def multiply(traces, factor, names=(STEM, HEAD), *, step=None):
    return edit(traces, lambda each: each.gradients.update({n: each.gradients[n] * factor for n in names}), step=step)


def _sketches(step):
    return {name: sketch(each) for name, each in weights(step).items()}


def _backward(inputs, parameters, loss, change, ranks, micro):
    hidden = inputs @ parameters[STEM]
    hidden = change(hidden) if change else hidden
    out = hidden @ parameters[HEAD]
    value, of_out = (each / micro for each in loss(out, ranks))
    of_hidden = of_out @ parameters[HEAD].T
    batch = MicroBatch(
        inputs={"0": inputs},
        outputs={("stem", 1, 0): hidden, ("head", 1, 0): out, ("", 1, 0): out},
        gradients={("", 1, 0): of_out, ("head", 1, 0): of_out, ("stem", 1, 0): of_hidden},
        loss=value,
    )
    return batch, {STEM: inputs.T @ of_hidden, HEAD: hidden.T @ of_out}
