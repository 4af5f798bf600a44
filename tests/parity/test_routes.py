"""Which extra runs a script gets, and the result that follows from them."""

import pytest

from rig.parity.attempts import against_one_process
from rig.parity.routes import Replay
from rig.parity.steps import NoVerdict
from rig.store.traces import Place
from tests.parity.built import HEAD, SAMPLES, by_own_count, edit, mean, multiply, pairing, run, scaled

ONE = Replay(one_process=True)


class Script:
    """Stands for the extra runs of a script on two ranks. `change(replay, traces)` edits each replay, or raises."""

    def __init__(self, loss=mean, change=None, accumulates=False, fed=True):
        self.loss, self.change, self.accumulates, self.fed = loss, change, accumulates, fed
        self.made = []

    def result(self, recorded=None):
        return against_one_process(recorded or run(2, self.loss, fed=self.fed), self.replay)

    def replay(self, replay, purpose):
        assert replay not in self.made
        self.made.append(replay)
        ranks = 1 if replay.one_process else 2
        micro = 2 // ranks if self.accumulates else 1
        traces = run(ranks, self.loss, micro=micro, grouping=replay.grouping, perturbation=replay.perturbation)
        traces[0].oversize = self.fed and ranks * micro == 1 and replay.grouping != "mirrored"
        if self.change:
            self.change(replay, traces)
        return traces


def kinds(result):
    return [each.kind for each in result.mismatches]


def skipped(result):
    return [each.what for each in result.skipped]


def failing(when):
    def change(replay, traces):
        if when(replay):
            raise NoVerdict("out of memory")

    return change


def test_a_healthy_script_needs_one_replay():
    result = (script := Script()).result()
    assert script.made == [ONE]
    assert (result.world_size, result.steps, result.compared, result.mismatches, result.skipped) == (2, 3, 6, [], [])


def test_a_mismatch_is_reported_after_rounding_and_the_ranks_are_ruled_out():
    script = Script(scaled(lambda out, ranks: ranks))
    assert kinds(script.result()) == ["scaled"]
    assert script.made == [ONE, Replay(one_process=True, perturbation=1), Replay(grouping="mirrored")]


def test_without_a_data_loader_no_replay_regroups_the_samples():
    script = Script(scaled(lambda out, ranks: ranks), fed=False)
    assert kinds(script.result()) == ["scaled"]
    assert {each.grouping for each in script.made} == {"same"}


@pytest.mark.parametrize("flips", [True, False])
def test_a_single_wrong_step_is_rounding_only_if_wider_perturbations_cause_as_much(flips):
    script = Script(change=lambda replay, traces: flips and replay.perturbation < 0 and multiply(traces, 1.001, step=1))
    assert kinds(script.result(multiply(run(2), 1.001, step=1))) == ([] if flips else ["scaled"])
    assert [each.perturbation for each in script.made[:4]] == [0, 1, 16, -16]


def test_a_sum_over_a_constant_is_compared_at_its_own_batch_size():
    result = Script(scaled(lambda out, ranks: len(out) / (SAMPLES / 2))).result()
    assert (kinds(result), result.compared, skipped(result)) == ([], 6, ["the global batch at once"])


def test_a_loss_divided_by_the_world_size_fails_at_that_size_too():
    result = Script(scaled(lambda out, ranks: 1 / ranks)).result()
    assert (kinds(result), result.mismatches[0].factors) == (["scaled"], pytest.approx((0.5, 0.5)))


@pytest.mark.parametrize(("loss", "found"), [(mean, []), (by_own_count, ["weighted"])])
def test_a_mistake_that_one_process_makes_too_shows_in_other_micro_batches(loss, found):
    result = (script := Script(loss, accumulates=True)).result()
    assert (kinds(result), [each.regrouped for each in result.mismatches]) == (found, [True] * len(found))
    assert Replay(one_process=True, grouping="shuffled", ratio=2) in script.made


def with_other_ranks(out, ranks):
    return mean(out + ranks - 1, ranks)


def with_copies(out, ranks):
    loss, gradient = pairing(out, ranks)
    return loss + ranks - 1, gradient


def mean_and_sum(out, ranks):
    loss, gradient = mean(out, ranks)
    return loss + out.sum(), gradient + 1


@pytest.mark.parametrize(
    ("loss", "kind", "certain"),
    [
        (pairing, "objective", False),
        (with_copies, "global-loss", True),
        (with_other_ranks, "global-loss", True),
        (lambda out, ranks: [each * ranks for each in pairing(out, ranks)], "scaled", True),
        (mean_and_sum, "batch-size", False),
    ],
)
def test_another_loss_is_only_a_warning_if_each_rank_is_like_one_process(loss, kind, certain):
    assert [(each.kind, each.certain) for each in Script(loss).result().mismatches] == [(kind, certain)]


def test_a_sum_beside_a_mean_is_an_error_if_the_script_keeps_its_global_batch():
    script = Script(mean_and_sum, lambda replay, traces: setattr(traces[0], "oversize", False))
    assert [(each.kind, each.certain) for each in script.result().mismatches] == [("batch-size", True)]


def test_a_loss_that_pairs_samples_stays_a_warning_if_the_further_runs_fail():
    result = Script(pairing, failing(lambda replay: replay.one_process and replay.grouping == "mirrored")).result()
    assert kinds(result) == ["objective"]


def test_a_failed_regrouping_is_reported():
    result = Script(change=failing(lambda replay: replay.grouping == "shuffled"), accumulates=True).result()
    assert (kinds(result), skipped(result)) == ([], ["the accumulation"])


@pytest.mark.parametrize(
    ("loss", "found"), [(mean, []), (by_own_count, ["weighted"]), (scaled(lambda out, ranks: ranks), ["scaled"])]
)
def test_if_the_global_batch_does_not_fit_the_ranks_are_compared_at_their_size(loss, found):
    result = Script(loss, failing(lambda replay: replay == ONE)).result()
    assert (kinds(result), skipped(result)) == (
        found,
        ["the global batch at once", "the schedule of the learning rate"],
    )


@pytest.mark.parametrize(
    "fails",
    [
        lambda replay: True,
        lambda replay: replay.one_process,
        lambda replay: replay == ONE or replay.grouping == "shuffled",
    ],
    ids=["every replay", "one process", "the global batch and the regrouping"],
)
def test_failed_replays_never_pass(fails):
    with pytest.raises(NoVerdict, match="out of memory"):
        Script(change=failing(fails)).result()


def test_a_mismatch_whose_confirmation_fails_never_passes():
    with pytest.raises(NoVerdict):
        Script(scaled(lambda out, ranks: ranks), failing(lambda replay: replay.perturbation)).result()


def test_ranks_that_differ_on_the_same_batch_give_no_verdict():
    def private(replay, traces):
        edit(traces[1:], lambda step: setattr(step.micro_batches[0], "loss", -1.0))

    with pytest.raises(NoVerdict, match="differs by rank"):
        Script(by_own_count, private).result()


@pytest.mark.parametrize(("doubted", "passes"), [([1], True), ([0, 1], False), ([0, 1, 2], False)])
def test_most_steps_must_be_compared(doubted, passes):
    recorded = run(2)
    for step in doubted:
        edit(multiply(recorded, 2, step=step), lambda each: each.doubts.append("a random draw"), step=step)
    if passes:
        assert skipped(Script().result(recorded)) == ["step 1"]
    else:
        with pytest.raises(NoVerdict, match="a random draw"):
            Script().result(recorded)


@pytest.mark.parametrize(("recorded", "reason"), [(run(1), "runs as one process"), (multiply(run(2), 0), "zero")])
def test_a_recording_that_cannot_be_compared_gets_no_replay(recorded, reason):
    with pytest.raises(NoVerdict, match=reason):
        (script := Script()).result(recorded)
    assert script.made == []


def test_a_script_that_starts_its_ranks_again_is_not_compared_with_itself():
    with pytest.raises(NoVerdict, match="started 2 ranks again"):
        against_one_process(run(2), lambda replay, purpose: run(2, grouping=replay.grouping))


@pytest.mark.parametrize(("loss", "expected"), [(pairing, ("objective", False)), (mean, ("parameters", True))])
def test_a_term_inside_a_model_that_is_sharded_by_hand_may_pair_samples(loss, expected):
    def only_parameters(replay, traces):
        traces[0].places = {HEAD: Place(name=HEAD)}
        for batch in (batch for trace in traces for step in trace.steps for batch in step.micro_batches):
            batch.gradients = {("", 1, 0): 0 * batch.outputs["", 1, 0]}

    only_parameters(None, recorded := run(2, loss))
    if loss is mean:
        edit(recorded, lambda step: step.gradients.update({HEAD: step.gradients[HEAD] * [1, -1, 1, -1, 1]}))
    assert [(each.kind, each.certain) for each in Script(loss, only_parameters).result(recorded).mismatches] == [
        expected
    ]


def test_a_loss_that_differs_by_rounding_in_16_bits_is_no_such_term():
    def in_half(replay, traces):
        traces[0].places, traces[0].epsilons = {HEAD: Place(name=HEAD)}, {HEAD: 2.0**-10}
        for batch in (batch for trace in traces for step in trace.steps for batch in step.micro_batches):
            batch.gradients = {("", 1, 0): 0 * batch.outputs["", 1, 0]}
            batch.loss *= 1.0005 if replay is None else 1

    in_half(None, recorded := run(2))
    edit(recorded, lambda step: step.gradients.update({HEAD: step.gradients[HEAD] * [1, -1, 1, -1, 1]}))
    (mismatch,) = Script(mean, in_half).result(recorded).mismatches
    assert (mismatch.kind, mismatch.certain) == ("parameters", True)
