"""Exceptions on built journals. An explanation needs torch's message and a tensor or an event that confirms it.

Most near misses keep the message and lack the confirmation, so the crash stays unexplained.
"""

import pytest

from rig.store.events import (
    BeforeUpdate,
    Gradient,
    InvalidSparse,
    OutOfRange,
    Resized,
    Split,
    TensorInfo,
    Updating,
    Wrapping,
)
from tests.checks.pairs import Found, expect, pair
from tests.checks.stored import BIAS, TABLE, WEIGHT, ddp, dp, single, tensor

BACKWARD = ["Tensor.backward", "_engine_run_backward"]
TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices, cuda:1 and cuda:0!"
UNFINISHED = "Expected to have finished reduction in the prior iteration before starting a new one."
DEVICE_ASSERT = "CUDA error: device-side assert triggered"
REPLICA_1 = {"replica": 1, "device": "cuda:1"}
WRAPPING = {"step": 0, "after": Wrapping}


def explains(*roots, otherwise=(Found("run.crash"),)):  # noqa: B008
    return pair(*roots, leads_to=["run.raised"], otherwise=otherwise)


@explains(
    Found("placement.unregistered-tensor", "adj", 1, [1], says="cuda:0"),
    otherwise=[Found("placement.wrong-device", "adj", 1, [1])],
)
def test_a_plain_attribute_stays_on_the_first_gpu(faulty):
    run = dp().add_tensor("adj", "attribute" if faulty else "buffer", layout="COO")
    return run.crash(TWO_DEVICES, on_line=["adj"], **REPLICA_1)


@explains(
    Found("placement.unregistered-tensor", "layers[0].weight", remedy="If it is trained"),
    otherwise=[Found("placement.wrong-device")],
)
def test_a_stray_tensor_off_the_failing_line_counts_if_the_message_names_its_device(faulty):
    run = dp().add_tensor("layers[0].weight", "attribute", trainable=True, device="cuda:0" if faulty else "cpu")
    return run.crash(TWO_DEVICES, in_reach=["layers[0].weight"], **REPLICA_1)


@explains(Found("placement.unregistered-tensor", "adj", 1, [0], says="float64"))
def test_a_plain_attribute_is_not_cast(faulty):
    run = single().add_tensor("adj", "attribute", dtype="float64" if faulty else "float32")
    return run.crash("expected scalar type Float but found Double", on_line=["adj"])


@explains(Found("placement.wrong-device", "shift", 1, [1]))
def test_forward_makes_a_tensor_on_a_fixed_device(faulty):
    return ddp().crash(TWO_DEVICES if faulty else "CUDA out of memory", rank=1, on_line=[tensor("shift")])


@explains(Found("placement.wrong-device", "shift"), otherwise=[Found("placement.wrong-device", None)])
def test_a_scalar_on_the_cpu_is_not_blamed(faulty):
    return single().crash(TWO_DEVICES, on_line=[tensor("shift", shape=(4,) if faulty else (), device="cpu")])


@explains(Found("placement.optimizer-state", TABLE, 1, [0]), otherwise=[Found("placement.wrong-device")])
def test_the_optimizer_fails_on_state_on_another_device(faulty):
    run = single().change(BeforeUpdate, TABLE, step=1, misplaced_state={"sum": "cpu"} if faulty else {})
    return run.crash(TWO_DEVICES, after=Updating)


@explains(Found("placement.split-operand", "adj", 1, [0], says="6, 6"))
def test_data_parallel_cuts_the_contracted_dimension(faulty):
    split = Split(shape=(12, 2), dim=0, sizes=[6, 6])
    message = f"addmm: Argument #3 (dense): Expected dim 0 size 12, got {6 if faulty else 5}"
    run = dp().add_tensor("adj", "buffer", layout="COO", shape=(12, 12))
    return run.crash(message, on_line=["adj"], splits=[split], replica=0, device="cuda:0")


@explains(Found("placement.split-operand", "adj", 1, [0], remedy="Under DDP"))
def test_a_rank_has_only_its_share_of_the_other_operand(faulty):
    rows = 4 if faulty else 5
    message = f"addmm: Argument #3 (dense): Expected dim 0 size 12, got {rows}"
    run = ddp(ranks=3).add_tensor("adj", "attribute", layout="COO", shape=(12, 12))
    return run.crash(message, on_line=["adj", tensor("x", shape=(rows, 2))])


@explains(Found("placement.split-offsets", TABLE, 1, [1]))
def test_data_parallel_cuts_ids_and_offsets_apart(faulty):
    ids, offsets = Split(shape=(20,), dim=0, sizes=[10, 10]), Split(shape=(8,), dim=0, sizes=[4, 4])
    splits = [ids, offsets] if faulty else [ids]
    return dp().crash("offsets[0] has to be 0", calls=["embedding_bag"], on_line=[TABLE], splits=splits, **REPLICA_1)


@explains(Found("placement.sparse-buffer", "adj", None, [0], remedy="Under DDP"))
def test_ddp_cannot_broadcast_a_sparse_buffer(faulty):
    run = ddp().add_tensor("adj", "buffer", layout="COO", carried=faulty)
    return run.crash("No support for sparse tensors", calls=["DistributedDataParallel.__init__"], **WRAPPING)


@explains(Found("placement.sparse-buffer", "adj", 1, [0]))
def test_data_parallel_copies_only_coo_buffers(faulty):
    run = dp().add_tensor("adj", "buffer", layout="CSR" if faulty else "COO")
    return run.crash("Sparse CSR tensors do not have strides", calls=["DataParallel.replicate"])


@explains(Found("placement.sparse-parameter", "adj", None, [0]))
def test_ddp_cannot_broadcast_a_sparse_parameter(faulty):
    calls = ["DistributedDataParallel.__init__"] if faulty else ["main"]
    return (
        ddp()
        .add_tensor("adj", "parameter", layout="COO")
        .crash("No support for sparse tensors", calls=calls, **WRAPPING)
    )


@explains(Found("placement.sparse-parameter", "adj", 1, [0]))
def test_backward_fails_on_a_sparse_parameter(faulty):
    run = single().add_tensor("adj", "parameter", layout="CSC" if faulty else "COO")
    return run.crash("Sparse CSC tensors do not have is_contiguous", calls=BACKWARD)


@explains(Found("placement.sparse-input", "features", 1, [0]))
def test_data_parallel_cannot_split_a_sparse_input(faulty):
    features = tensor("features", layout="COO" if faulty else "dense")
    return dp().crash("Could not run 'aten::as_strided'", calls=["DataParallel.scatter"], in_reach=[features])


@explains(Found("placement.sparse-input", "output", 1, [0]))
def test_data_parallel_cannot_join_sparse_outputs(faulty):
    calls = ["DataParallel.gather" if faulty else "Net.forward"]
    return dp().crash("unsupported memory format", calls=calls, in_reach=[tensor("outputs[0]", layout="COO")])


@explains(Found("placement.needs-gloo", TABLE, 1, [0], severity="error"))
def test_nccl_cannot_reduce_a_sparse_gradient(faulty):
    run = ddp(backend="nccl" if faulty else "gloo")
    return run.crash("Tensors must be CUDA and dense", calls=BACKWARD, gradients={TABLE: "COO"})


@explains(Found("placement.update-lost", TABLE, 1, [1], severity="error", remedy="With max_norm"))
def test_max_norm_writes_to_a_replicas_weights(faulty):
    message = "Output 0 of BroadcastBackward is a view and its base or another view of its base has been modified"
    return dp().change(TensorInfo, TABLE, max_norm=faulty).crash(message, **REPLICA_1)


@explains(Found("placement.shapes-differ", TABLE, None, [2], says="[31, 4]"))
def test_one_rank_builds_a_larger_table(faulty):
    run = ddp(ranks=3).change(TensorInfo, TABLE, rank=2 if faulty else None, shape=(31, 4))
    return run.crash("params[0] appears not to match", calls=["_verify_param_shape_across_processes"], **WRAPPING)


@explains(Found("gradient.id-out-of-range", TABLE, 1, [0], says="0 to 29"))
def test_a_lookup_fails_on_an_id(faulty):
    calls = ["embedding" if faulty else "index_select"]
    return single().crash("index out of range in self", type="IndexError", calls=calls, on_line=[TABLE])


@explains(Found("gradient.id-out-of-range", TABLE, 1, [0]))
def test_a_device_assert_follows_from_a_recorded_id(faulty):
    run = single().crash(DEVICE_ASSERT, on_line=[WEIGHT])
    return run.add(*[OutOfRange(name=TABLE, id=30, rows=30)] * faulty, step=1)


@pytest.mark.parametrize(
    ("event", "cause", "message"),
    [
        (InvalidSparse(name="adj", problem="unsorted"), Found("gradient.invalid-sparse", "adj"), DEVICE_ASSERT),
        (InvalidSparse(name="adj", problem="unsorted"), Found("gradient.invalid-sparse", "adj"), "index out of bounds"),
        (
            Resized(module="pad", before=(3,), after=(4,)),
            Found("gradient.activation-resized", "pad"),
            "invalid gradient",
        ),
    ],
)
def test_a_crash_follows_from_an_earlier_fault_only_if_the_message_fits(event, cause, message):
    expect(single().add(event).crash(message, calls=BACKWARD).judge(), cause, leads_to=["run.raised"])
    expect(single().add(event).crash("no space left", calls=BACKWARD).judge(), cause, Found("run.crash"), leads_to=[])


@explains(Found("gradient.mismatch", BIAS, 1, [0]))
def test_the_optimizer_fails_on_a_gradient_of_another_dtype(faulty):
    run = single().change(Gradient, BIAS, step=1, mismatch="dtype float64 against float32" if faulty else None)
    return run.crash("result type Double can't be cast", after=Updating, name="Adam")


@explains(Found("gradient.mismatch", None, 1, [0]))
def test_autograd_refuses_a_gradient(faulty):
    message = "returned an invalid gradient at index 0" if faulty else "returned nan values in its 0th output"
    return single().crash(f"Function FlipBackward {message}", calls=BACKWARD)


@explains(Found("gradient.unreached", BIAS, 1, [1], severity="error", remedy="Under DDP"))
def test_ddp_complains_one_step_after_a_gradient_was_missing(faulty):
    return ddp().crash(UNFINISHED, rank=1, step=2, ungraded=[BIAS if faulty else "outside.bias"])


@explains(Found("gradient.sparse-unused", TABLE, 1, [1]))
def test_ddp_misses_the_gradient_of_an_unused_table(faulty):
    gradients = {} if faulty else {TABLE: "COO"}
    return ddp().crash("Expected sparse gradient to be defined.", rank=1, calls=BACKWARD, gradients=gradients)


@explains(Found("gradient.join-sparse", TABLE, 1, [1]), otherwise=[Found("gradient.sparse-unused", TABLE)])
def test_join_has_no_sparse_gradient_to_send(faulty):
    return ddp().crash("Expected sparse gradient to be defined.", rank=1, calls=["Join.__exit__"], in_join=faulty)


@explains(Found("gradient.turned-dense", TABLE, 1, [0], severity="error"))
def test_ddp_gets_a_dense_gradient_for_a_sparse_table(faulty):
    gradients = {TABLE: "dense" if faulty else "COO"}
    return ddp().crash("Expected variable to have sparse gradient.", calls=BACKWARD, gradients=gradients)


@explains(Found("gradient.undeclared-sparse", WEIGHT, 1, [0]))
def test_ddp_gets_a_sparse_gradient_for_a_dense_parameter(faulty):
    gradients = {TABLE: "COO", WEIGHT: "COO" if faulty else "dense"}
    return ddp().crash("Expected variable to have dense gradient.", calls=BACKWARD, gradients=gradients)


@explains(Found("gradient.ready-twice", WEIGHT, 1, [0]))
def test_ddp_gets_one_gradient_twice(faulty):
    twice = "Parameter at index 1 has been marked as ready twice."
    return ddp().crash(twice if faulty else "Trying to backward through the graph a second time", calls=BACKWARD)


def test_ddps_index_of_a_parameter_leaves_out_frozen_ones():
    run = ddp().change(Wrapping, frozen=[TABLE]).crash("Parameter at index 1 has been marked as ready twice.")
    expect(run.judge(), Found("gradient.ready-twice", BIAS))


@explains(Found("gradient.sparse-unsupported", TABLE, 1, [0], says="Adam"))
def test_adam_refuses_a_sparse_gradient(faulty):
    run = single().change(Updating, optimizer="Adam")
    if not faulty:
        run.change(Gradient, layout="dense").change(TensorInfo, sparse_table=False)
    return run.crash("Adam does not support sparse gradients, please consider SparseAdam instead", after=Updating)


@explains(
    Found("gradient.dense-unsupported", TABLE, 1, [0]),
    otherwise=[Found("gradient.turned-dense", TABLE, 1, [0], severity="error")],
)
def test_sparse_adam_refuses_a_dense_gradient(faulty):
    run = single().change(Gradient, TABLE, step=1, layout="dense").change(TensorInfo, TABLE, sparse_table=not faulty)
    return run.crash("SparseAdam does not support dense gradients, please consider Adam instead", after=Updating)


NO_SPARSE_KERNEL = "Could not run 'aten::linalg_vector_norm' with arguments from the 'SparseCUDA' backend."


@explains(
    Found("gradient.sparse-clipping", TABLE, 1, [0]), otherwise=[Found("gradient.sparse-operation", f"{TABLE}.grad")]
)
def test_torch_cannot_clip_a_sparse_gradient(faulty):
    return single().crash(NO_SPARSE_KERNEL, calls=["clip_grad_norm_" if faulty else "norm"], gradients={TABLE: "COO"})


@explains(Found("gradient.sparse-operation", "adj", 1, [0]))
def test_dense_code_gets_a_sparse_tensor(faulty):
    return single().crash(NO_SPARSE_KERNEL, on_line=[tensor("adj", layout="COO" if faulty else "dense")])


@explains(Found("gradient.half-sparse", TABLE, 1, [0], says="fp16"), otherwise=[Found("run.not-emulated")])
def test_gloo_cannot_add_sparse_fp16_gradients(faulty):
    """On one real GPU the kernel exists, so there the crash is a limit of the virtual ones."""
    run = ddp(ranks=2 if faulty else 1, device="virtual").change(TensorInfo, dtype="float16")
    return run.crash("\"add_out_sparse_cpu\" not implemented for 'Half'", calls=BACKWARD)


def test_the_same_crash_on_all_ranks_is_one_finding():
    report = ddp(ranks=3).crash("Expected sparse gradient to be defined.", rank=None).judge()
    expect(
        report, Found("gradient.sparse-unused", TABLE, 1, [0, 1, 2], says="Expected sparse"), leads_to=["run.raised"]
    )
    assert len(report.findings) == 2
