"""Saves and restores the global state that a step can use: random generators, and numbers in the user's modules."""

import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy
import torch

from rig import devices
from rig.hooks import frames

GENERATORS = (torch._C.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)


@dataclass(frozen=True)
class State:
    generators: dict[Any, bytes]
    numbers: dict[tuple[int, str], float]


class GlobalState:
    def __init__(self, gpus: Sequence[int], classes: Iterable[type]) -> None:
        """The user's modules are those that define the methods of `classes`."""
        attributes = (each for kind in classes for base in kind.__mro__ for each in vars(base).values())
        methods = (each for each in attributes if isinstance(each, FunctionType))
        namespaces = (each.__globals__ for each in methods if frames.owner(each.__code__.co_filename) == "user")
        self._gpus, self._globals = gpus, list({id(each): each for each in namespaces}.values())

    def read(self) -> State:
        generators = {key: read_generator(each) for key, each in self._generators().items()}
        return State(generators, {key: value for key, value in self._variables() if type(value) in (int, float, bool)})

    def write(self, state: State) -> None:
        for key, generator in self._generators().items():
            if key in state.generators:
                write_generator(generator, state.generators[key])
        for (module, name), value in state.numbers.items():
            if module < len(self._globals):
                self._globals[module][name] = value

    @contextmanager
    def preserved(self) -> Iterator[None]:
        state = self.read()
        try:
            yield
        finally:
            self.write(state)

    def _variables(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for index, names in enumerate(self._globals):
            yield from (((index, name), value) for name, value in names.items())

    def _generators(self) -> dict[Any, Any]:
        shared = {"python": random, "numpy": numpy.random, "cpu": torch.default_generator}
        gpus = {place: torch.cuda.default_generators[index] for place, index in enumerate(self._gpus)}
        return {**shared, **gpus, **{key: value for key, value in self._variables() if isinstance(value, GENERATORS)}}


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def read_generator(generator: Any) -> bytes:
    if isinstance(generator, torch._C.Generator):
        with devices.current.suspended():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return b""
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state())


def write_generator(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch._C.Generator):
        with devices.current.suspended():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif state:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(pickle.loads(state))
