"""Optimizers whose epsilon suits the parameters' dtype."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, Optimizer, SparseAdam

SPARSE_OPTIMIZERS = ("sparse_adam", "adagrad", "sgd")


def adam(parameters: Iterable[nn.Parameter], lr: float) -> Optimizer:
    weights = list(parameters)
    return Adam(weights, lr=lr, eps=_epsilon(weights))


def for_tables(parameters: Iterable[nn.Parameter], lr: float, name: str = "sparse_adam") -> Optimizer:
    """One of the optimizers that accept sparse gradients."""
    weights = list(parameters)
    if name == "sgd":
        return SGD(weights, lr=lr)
    if name == "adagrad":
        return Adagrad(weights, lr=lr, eps=_epsilon(weights))
    return SparseAdam(weights, lr=lr, eps=_epsilon(weights))


def _epsilon(weights: list[nn.Parameter]) -> float:
    # In fp16 both 1e-8 and the square of a small gradient round to 0, and the update divides by their sum.
    return 1e-3 if weights[0].dtype == torch.float16 else 1e-8
