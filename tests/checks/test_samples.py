"""Built journals: which samples, ids and random numbers reach which rank."""

import pytest

from rig.store import events as e
from rig.store import samples
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import TABLE, ddp, single

OVERLAP = "data.overlapping-shards"


def loaded(run, by_rank, number=1, step=0, ended=True, values=str, **fields):
    for rank, indices in enumerate(by_rank):
        own = {key: value[rank] if isinstance(value, tuple) else value for key, value in fields.items()}
        begun = e.Pass(**{"number": number, "trains": True, "dataset": 1, "view": 1, "size": 32, **own})
        parts = [list(indices[at : at + 4]) for at in range(0, len(indices), 4)]
        batches = [
            e.Loaded(number=number, size=4, indices=each * bool(begun.size), fingerprints=[*map(values, each)])
            for each in parts
        ]
        run.add(begun, *batches, *[e.PassEnded(number=number, samples=len(indices))] * ended, rank=rank, step=step)
    return run


def halves(size=32):
    return [range(rank, size, 2) for rank in (0, 1)]


@pair(Found(OVERLAP, None, 0, [0, 1], severity="error"))
def test_only_the_last_batch_may_repeat_another_ranks_samples(faulty):
    second = [0, *range(1, 30, 2)] if faulty else [*range(1, 30, 2), 0]
    return loaded(ddp(), [range(0, 31, 2), second], size=31, sharded=True)


@pair(Found(OVERLAP, remedy="Without a DistributedSampler"))
def test_sampling_with_replacement_may_overlap(faulty):
    return loaded(ddp(), [range(16), range(15, -1, -1)], ended=False, replacement=not faulty)


@pair(Found(OVERLAP, remedy="Without a DistributedSampler", says="same values"))
def test_streams_overlap_only_if_their_values_tell_samples_apart(faulty):
    values = str if faulty else lambda index: str(index % 3)
    return loaded(ddp(), [range(16), range(15, -1, -1)], size=None, values=values)


def test_equal_indices_into_each_ranks_own_data_are_no_overlap():
    run = loaded(ddp(), [range(32), range(31, -1, -1)])
    for batch in run.find(e.Loaded, rank=1):
        batch.fingerprints = [f"own {each}" for each in batch.fingerprints]
    expect(run.judge())


@pair(Found("data.samples-left-out", None, 0, [0, 1], severity="error", says="50%"))
def test_an_epoch_that_was_cut_short_may_leave_samples_out(faulty):
    return loaded(ddp(), halves(16), sharded=True, ended=faulty)


def test_a_sampler_that_leaves_out_fewer_is_mentioned():
    report = loaded(ddp(), halves(24)).judge()
    expect(report)
    assert "25% of the samples" in skipped(report, "data")


@pytest.mark.parametrize("size", [1, 1024, 1025, 10**6 + 3])
def test_followed_samples_are_the_same_however_they_are_chosen_and_come_from_every_shard(size):
    chosen = samples.all_followed(size)
    assert chosen.tolist() == samples.followed(range(size), size).tolist()
    assert size // 2050 < len(chosen) <= 1024
    assert size == 1 or 0.4 < (chosen % 2).mean() < 0.6


@pair(Found("data.datasets-differ", None, 0, [1], severity="error", says="30 on rank 1"))
def test_a_sharded_dataset_has_another_length(faulty):
    return loaded(ddp(), halves(30), size=(32, 30), sharded=faulty, ended=False)


@pair(Found("data.trained-on-held-out", None, 0, [0]))
def test_an_evaluation_may_use_a_part_of_the_training_set(faulty):
    held_out = list(range(12, 20) if faulty else range(8))
    run = loaded(single(), [range(16)], pool=list(range(16)))
    return loaded(run, [held_out], 2, step=3, trains=False, view=2, pool=held_out)


@pytest.mark.parametrize("distinct", [True, False])
def test_an_evaluation_counts_only_if_its_samples_could_be_compared(distinct):
    run = loaded(ddp(), halves(), sharded=True)
    before = run.judge().checks["data"].compared
    values = (lambda index: f"other {index}") if distinct else (lambda _: "same")
    report = loaded(run, [range(8)], 2, step=3, values=values, trains=False, dataset=2, view=2).judge()
    assert report.checks["data"].compared == before + distinct
    assert ("evaluation samples" in skipped(report, "data")) != distinct


@pair(Found("data.ids-differ", TABLE, 0, [1], says="2 of 3"))
def test_a_vocabulary_differs(faulty):
    run = ddp().change(e.TensorInfo, TABLE, table=True)
    for rank, ids in enumerate([(0, 1, 2), (0, 2, 1) if faulty else (0, 1, 2)]):
        run.add(e.Vocabulary(name="words", rows=3, ids=dict(zip("abc", ids, strict=True)), by_text=True), rank=rank)
    return run


@pair(Found("data.ids-differ", None, 0, [1], says="`batch`"), otherwise=[Found("data.datasets-differ")])
def test_other_ids_are_a_renumbering_only_if_they_are_consistent(faulty):
    run = loaded(ddp(), halves(), sharded=True)
    for rank in (0, 1):
        ids = [
            [(row + column + rank * (1 if faulty else row * column + 1)) % 7 for column in range(9)] for row in range(8)
        ]
        field = e.SampleField(fingerprints=[f"{rank} {each}" for each in ids], ids=ids)
        run.add(e.Probed(size=32, fields={"batch": field}), rank=rank, step=3)
    return run


@pair(Found("data.fields-share-rows", TABLE, says="Columns 1 and 2"))
def test_the_ranges_of_two_fields_meet(faulty):
    return single().add(e.LookedUp(name=TABLE, lowest=[0, 2, 6 - faulty], highest=[1, 5, 9]), step=range(3))


@pair(Found("data.ids-rounded", TABLE, 0))
def test_the_ids_of_one_lookup_may_be_evenly_spaced(faulty):
    run = single().add(e.LookedUp(name=TABLE, residue=0), step=range(3))
    return run.change(e.LookedUp, step=2, residue=0 if faulty else 1)


@pytest.mark.parametrize("stalls", [False, True])
def test_a_skipped_batch_is_reported_if_the_job_hangs(stalls):
    run = loaded(ddp(), [[0], [1]], sharded=True, ended=False)
    for rank, step in [(0, 1), (1, 1), (1, 1), (0, 2), (1, 2)]:
        run.add(
            e.Loaded(number=1, size=1, fingerprints=[str(len(run.journals[rank]) + rank / 2)]), rank=rank, step=step
        )
    if stalls:
        run.cut(step=3).end(-9, "stall")
    found = [(each.code, each.step, each.ranks) for each in run.judge().findings]
    assert found[:1] == [("step.skipped", 1, [1])] * stalls


@pair(Found("data.same-noise", None, 0, [0, 1], says="input 1"))
def test_an_input_is_noise_only_if_it_has_a_row_for_each_sample(faulty):
    run = ddp()
    for fed in run.find(e.Fed):
        fed.parts, fed.lengths = [fed.inputs, f"noise {fed.step}"], [8, 8 if faulty else 5]
        fed.generators = f"state {fed.step}"
    return run


@pair(Found("data.repeated-noise", None, 1, [0], says="step 0"))
def test_a_generator_that_nothing_draws_from_keeps_its_state(faulty):
    return single().change(e.Fed, generators="seeded", random=faulty)
