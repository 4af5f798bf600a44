"""The placement family on built journals. Its codes that explain an exception are in test_crashes.py."""

from rig.store.events import BeforeUpdate, Buffers, Connected, Inspected, LostUpdate, Reduced, Replicated, TensorInfo
from tests.checks.pairs import Found, pair
from tests.checks.stored import BIAS, TABLE, ddp, dp, single


@pair(Found("placement.needs-gloo", TABLE, None, [0, 1]))
def test_the_rig_chose_gloo_for_a_sparse_table(faulty):
    return ddp().change(Connected, forced_by=(TABLE,) if faulty else ())


@pair(Found("placement.wrong-device", BIAS, 0, [1], severity="warning"))
def test_a_parameter_is_on_another_ranks_device(faulty):
    return ddp().change(TensorInfo, BIAS, rank=1 if faulty else 0, device="cuda:0")


@pair(Found("placement.wrong-device", "mask", 0, [0], severity="warning"))
def test_a_buffer_must_be_on_the_device_and_an_unused_attribute_need_not(faulty):
    return single().add_tensor("mask", "buffer" if faulty else "attribute", device="cpu")


@pair(Found("placement.wrong-device", "average", severity="warning"))
def test_a_second_model_may_stay_on_the_cpu(faulty):
    return single().add_tensor("average", "parameter", device="cpu", model=int(not faulty))


@pair(Found("placement.sparse-parameter", "adj", 0, [0], severity="warning"))
def test_a_sparse_parameter_stayed_on_the_cpu(faulty):
    return single().add_tensor("adj", "parameter", layout="CSR", device="cpu" if faulty else "cuda:0")


@pair(Found("placement.optimizer-state", TABLE, 1, [0], severity="warning", says="exp_avg"))
def test_optimizer_state_is_on_another_device(faulty):
    return single().change(BeforeUpdate, TABLE, step=1, misplaced_state={"exp_avg": "cpu"} if faulty else {})


def with_operand(run, odd_rank):
    run.add_tensor("adj", "attribute", layout="COO").change(Inspected, operands={"adj": "same"})
    return run.change(Inspected, rank=odd_rank, operands={"adj": "other"})


@pair(Found("placement.operands-differ", "adj", 0, [2]))
def test_a_sparse_operand_differs_on_one_rank(faulty):
    return with_operand(ddp(ranks=3), 2 if faulty else None)


@pair(Found("placement.operands-differ", "adj", 0, [1]))
def test_an_operand_in_rank_local_may_differ(faulty):
    return with_operand(ddp(rank_local=["table.*" if faulty else "adj"]), 1)


@pair(Found("placement.operands-differ", "adj", 0, [1]))
def test_an_operand_whose_shape_differs_is_a_partition(faulty):
    return with_operand(ddp(), 1).change(TensorInfo, "adj", rank=1, shape=(4, 4) if faulty else (5, 5))


@pair(Found("placement.operands-differ", "projection", 1, [1]))
def test_a_dense_attribute_is_an_operand_only_if_it_stays_constant(faulty):
    run = ddp().add_tensor("projection", "attribute").change(Inspected, step=[0, 1], constants={"projection": "same"})
    run.change(Inspected, rank=1, step=0, constants={"projection": "other"})
    return run.change(Inspected, rank=1, step=1, constants={"projection": "other" if faulty else "changed"})


def with_buffer(run, odd_rank):
    run.add_tensor("seen", "buffer").add(Buffers(fingerprints={"seen": "same"}), step=None, after=Reduced)
    return run.change(Buffers, rank=odd_rank, step=2, fingerprints={"seen": "other"})


@pair(Found("placement.update-lost", "seen", 2, [1]))
def test_ddp_overwrites_a_buffer_that_changed_on_one_rank(faulty):
    return with_buffer(ddp(), 1 if faulty else None)


@pair(Found("placement.update-lost", "seen", 2, [1, 2]))
def test_rank_0s_buffer_is_the_one_that_is_kept_unless_it_is_rank_local(faulty):
    return with_buffer(ddp(ranks=3, rank_local=[] if faulty else ["seen"]), 0)


def losing(name, how):
    return dp(replicas=3).change(Replicated, step=1, lost=[LostUpdate(name=name, how=how, replicas=[1, 2])])


@pair(
    Found("placement.update-lost", "mean", 1, [1, 2], severity="error"),
    otherwise=[Found("placement.update-lost", "mean", 1, [1, 2])],
)
def test_replicas_lose_an_assignment_to_a_buffer(faulty):
    return losing("mean", "buffer assigned" if faulty else "in place").add_tensor("mean", "buffer")


@pair(Found("placement.update-lost", TABLE, 1, remedy="With max_norm"))
def test_replicas_lose_what_max_norm_rescaled(faulty):
    return (losing(TABLE, "in place") if faulty else dp()).change(TensorInfo, TABLE, max_norm=True)


@pair(Found("placement.unsplit-input", None, 0, [0], severity="error"))
def test_every_replica_gets_the_whole_input(faulty):
    return dp().change(Replicated, unsplit=faulty)
