"""FBGEMM's embedding tables, on which TorchRec is built. A table on a virtual GPU uses the CPU's kernels."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from rig.patching import Function, Patches
from rig.virtual.state import NotEmulated, note

_TRAINING = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
_CPU_OPTIMIZERS = ("EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "EMAINPLACE_ROWWISE_ADAGRAD")


def _build_tables(fbgemm: ModuleType, original: Function, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given, host, compute = call.arguments, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice
    specs = given["embedding_specs"]
    if all(device == compute.CUDA and location != host for *_, location, device in specs):
        if (optimizer := given["optimizer"].name) not in _CPU_OPTIMIZERS:
            raise NotEmulated(
                f"virtual GPUs cannot train FBGEMM's tables with the fused optimizer {optimizer}, which has no CPU "
                "kernel. To check the rest of the script, give the tables SGD, Adagrad or RowWiseAdagrad"
            )
        note("FBGEMM's embedding tables", "ran on its CPU kernels, with no unified memory and no cache")
        given["embedding_specs"] = [(rows, columns, host, compute.CPU) for rows, columns, *_ in specs]
        if given["device"] is None:
            given["device"] = torch.device("cuda", torch.cuda.current_device())
    original(*call.args, **call.kwargs)


def _patch(patches: Patches, fbgemm: ModuleType) -> None:
    patches.wrap(fbgemm.SplitTableBatchedEmbeddingBagsCodegen, "__init__", functools.partial(_build_tables, fbgemm))


def install(patches: Patches) -> None:
    patches.after_import(_TRAINING, functools.partial(_patch, patches))
