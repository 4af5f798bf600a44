"""Random draws in a recording."""

import pickle

import numpy as np
import pytest

from rig.parity import noise
from tests.parity import built


@pytest.mark.parametrize(
    ("function", "shape", "seed", "kind"),
    [
        ("randn", (8, 3), lambda rank, step: step, "same-noise"),
        ("randn", (8, 3), lambda rank, step: rank, "repeated-noise"),
        ("randn", (8, 3), lambda rank, step: (rank, step), None),
        ("randn", (16, 3), lambda rank, step: step, None),  # for the global batch
        ("rand", (8, 1, 1), lambda rank, step: step, None),  # stochastic depth
        ("bernoulli", (8, 3), lambda rank, step: step, None),
    ],
)
def test_only_a_draw_for_each_sample_must_differ(function, shape, seed, kind):
    run = built.run(2)
    for trace in run:
        draws = (np.random.default_rng(seed(trace.rank, step)).normal(size=shape) for step in range(3))
        trace.draws = {f"noise = draw() #{function}": list(map(pickle.dumps, draws))}
    assert [(each.kind, each.line) for each in noise.compare(run)] == [(kind, "noise = draw()")] * bool(kind)
