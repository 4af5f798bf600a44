"""The emulation's own failures. What CUDA itself would refuse raises torch's error instead."""

from rig.devices import EmulationError


class NotEmulated(EmulationError):
    """The program did something that may well work on real GPUs, but that virtual ones cannot imitate."""


class UnsupportedTorch(EmulationError):
    """The installed torch lacks, or has changed, something that the emulation relies on."""
