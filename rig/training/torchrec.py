"""The strategy `torchrec`: shards a model's collections of tables with `DistributedModelParallel`.

TorchRec is optional, so only the functions import it.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rig.config.spelling import unknown
from rig.errors import UsageError
from rig.hooks.model_tensors import torchrec_kind
from rig.patterns import matches_any

OPTIONS = frozenset({"sharding", "plan", "sharders", "env", "data_parallel_wrapper"})
SHARDINGS = ("table_wise", "row_wise", "column_wise", "data_parallel")
_COLUMNS = 4  # FBGEMM needs the width of a shard to be a multiple of this


def require() -> None:
    try:
        import torchrec  # noqa: F401
    except Exception as error:  # FBGEMM raises OSError if it was built for another torch
        raise UsageError(
            f"TorchRec does not import: {type(error).__name__}: {str(error).rstrip('.')}. "
            "Install torchrec and the build of FBGEMM that fits your torch, as docs/workloads.md says."
        ) from None


def has_gpu_kernels() -> bool:
    import fbgemm_gpu

    return getattr(fbgemm_gpu, "__variant__", None) != "cpu"


def is_fused(table: Tensor) -> bool:
    """Whether FBGEMM updates this parameter of a sharded collection during backward."""
    return hasattr(table, "_in_backward_optimizers")


def fused_optimizers(model: nn.Module) -> dict[str, Any]:
    """By the path of the sharded collection."""
    sharded = ((path, each) for path, each in model.named_modules() if torchrec_kind(each) == "sharded")
    return {path: each.fused_optimizer for path, each in sharded if hasattr(each, "fused_optimizer")}


def validate(model: nn.Module, rank_local: Sequence[str], options: dict[str, Any]) -> None:
    collections = _collections(model, options)
    if not collections or "" in collections:
        raise UsageError(
            "strategy=torchrec: the model has no submodule that TorchRec shards. Keep its tables in an "
            "EmbeddingBagCollection or an EmbeddingCollection, or use strategy=ddp."
        )
    names = [name for module, sharder in collections.values() for name in sharder.shardable_parameters(module)]
    sharding = options.get("sharding", {})
    if not isinstance(sharding, Mapping):
        raise UsageError(f"wrap: `sharding` takes a dict, as in {{'{names[0]}': 'row_wise'}}, not {sharding!r}.")
    if sharding and "plan" in options:
        raise UsageError("wrap: `sharding` and `plan` both say how the tables are sharded. Drop either.")
    for name, kind in sharding.items():
        if name not in names:
            raise UsageError(f"wrap: {unknown('table', name, names)}")
        if kind not in SHARDINGS:
            raise UsageError(f"wrap: {unknown('sharding', kind, SHARDINGS)}")
    unset = (
        name
        for module, sharder in collections.values()
        for name, weight in sharder.shardable_parameters(module).items()
        if not (hasattr(weight, "_optimizer_classes") or getattr(sharder, "fused_params", None))
    )
    for name in () if "plan" in options else unset:
        if sharding.get(name) != "data_parallel":
            raise UsageError(
                f"strategy=torchrec: the table {name} has no fused optimizer, so TorchRec would train it with SGD at "
                "0.01, whatever `optimizers` returns. Call `apply_optimizer_in_backward` on it in `model`, or give "
                "`wrap` the option `sharders`, with `fused_params`."
            )


def shard(model: nn.Module, device: torch.device, rank_local: Sequence[str], options: dict[str, Any]) -> nn.Module:
    from torchrec.distributed.model_parallel import DefaultDataParallelWrapper, DistributedModelParallel

    ddp = {key: options[key] for key in ("find_unused_parameters", "static_graph", "bucket_cap_mb") if key in options}
    local = [name for name, _ in model.named_parameters() if matches_any(name, rank_local)]
    dense = DefaultDataParallelWrapper(params_to_ignore=[*local, *(f".{name}" for name in local)], **ddp)
    given = {key: value for key, value in options.items() if key in OPTIONS - {"sharding"}}
    if "plan" not in given:
        given["plan"] = _plan(model, device, options)
    wrapped: nn.Module = DistributedModelParallel(model, device=device, **{"data_parallel_wrapper": dense, **given})
    return wrapped


def _collections(model: nn.Module, options: dict[str, Any]) -> dict[str, tuple[nn.Module, Any]]:
    """The outermost modules that have a sharder, by path, each with its sharder."""
    from torchrec.distributed.sharding_plan import get_default_sharders

    sharders = {each.module_type: each for each in options.get("sharders") or get_default_sharders()}
    found: dict[str, tuple[nn.Module, Any]] = {}
    for path, module in model.named_modules():
        if type(module) in sharders and not matches_any(path, found):
            found[path] = module, sharders[type(module)]
    return found


def _plan(model: nn.Module, device: torch.device, options: dict[str, Any]) -> Any:
    """TorchRec's planner would replicate the small tables of a test, and so shard nothing."""
    from torchrec.distributed import sharding_plan
    from torchrec.distributed.types import ShardingPlan

    ranks, turns = options["env"].world_size if options.get("env") else dist.get_world_size(), count()

    def placement(name: str, weight: nn.Parameter) -> Any:
        match options.get("sharding", {}).get(name, "table_wise"):
            case "table_wise":
                return sharding_plan.table_wise(rank=next(turns) % ranks, compute_kernel="fused")
            case "row_wise":
                return sharding_plan.row_wise(compute_kernel="fused")
            case "column_wise":
                shards = max((n for n in range(1, ranks + 1) if weight.shape[1] % (n * _COLUMNS) == 0), default=1)
                return sharding_plan.column_wise(ranks=list(range(shards)), compute_kernel="fused")
        return sharding_plan.data_parallel()

    plans = {}
    for path, (module, sharder) in _collections(model, options).items():
        tables = {name: placement(name, weight) for name, weight in sharder.shardable_parameters(module).items()}
        plans[path] = sharding_plan.construct_module_sharding_plan(
            module, tables, sharder, world_size=ranks, device_type=device.type
        )
    if device.type == "cuda":
        _place_on_own_gpus(plans.values(), device, getattr(options.get("env"), "process_group", None))
    return ShardingPlan(plans)


def _place_on_own_gpus(plans: Iterable[Any], device: torch.device, group: dist.ProcessGroup | None) -> None:
    """TorchRec takes a rank's GPU to be its number on its node. A task that Slurm binds to one sees it as cuda:0."""
    gpus = [""] * dist.get_world_size(group)
    dist.all_gather_object(gpus, str(device), group)
    specs = (table.sharding_spec for plan in plans for table in plan.values() if table.sharding_spec)
    for shard in (each for spec in specs for each in spec.shards):
        rank = shard.placement.rank()
        shard.placement = type(shard.placement)(f"rank:{rank}/{gpus[rank]}")
