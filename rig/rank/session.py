"""The hooks of one rank, from its journal's first line to its last."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from rig import virtual
from rig.hooks.meter import DeviceMeter, Meter
from rig.hooks.observer import Observer
from rig.store.events import FORMAT, Header, Started
from rig.store.writer import JournalWriter


def choose_meter(on_gpus: bool | None = None) -> Meter:
    """`None`: on GPUs if the machine has any. RIG_METER=device takes the GPUs' path on a CPU, to test it."""
    if on_gpus is None:  # counting them, unlike `is_available`, does not initialise CUDA
        on_gpus = not virtual.is_active() and torch.cuda.device_count() > 0
    return DeviceMeter() if on_gpus or os.environ.get("RIG_METER") == "device" else Meter()


def open_journal(path: Path, run_id: str, rank: int, meter: Meter) -> JournalWriter:
    return JournalWriter(path, Header(format=FORMAT, run_id=run_id, rank=rank, fingerprint=meter.algorithm))


@contextmanager
def observed(
    journal: Path, run_id: str, rank: int, *, device: str | None, emulated: bool, every: int = 1
) -> Iterator[Observer]:
    """Watch the training code inside, and journal how it ends."""
    meter = choose_meter(None if device is None else device != "cpu" and not emulated)
    with closing(open_journal(journal, run_id, rank, meter)) as writer:
        observer = Observer(writer.write, meter, in_script=True, every=every)
        observer.recorder.tell(Started(torch=str(torch.__version__), device=device, emulated=emulated))
        with observer.installed():
            observer.models.discover()
            try:
                yield observer
            except BaseException as error:
                observer.journal_crash(error)
                raise
            observer.journal_final()
            observer.journal_finish()
