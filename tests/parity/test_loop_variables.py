"""Batches that a script builds itself: what one process gets, and which results count."""

import pytest
import torch

from rig.parity.attempts import against_one_process
from rig.parity.steps import NoVerdict
from rig.replay.script.loop_variables import LoopVariables
from tests.parity.built import SAMPLES, by_own_count, edit, mean, multiply, pairing, run, scaled
from tests.parity.test_recording import new_feed


@pytest.fixture
def play(monkeypatch):
    def play(script, ranks, source=(), **spec):
        results, traces = [], []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            feed = new_feed(source, variables=True, **spec)
            results.append(script(rank, LoopVariables(feed).at_forward))
            traces.append(feed.trace)
        return results, traces

    return play


def loop(rank, model):
    data, seen = torch.arange(64).view(2, 2, 4, 4), []
    for step in range(2):
        batch = {"ids": data[step, rank]}
        labels, mask, decay = batch["ids"].flatten(), torch.ones(4), torch.full((3,), step)
        model(inputs := batch["ids"][:, :-1])
        assert torch.equal(data.flatten(), torch.arange(64))
        assert (len(mask), len(decay)) == (len(inputs), 3)
        assert torch.equal(labels.view(-1, 4), batch["ids"])
        assert torch.equal(inputs, batch["ids"][:, :-1])
        seen.append(labels.tolist())
    return seen


def test_one_process_gets_the_ranks_inputs_and_labels_and_keeps_its_other_tensors(play):
    _, recorded = play(loop, 2)
    (seen,), (trace,) = play(loop, 1, recorded)
    assert (seen, trace.oversize) == ([list(range(32)), list(range(32, 64))], True)
    assert play(loop, 1, recorded, repeated=True)[0] == [[list(range(32))] * 2]


def test_flattened_labels_follow_their_samples_into_other_batches(play):
    own, recorded = play(loop, 2)
    (first, second), _ = play(loop, 2, recorded, grouping="shuffled")
    assert first[0] != own[0][0]
    assert sorted(first[0] + second[0]) == list(range(32))
    assert play(loop, 2, recorded, grouping="mirrored")[0] == [own[0]] * 2


def test_inputs_with_other_padding_are_refused(play):
    def script(rank, model):
        model(torch.ones(2, 3 + rank))

    with pytest.raises(RuntimeError, match="cannot concatenate"):
        play(script, 1, play(script, 2)[1])


def compared(loss=mean, change=lambda replay, traces: None, first=None):
    """Until the variables are recorded, one process has other samples."""
    recordings = []

    def record(places, variables):
        recordings.append(traces := run(2, loss, fed=False))
        for each in traces:
            each.variables = [{}] * variables
        change(None, traces)
        return traces

    def replay(replay, purpose):
        options = {"grouping": replay.grouping, "perturbation": replay.perturbation, "seed": 100 * len(recordings)}
        traces = run(1 if replay.one_process else 2, loss, fed=False, **options)
        traces[0].oversize = replay.one_process and replay.grouping == "same"
        if replay.repeated:
            traces[0].steps = [traces[0].steps[0]] + [run(1, loss, **options)[0].steps[0] for _ in range(2)]
        change(replay, traces)
        return traces

    return against_one_process(first or run(2, loss, fed=False), replay, record)


def test_a_match_passes_and_says_what_it_leaves_out():
    result = compared()
    assert (result.compared, result.mismatches) == (6, [])
    assert [each.what for each in result.skipped] == ["the code that builds a batch"]


@pytest.mark.parametrize(("loss", "kind"), [(by_own_count, "weighted"), (scaled(lambda out, ranks: ranks), "scaled")])
def test_a_wrong_gradient_is_an_error(loss, kind):
    assert [(each.kind, each.certain) for each in compared(loss).mismatches] == [(kind, True)]


@pytest.mark.parametrize("loss", [pairing, scaled(lambda out, ranks: len(out) / (SAMPLES / 2))])
def test_a_mismatch_that_only_the_concatenated_batch_has_gives_no_verdict(loss):
    with pytest.raises(NoVerdict, match="not for certain on one rank's batch"):
        compared(loss)


def test_a_mismatch_gives_no_verdict_if_the_loss_uses_more_than_was_replaced():
    with pytest.raises(NoVerdict, match="something else that changes"):
        compared(by_own_count, lambda replay, traces: replay and replay.repeated and multiply(traces, 1.01, step=2))


@pytest.mark.parametrize("steps", [[2], [0, 1, 2]])
def test_steps_that_depend_on_a_ranks_own_state_are_withdrawn(steps):
    def dummy_batch(replay, traces):
        for step in steps if len(traces) > 1 else ():
            edit(multiply(traces, 0.7, step=step)[1:], lambda s: setattr(s.micro_batches[0], "loss", 0.0), step=step)

    if len(steps) == 1:
        result = compared(change=dummy_batch)
        assert (result.mismatches, result.skipped[0].what) == ([], "step 2")
    else:
        with pytest.raises(NoVerdict, match="differs by rank"):
            compared(change=dummy_batch)


def test_ranks_that_share_samples_do_not_pass():
    recorded = run(2, fed=False)
    for ours, theirs in zip(recorded[0].steps[1:], recorded[1].steps, strict=False):
        ours.micro_batches[0].inputs = theirs.micro_batches[0].inputs
    with pytest.raises(NoVerdict, match="more than one rank"):
        compared(first=recorded)
