"""What a run asks of Slurm. Cells of one shape can share a job array."""

from dataclasses import dataclass

from rig.config.schema import Config, Slurm
from rig.errors import UsageError

Options = dict[str, str | bool]

_GPU_OPTIONS = ("gpus", "gpu-", "cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu")
# What a report job would only wait for, or be refused for.
_NOT_FOR_A_REPORT = (*_GPU_OPTIONS, "gres", "exclusive", "mem", "ntasks", "node", "hold", "begin", "tres", "licenses")


@dataclass(frozen=True)
class Shape:
    tasks: int
    nodes: int | None
    gpus: int
    emulated: bool

    @classmethod
    def of(cls, config: Config, slurm: Slurm) -> "Shape":
        tasks = 1 if config.hunt else config.ranks  # a hunt starts its ranks again and again
        emulated = config.device in ("virtual", "cpu")
        count = _type_and_count(slurm)[1]
        gpus = 0 if emulated else config.world_size if count is None else count
        by_options = any(asks_for_gpus(*option) for option in slurm.options.items())
        if 0 < gpus < config.world_size or (not gpus and config.device == "cuda" and not by_options):
            raise UsageError(
                f"slurm.gpus={slurm.gpus} is fewer than world_size={config.world_size}. "
                "Drop slurm.gpus to get one GPU a rank, or set device=virtual."
            )
        nodes = 1 if tasks == 1 else slurm.nodes and min(slurm.nodes, tasks)
        return cls(tasks, nodes, 0 if by_options else gpus, emulated)

    def options(self, slurm: Slurm) -> Options:
        options: Options = {"ntasks": str(self.tasks)}
        if self.nodes is not None:
            options["nodes"] = str(self.nodes)
            if self.nodes > 1 and self.tasks % self.nodes == 0:
                options["ntasks-per-node"] = str(self.tasks // self.nodes)
        if self.gpus:
            kind = _type_and_count(slurm)[0]
            if self.tasks > 1 and self.gpus % self.tasks:
                raise UsageError(f"slurm.gpus={slurm.gpus} cannot be shared evenly among {self.tasks} ranks.")
            # --gres is the one spelling that every cluster takes.
            name, prefix = ("gres", "gpu:") if self.tasks == 1 else ("gpus-per-task", "")
            options[name] = f"{prefix}{kind}{':' * bool(kind)}{self.gpus // self.tasks}"
        given = _given(slurm, "partition", "account", "qos", "time", "cpus_per_task", "mem", "constraint")
        further = {k: v for k, v in slurm.options.items() if not (self.emulated and asks_for_gpus(k, v))}
        if "gres" in options and "gres" in further:
            further["gres"] = f"{options['gres']},{further['gres']}"
        return options | given | further


def report_options(slurm: Slurm) -> Options:
    further = {name: value for name, value in slurm.options.items() if not name.startswith(_NOT_FOR_A_REPORT)}
    return {"ntasks": "1", **_given(slurm, "partition", "account", "qos", "time", "constraint"), **further}


def asks_for_gpus(name: str, value: str | bool) -> bool:
    return name.startswith("gpus") or (name in ("gres", "tres-per-task") and "gpu" in str(value))


def _given(slurm: Slurm, *keys: str) -> Options:
    return {key.replace("_", "-"): str(value) for key in keys if (value := getattr(slurm, key)) is not None}


def _type_and_count(slurm: Slurm) -> tuple[str, int | None]:
    kind, _, last = (slurm.gpus or "").rpartition(":")
    return (kind, int(last)) if last.isdecimal() else (last, None)
