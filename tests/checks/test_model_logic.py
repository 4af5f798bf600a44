"""Built journals: faults that one process has too, in the use of ids, rows, loss terms and dropout."""

import pytest

from rig.store import events as e
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import TABLE, WEIGHT, ddp, single


def sliced(columns, other=WEIGHT):
    return single().add(e.LookedUp(name=other, columns=(0, 1, 4)), e.LookedUp(name=TABLE, columns=columns))


@pair(Found("data.columns-overlap", TABLE, 0, says="3:6"))
def test_two_slices_of_ids_share_a_column(faulty):
    return sliced((0, 4 - faulty, 6))


@pytest.mark.parametrize(
    ("columns", "other"), [((0, 1, 4), WEIGHT), ((0, 2, 4), WEIGHT), ((1, 3, 6), WEIGHT), ((0, 2, 5), TABLE)]
)
def test_slices_may_be_equal_or_nested_or_of_other_matrices_or_of_one_vocabulary(columns, other):
    expect(sliced(columns, other).judge())


@pair(Found("data.unlinked-table", "graph", 0))
def test_another_rank_may_have_the_second_tables_edges(faulty):
    run = ddp().add(e.Linked(name="graph", tables={"users": 30, "items": 20}, last=29))
    return run.add(e.Linked(name="graph", tables={"users": 30, "items": 20}, last=29 if faulty else 41), rank=1)


@pair(Found("data.unlinked-table", "graph", 0))
def test_the_last_items_may_have_no_edge(faulty):
    return single().add(e.Linked(name="graph", tables={"users": 20, "items": 90}, last=89 if faulty else 80))


@pair(Found("step.idle-rows", TABLE, 0, says="2 in none"))
def test_rows_are_idle_unless_others_are_rare(faulty):
    return single().add(e.FreeRows(name=TABLE, free=4, steady=1 + faulty, idle=2, first=8), step=range(1, 4))


@pair(Found("gradient.unattached", WEIGHT, 0))
def test_a_term_may_be_left_out_of_the_first_steps(faulty):
    return single().add(e.Unattached(name=WEIGHT, function="Attach"), step=range(2 + faulty))


@pair(Found("gradient.dropped", TABLE, 0, remedy="If it is made sparse"))
def test_a_sparse_gradient_may_keep_only_the_largest_rows(faulty):
    return single().add(e.Sparsified(name=TABLE, rows=9, left_out=4, empty=2 * faulty))


def test_rows_that_are_left_out_on_purpose_are_mentioned():
    report = single().add(e.Sparsified(name=TABLE, rows=9, left_out=4, empty=0)).judge()
    assert f"some rows of the gradient of {TABLE}" in skipped(report, "gradient")


@pair(Found("step.dropout-in-eval", None, 0))
def test_monte_carlo_dropout_repeats_its_input(faulty):
    return single().add(*[e.EvalDropout(inputs=str(call * faulty)) for call in range(3)])


def spike(rank, peak, step=3):
    run = ddp(steps=step + 3, script=True, parity=False).change(e.Loss, rank=rank, step=step, value=2000.0)
    return run.change(e.Gradient, step=step, peak=peak)


@pair(Found("data.loss-spike", None, 3, [1], says="100 x"))
def test_a_spike_may_be_clipped(faulty):
    return spike(1, 50.0 if faulty else 0.5)


def test_a_spike_is_found_among_steps_that_only_repeat():
    expect(spike(1, 50.0, step=150).judge(), Found("data.loss-spike", None, 150, [1]))


def test_a_loss_may_rise_on_all_ranks():
    expect(spike(None, 50.0).judge())


@pair(Found("placement.uninitialised", WEIGHT, severity="error"), otherwise=[Found("placement.uninitialised", WEIGHT)])
def test_empty_memory_is_an_error_if_it_is_used(faulty):
    return single().add(e.Uninitialised(name=WEIGHT, used=faulty))
