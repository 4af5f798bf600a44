"""Which samples of a dataset a journal follows. Ranks choose the same ones, so that their records can be compared."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FIRST_SAMPLES = 512  # of a pass. All of these are recorded, each with a fingerprint
_FOLLOWED = 1024  # of a dataset, about


def stride(size: int) -> int:
    """One in so many samples is followed through the whole pass."""
    return -(-max(1, size) // _FOLLOWED)


def followed(indices: ArrayLike, size: int) -> NDArray[np.int64]:
    """One in each block of `stride` indices, at a place that varies, since samplers shard at regular intervals too."""
    given, width = np.asarray(indices, np.int64), stride(size)
    return given.compress(given % width == _place(given // width, width))


def all_followed(size: int) -> NDArray[np.int64]:
    blocks, width = np.arange(-(-size // stride(size))), stride(size)
    indices = blocks * width + _place(blocks, width)
    return indices[indices < size]


def _place(blocks: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    return (blocks * 2654435761 >> 7) % width
