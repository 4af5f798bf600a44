"""Each kind of mismatch with its near miss, and each reason for which a step is not compared."""

import msgspec
import numpy as np
import pytest

from rig.parity.steps import compare
from rig.store.report import ModuleErrors
from tests.parity.built import HEAD, STEM, by_own_count, edit, mean, multiply, pairing, run, scaled

ZERO, NAN = np.zeros(5), np.full(5, np.nan)


def only(result):
    (mismatch,) = result.mismatches
    return mismatch


def assert_match(result, steps=3):
    assert (result.steps, result.failed_steps, result.mismatches, result.doubted) == (steps, [], [], [])


def skipped(result):
    return [each.what for each in result.skipped]


def set_gradient(traces, name, value, step=None):
    return edit(traces, lambda each: each.gradients.update({name: value}), step=step)


def clipped(traces):
    def clip(step):
        norm = np.hypot(*(each[-1] for each in step.gradients.values()))
        step.unclipped, step.gradients = step.gradients, {name: each / norm for name, each in step.gradients.items()}

    return edit(traces, clip)


@pytest.mark.parametrize(("ranks", "micro"), [(2, 1), (4, 1), (2, 2)])
def test_a_healthy_run_matches(ranks, micro):
    result = compare(run(ranks, micro=micro), run(1))
    assert_match(result)
    assert (result.compared, result.skipped) == (6, [])
    assert [each.name for each in result.modules] == ["stem", "head", ""]
    head = result.modules[1]
    assert all(each.error < each.threshold for each in (head.output, head.output_gradient, head.parameter_gradients))


@pytest.mark.parametrize("factor", [2, 0.5, 1.0002, -1, 0])
def test_one_factor(factor):
    result = compare(run(2, scaled(lambda *_: factor)), run(1))
    mismatch = only(result)
    assert (mismatch.kind, mismatch.certain, mismatch.module, mismatch.tensor) == ("scaled", True, "head", HEAD)
    assert (result.failed_steps, mismatch.step, mismatch.where) == ([0, 1, 2], 0, "train.py:9")
    assert mismatch.factors == pytest.approx((factor, factor))


def test_rounding_is_no_factor():
    assert_match(compare(run(2, scaled(lambda *_: 1 + 1e-6)), run(1)))


def test_a_difference_that_the_projections_miss_shows_in_the_norm():
    got, want = set_gradient(run(2), HEAD, np.array([0, 0, 0, 0, 2.0])), set_gradient(run(1), HEAD, np.eye(5)[4])
    assert (only(compare(got, want)).tensor, only(compare(got, want)).error) == (HEAD, 1)


def test_a_factor_for_each_batch():
    mismatch = only(compare(run(2, by_own_count), run(1, by_own_count)))
    assert (mismatch.kind, mismatch.certain, mismatch.module) == ("weighted", True, "head")
    assert mismatch.factors[0] < 1 < mismatch.factors[1]


def test_the_first_wrong_output_is_named():
    def centred(hidden):
        return hidden - hidden.mean(0)

    mismatch = only(compare(run(2, hidden=centred), run(1, hidden=centred)))
    assert (mismatch.kind, mismatch.certain, mismatch.module, mismatch.tensor) == ("activation", True, "stem", STEM)
    assert_match(compare(run(2, hidden=np.tanh), run(1, hidden=np.tanh)))


@pytest.mark.parametrize(("hidden", "module"), [(lambda hidden: hidden - hidden.mean(0), "scale"), (None, "head")])
def test_a_module_without_a_gradient_is_named_if_the_next_output_is_wrong(hidden, module):
    def add_frozen(step):
        inputs = step.micro_batches[0].inputs["0"]
        step.micro_batches[0].frozen = {("flatten", 1, 0): inputs, ("scale", 1, 0): inputs / inputs.std()}

    result = compare(*(edit(run(ranks, by_own_count, hidden=hidden), add_frozen) for ranks in (2, 1)))
    assert [each.name for each in result.modules if each.first_wrong] == [only(result).module] == [module]


def test_an_equal_loss_with_another_gradient_is_certain():
    def losing_a_column(out, ranks):
        return mean(out, ranks)[0], mean(out, ranks)[1] * [1, 1 / ranks]

    mismatch = only(compare(run(2, losing_a_column), run(1, losing_a_column)))
    assert (mismatch.kind, mismatch.certain, mismatch.module) == ("same-loss", True, "head")


def test_a_loss_that_pairs_samples_may_be_intended():
    mismatch = only(compare(run(2, pairing), run(1, pairing)))
    assert (mismatch.kind, mismatch.certain, mismatch.module) == ("objective", False, "head")


def test_without_activations_the_cause_is_unknown():
    def forget(step):
        step.micro_batches[0].outputs = step.micro_batches[0].gradients = {}

    mismatch = only(compare(edit(run(2, pairing), forget), edit(run(1, pairing), forget)))
    assert (mismatch.kind, mismatch.certain) == ("unlocated", False)
    assert_match(compare(edit(run(2), forget), edit(run(1), forget)))


def test_only_a_parameter_differs():
    mismatch = only(compare(multiply(run(2), np.array([1, 2, 1, 2, 1]), [STEM], step=1), run(1)))
    assert (mismatch.kind, mismatch.certain, mismatch.module, mismatch.step) == ("parameters", True, "stem", 1)


def test_clipping_does_not_hide_a_factor():
    mismatch = only(compare(clipped(run(2, scaled(lambda *_: 2))), clipped(run(1))))
    assert (mismatch.kind, mismatch.factors) == ("scaled", pytest.approx((2, 2)))


def test_a_difference_after_clipping():
    mismatch = only(compare(multiply(clipped(run(2)), 0.5), clipped(run(1))))
    assert (mismatch.kind, mismatch.certain, mismatch.factors) == ("clipping", True, pytest.approx((0.5, 0.5)))
    assert_match(compare(clipped(run(2)), clipped(run(1))))


def test_clipping_is_not_blamed_for_a_parameter_that_is_not_clipped():
    def clip_head(step):
        step.unclipped = {HEAD: step.gradients[HEAD]}

    mismatch = only(compare(multiply(edit(run(2), clip_head), 2, [STEM]), edit(run(1), clip_head)))
    assert (mismatch.kind, mismatch.module, mismatch.factors) == ("scaled", "stem", pytest.approx((2, 2)))


def doubted(traces, *steps):
    for step in steps:
        edit(multiply(traces, 2, [STEM], step=step), lambda each: each.doubts.append("a random draw"), step=step)
    return traces


@pytest.mark.parametrize(("steps", "reason"), [((1, 3), None), ((1, 2), None), ((4,), None), ((3, 4), "a random draw")])
def test_a_doubted_difference_that_lasts_to_the_end_gives_no_verdict(steps, reason):
    assert compare(doubted(run(2, steps=5), *steps), run(1, steps=5)).no_verdict == reason


def test_a_parameter_that_is_trained_only_in_doubted_steps_gives_no_verdict():
    got, want = doubted(run(2), 1), run(1)
    for step in (0, 2):
        edit([*got, *want], lambda each: each.gradients.pop(STEM), step=step)
    assert compare(got, want).no_verdict == "a random draw"


def test_a_step_without_inputs_has_the_samples_of_the_step_before():
    got, want = multiply(run(2), 2, step=1), run(1)
    edit([*got, *want], lambda each: each.micro_batches[0].inputs.clear(), step=1)
    assert compare(got, want).failed_steps == [1]


def with_last_update(factor, ranks=2):
    traces = run(ranks)
    for each in traces:
        before = each.steps[-1].weights[HEAD]
        each.last_weights[HEAD][:-1] = (before + factor * (each.last_weights[HEAD] - before))[:-1]
    return traces


def test_the_update_differs():
    mismatch = only(compare(with_last_update(2), run(1)))
    assert (mismatch.kind, mismatch.certain, mismatch.step, mismatch.tensor) == ("update", True, 2, HEAD)
    assert mismatch.factors == pytest.approx((2, 2))
    assert_match(compare(with_last_update(1 + 1e-6), run(1)))


def test_an_update_that_is_finite_in_only_one_run_is_no_match():
    result = compare(run(2), with_last_update(np.nan, 1))
    assert (result.steps, skipped(result)) == (2, ["step 2"])


def test_an_update_that_was_not_read_is_reported():
    want = run(1)
    want[0].last_weights = {}
    assert skipped(compare(run(2), want)) == ["the update of step 2"]


@pytest.mark.parametrize(("ours", "theirs", "factors"), [(ZERO, None, None), (None, ZERO, (0, 0))])
def test_none_against_zero(ours, theirs, factors):
    result = compare(set_gradient(run(2), HEAD, ours), set_gradient(run(1), HEAD, theirs))
    assert (result.failed_steps, result.compared) == ([], 3)
    assert (only(result).kind, only(result).certain, only(result).factors) == ("none", False, factors)


@pytest.mark.parametrize("both", [ZERO, None])
def test_none_or_zero_in_both_runs(both):
    assert_match(compare(set_gradient(run(2), HEAD, both), set_gradient(run(1), HEAD, both)))


def test_zeros_that_change_no_weight_are_as_good_as_none():
    got, want = set_gradient(run(2, steps=1), HEAD, ZERO), set_gradient(run(1, steps=1), HEAD, None)
    for each in (*got, *want):
        each.last_weights[HEAD] = each.steps[0].weights[HEAD]
    assert_match(compare(got, want), steps=1)


@pytest.mark.parametrize("side", [0, 1])
def test_none_against_a_real_gradient_is_certain(side):
    runs = run(2), run(1)
    set_gradient(runs[side], HEAD, None)
    assert (only(compare(*runs)).certain, only(compare(*runs)).tensor) == (True, HEAD)


def test_a_failed_step_comes_before_an_earlier_none():
    got, want = set_gradient(multiply(run(2), 2, step=1), HEAD, ZERO, 0), set_gradient(run(1), HEAD, None, 0)
    assert [each.kind for each in compare(got, want).mismatches] == ["scaled", "none"]


def other_inputs(step):
    step.micro_batches[0].inputs["0"] = step.micro_batches[0].inputs["0"] + 1


DOUBTS = {
    "a draw was not replayed": lambda got, want: edit(want, lambda s: s.doubts.append("a draw was not replayed")),
    "the ranks differ in local": lambda got, want: edit(got[1:], lambda s: s.weights.update(local=np.ones(5))),
    "the ranks differ in own": lambda got, want: edit(got[:1], lambda s: s.gradients.update(own=np.ones(5))),
    "only one of the runs trains extra": lambda got, want: edit(want, lambda s: s.gradients.update(extra=np.ones(5))),
    "random numbers": lambda got, want: edit(got[1:], lambda s: s.random_states.append("used")),
    "depend on which samples share a batch": lambda got, want: edit(want, other_inputs),
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_a_doubt_withdraws_a_mismatch_and_never_a_match(reason):
    got, want = multiply(run(2), 2, step=1), run(1)
    DOUBTS[reason](got, want)
    result = compare(got, want)
    assert (result.steps, result.compared, result.mismatches, result.failed_steps) == (2, 4, [], [])
    assert [reason in each for each in result.doubted] == [True]
    assert "step 1" in skipped(result)


def test_random_numbers_that_both_runs_share_are_no_doubt():
    got, want = (edit(each, lambda s: s.random_states.append("same")) for each in (multiply(run(2), 2), run(1)))
    assert compare(got, want).failed_steps == [0, 1, 2]


def test_other_samples_without_a_data_loader_ask_for_the_global_batch():
    result = compare(run(2, fed=False), edit(run(1, fed=False, seed=7), lambda s: s.doubts.append("a draw")))
    assert (result.steps, "--parity-args" in result.doubted[0]) == (0, True)
    assert compare(multiply(run(2, fed=False), 2), run(1, fed=False)).failed_steps == [0, 1, 2]


def diverged(traces, names=(STEM, HEAD)):
    for trace in traces:
        trace.last_weights |= {name: 2 * trace.last_weights[name] for name in names}


def renamed(step):
    step.gradients = {f"other.{name}": each for name, each in step.gradients.items()}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda got, want: set_gradient(got, HEAD, NAN), "not finite"),
        (lambda got, want: set_gradient(want, HEAD, NAN), "not finite"),
        (lambda got, want: set_gradient([*got, *want], HEAD, np.full(5, np.inf)), "not finite"),
        (lambda got, want: multiply([*got, *want], 0), "every gradient is zero"),
        (lambda got, want: edit([*got, *want], lambda step: step.gradients.clear()), "every gradient is zero"),
        (lambda got, want: edit(want, renamed), "name their parameters differently"),
        (lambda got, want: diverged(multiply(got[1:], 2)), "no gradient in common"),
    ],
)
def test_nothing_compared_is_never_a_match(change, reason):
    change(got := run(2), want := run(1))
    result = compare(got, want)
    assert (result.steps, result.compared, result.mismatches) == (0, 0, [])
    assert [reason in each for each in result.doubted] == [True] * 3


def test_nan_in_a_tensor_that_is_not_compared_hides_no_mismatch():
    assert compare(multiply(run(2), 2), set_gradient(run(1), "extra", NAN)).steps == 0


def test_nan_on_one_rank_is_no_match_for_that_tensor():
    got = run(2)
    diverged(set_gradient(got[1:], HEAD, NAN), [HEAD])
    result = compare(got, run(1))
    assert (result.compared, skipped(result)) == (3, [f"the update of {HEAD}", HEAD])


@pytest.mark.parametrize("side", [0, 1])
def test_a_parameter_of_only_one_run_is_reported(side):
    runs = run(2), run(1)
    set_gradient(runs[side], "extra", np.ones(5))
    assert skipped(compare(*runs)) == ["extra"]


def test_a_gradient_that_differs_by_rank_is_reported():
    got = run(2)
    diverged(multiply(got[1:], 2, [HEAD]), [HEAD])
    result = compare(got, run(1))
    assert (result.steps, result.compared, skipped(result)) == (3, 3, [f"the update of {HEAD}", HEAD])


@pytest.mark.parametrize("lengths", [(3, 3, 2), (2, 2, 3), (3, 2, 3), (2, 3, 3), (3, 3, 0)])
def test_runs_of_different_lengths_count_only_their_common_steps(lengths):
    first, second, want = lengths
    result = compare([run(2, steps=first)[0], run(2, steps=second)[1]], run(1, steps=want))
    assert_match(result, steps=min(lengths))


def noisy(size):
    return [(run(1), multiply(run(1), 1 + size))]


def test_measured_rounding_widens_the_tolerance_and_is_reported():
    result = compare(multiply(run(2), 1.01), run(1), noisy(0.005))
    assert_match(result)
    assert [each.startswith("differences below") for each in skipped(result)] == [True]
    assert compare(multiply(run(2), 2), run(1), noisy(0.005)).failed_steps == [0, 1, 2]


def test_a_tolerance_that_would_hide_a_factor_of_two_gives_no_match():
    result = compare(multiply(run(2), 0.5), run(1), noisy(0.2))
    assert (result.steps, len(result.doubted)) == (0, 3)


def test_a_perturbed_run_that_overflows_widens_nothing():
    assert compare(multiply(run(2), 2), run(1), noisy(np.inf)).failed_steps == [0, 1, 2]


@pytest.mark.parametrize(("factor", "failed"), [(2, [0, 1, 2]), (1.02, [])])
def test_bfloat16_weights_widen_the_tolerance(factor, failed):
    got = multiply(run(2), factor)
    got[0].epsilons = dict.fromkeys((STEM, HEAD), 2.0**-7)
    assert compare(got, run(1)).failed_steps == failed


def test_infinite_outputs_give_a_table_that_can_be_stored():
    def mask(step):
        step.micro_batches[0].outputs["head", 1, 0][:, 0] = -np.inf

    got, want = edit(run(2), mask), edit(run(1), mask)
    modules = compare(got, want, [(want, want)]).modules
    assert msgspec.json.decode(msgspec.json.encode(modules), type=list[ModuleErrors]) == modules
    assert modules[1].output.error < modules[1].output.threshold
