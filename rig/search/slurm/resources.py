"""The sbatch options that request a run's resources. Cells with equal options share a job array."""

from rig.config.schema import Config, Slurm
from rig.errors import UsageError

Options = dict[str, str | bool]

_GPU_OPTIONS = ("gpus", "gpu-", "cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu")
# The report job needs none of these, and they would delay it or get it refused.
_NOT_FOR_A_REPORT = (*_GPU_OPTIONS, "gres", "exclusive", "mem", "ntasks", "node", "hold", "begin", "tres", "licenses")


def for_run(config: Config) -> Options:
    slurm = Slurm(**config.slurm)
    tasks = 1 if config.hunt else config.ranks  # a hunt starts its own ranks for each case
    options: Options = {"ntasks": str(tasks)}
    if nodes := 1 if tasks == 1 else min(slurm.nodes or 0, tasks):
        options["nodes"] = str(nodes)
        if nodes > 1 and tasks % nodes == 0:
            options["ntasks-per-node"] = str(tasks // nodes)
    options |= _given(slurm, "partition", "account", "qos", "time", "cpus_per_task", "mem", "constraint")
    if config.device in ("virtual", "cpu"):
        return options | {name: value for name, value in slurm.options.items() if not _asks_for_gpus(name, value)}
    gpus = _gpus(config, slurm, tasks)
    if "gres" in gpus and "gres" in slurm.options:
        return options | slurm.options | {"gres": f"{gpus['gres']},{slurm.options['gres']}"}
    return options | gpus | slurm.options


def for_report(slurm: Slurm) -> Options:
    further = {name: value for name, value in slurm.options.items() if not name.startswith(_NOT_FOR_A_REPORT)}
    return {"ntasks": "1", **_given(slurm, "partition", "account", "qos", "time", "constraint"), **further}


def _gpus(config: Config, slurm: Slurm, tasks: int) -> Options:
    """Empty if `slurm.options` requests the GPUs."""
    kind, _, last = (slurm.gpus or "").rpartition(":")
    kind, count = (kind, int(last)) if last.isdecimal() else (last, config.world_size)
    by_options = any(_asks_for_gpus(*option) for option in slurm.options.items())
    if 0 < count < config.world_size or (not count and config.device == "cuda" and not by_options):
        raise UsageError(
            f"slurm.gpus={slurm.gpus} is fewer than world_size={config.world_size}. "
            "Drop slurm.gpus to get one GPU for each rank, or set device=virtual."
        )
    if by_options or not count:
        return {}
    if count % tasks:
        raise UsageError(f"slurm.gpus={slurm.gpus} cannot be shared evenly among {tasks} ranks.")
    request = f"{kind}:{count // tasks}".lstrip(":")
    return {"gres": f"gpu:{request}"} if tasks == 1 else {"gpus-per-task": request}  # every cluster accepts --gres


def _asks_for_gpus(name: str, value: str | bool) -> bool:
    return name.startswith("gpus") or (name in ("gres", "tres-per-task") and "gpu" in str(value))


def _given(slurm: Slurm, *keys: str) -> Options:
    return {key.replace("_", "-"): str(value) for key in keys if (value := getattr(slurm, key)) is not None}
