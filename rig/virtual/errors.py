"""The emulation's own failures. What CUDA itself would refuse raises torch's error instead."""


class NotEmulated(RuntimeError):
    """The program did something that may well work on real GPUs, but that virtual ones cannot imitate."""


class UnsupportedTorch(RuntimeError):
    """The installed torch lacks, or has changed, something that the emulation relies on."""
