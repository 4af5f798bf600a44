"""Optimizers that reduce in their step, and local SGD: the updates are compared in place of the gradients."""

import pytest

from rig.parity.attempts import against_one_process
from rig.parity.steps import NoVerdict
from rig.parity.unreduced import is_local_sgd
from rig.parity.unreduced import unreduced as unreduced_names
from tests.parity.built import HEAD, STEM, by_own_count, mean, multiply, run


def unreduced(loss=mean):
    traces = run(2, loss)
    multiply(traces[1:], 1.5)
    return traces


def change_last_update(traces, change, names=(STEM, HEAD)):
    for trace in traces:
        for name in names:
            before = trace.steps[-1].weights[name]
            trace.last_weights[name] = before + change(trace.last_weights[name] - before)
    return traces


def compared(recorded, loss=mean, change=lambda traces: None):
    def replay(replay, purpose):
        traces = run(1 if replay.one_process else 2, loss, grouping=replay.grouping, perturbation=replay.perturbation)
        traces[0].by_update = unreduced_names(recorded)
        if not replay.one_process:
            change(traces)
        return traces

    return against_one_process(recorded, replay)


def found(result):
    return [(each.kind, each.certain, each.by_update) for each in result.mismatches]


def otherwise(update):
    return update * [1, -1, 1, -1, 1]


def test_an_optimizer_that_reduces_in_its_step_passes_by_its_updates():
    result = compared(unreduced())
    assert (result.compared, found(result)) == (6, [])
    assert [each.what for each in result.skipped] == [f"the gradient of {HEAD} and 1 more"]


def test_one_that_sums_fails():
    result = compared(change_last_update(unreduced(), lambda update: 2 * update))
    assert (found(result), result.mismatches[0].factors) == ([("update", True, True)], pytest.approx((2, 2)))


def test_a_cause_before_the_optimizer_is_named():
    result = compared(change_last_update(unreduced(by_own_count), otherwise), by_own_count)
    assert found(result) == [("weighted", True, True)]


def test_another_update_is_an_error_only_if_a_tensor_of_the_same_shape_matches():
    recorded = change_last_update(unreduced(), otherwise, [HEAD])
    recorded[0].shapes = {STEM: (4, 2), HEAD: (4, 2)}
    recorded[1].shapes = recorded[0].shapes
    assert found(compared(recorded)) == [("update", True, True)]
    recorded[0].shapes[STEM] = (3, 4)
    with pytest.raises(NoVerdict, match="may compress"):
        compared(recorded)


def test_weights_that_are_averaged_only_after_the_step_are_not_taken_for_it():
    recorded = unreduced()
    change_last_update(recorded[1:], otherwise)
    with pytest.raises(NoVerdict, match="no gradient in common"):
        compared(recorded)


@pytest.mark.parametrize(("factor", "expected"), [(1.2, []), (3, [("update", True, True)])])
def test_a_coarse_tolerance_leaves_out_only_an_update_that_is_within_it(factor, expected):
    recorded = change_last_update(unreduced(), lambda update: factor * update, [HEAD])
    for trace in recorded:
        trace.epsilons[HEAD] = 0.25
    assert found(compared(recorded)) == expected


def local_sgd(averaged=(STEM, HEAD)):
    """The ranks differ at step 1, and have met at step 2. Only an average differs from what rank 0 alone reaches."""
    traces = unreduced()
    for trace, factor in zip(traces, (0.9, 1.1), strict=True):
        trace.steps[1].weights = {name: each * factor for name, each in trace.steps[1].weights.items()}
        trace.steps[1].stepped = {HEAD: trace.steps[2].weights[HEAD] * factor}
        trace.steps[2].weights |= {name: trace.steps[2].weights[name] * 1.05 for name in averaged}
    return traces


def test_local_sgd_is_compared_on_one_batch():
    result = compared(local_sgd())
    assert (result.compared, found(result)) == (6, [])
    assert [each.what for each in result.skipped[-2:]] == [
        "ranks on different batches",
        "the schedule of the learning rate",
    ]
    wrong = compared(local_sgd(), change=lambda traces: change_last_update(traces, otherwise))
    assert found(wrong) == [("update", True, True)]


def test_a_broadcast_that_the_recording_does_not_show_is_no_average():
    recorded = local_sgd(averaged=[HEAD])
    assert is_local_sgd(recorded)
    with pytest.raises(NoVerdict, match=f"all get rank 0's {STEM},"):
        compared(recorded)


@pytest.mark.parametrize("fault", ["broadcast", "reset", "never meet", "start apart"])
def test_ranks_that_are_not_combined_are_no_local_sgd(fault):
    first, second = traces = local_sgd()
    match fault:
        case "broadcast":
            first.steps[1].stepped = {HEAD: first.steps[2].weights[HEAD]}
        case "reset":
            first.steps[2].weights = second.steps[2].weights = first.steps[0].weights
        case "never meet":
            second.steps[2].weights = second.steps[1].weights
        case "start apart":
            second.steps[0].weights = second.steps[1].weights
    assert not is_local_sgd(traces)
    with pytest.raises(NoVerdict):
        compared(traces)
