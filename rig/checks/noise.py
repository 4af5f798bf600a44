"""Checks that data-parallel ranks draw different random numbers for their samples, and new ones at each step."""

from collections import defaultdict

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding, Skip
from rig.checks.steady.condition import Condition, Windows
from rig.checks.steady.inputs import Generators
from rig.checks.updates import PairedStep
from rig.store.events import Fed, Updating, Wrapping

_FEWEST_STEPS, _MOST_STARTS = 3, 64


class NoiseCheck(JournalCheck):
    """It sees the draws that reach the model as inputs. Parity's recording also has those inside the model."""

    family = "data"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shared: dict[int, list[Fed]] = defaultdict(list)  # by position: the inputs that all ranks have had alike
        self._own: set[int] = set()  # the positions of the others
        self._same_generators: bool | None = None
        self._random = self._own_streams = self._repeated = False
        self._recent: dict[int, list[str]] = {}  # by rank: the last three states
        self._starts: dict[tuple[int, str], int] = {}  # by rank and state: the first step that had it

    def see(self, step: PairedStep) -> Outputs:
        is_new = any(step.of(Wrapping)) or any(p.start for _, each in step.of(Updating) for p in each.parameters)
        is_new = is_new or bool(step.resharded)
        if is_new:
            self._starts.clear()  # a new model may begin from the seed of the last one
        firsts = {rank: each for rank, each in reversed(list(step.of(Fed))) if each.generators}
        for rank, fed in firsts.items():
            recent = self._recent[rank] = [*self._recent.get(rank, ())[-2:], fed.generators]
            draws = fed.random or len(set(recent)) == 3  # in the forward pass, or between them
            as_last = recent[-2:-1] == recent[-1:] and not is_new
            earlier = self._starts.get((rank, fed.generators), step.number - self.plan.every * as_last)
            if not self._has_first_states:
                self._starts.setdefault((rank, fed.generators), step.number)
            if earlier < step.number and draws:
                self._repeated = True
                message = f"The step draws the same random numbers as step {earlier}."
                yield self.at(rank, fed, RawFinding("data.repeated-noise", message, subject="noise"))
        if len(firsts) == len(self.ranks) > 1 and self.context.copies.are_data_parallel(list(self.ranks)):
            same = len({each.generators for each in firsts.values()}) == 1
            if same and self._own_streams and firsts[0].random:
                message = "The ranks drew different random numbers, and from here on they all draw the same."
                raw = RawFinding(
                    "data.same-noise", message, None, [*self.ranks], case="After a resume", subject="noise"
                )
                yield self.at(0, firsts[0], raw)
            self._own_streams |= not same and firsts[0].random and step.number > 0
            self._compare([firsts[rank] for rank in self.ranks])

    def is_steady(self, step: PairedStep) -> bool:
        return self._has_first_states or step.number not in self._starts.values()

    @property
    def _has_first_states(self) -> bool:
        """No more are kept. The first ones are the likeliest to come again."""
        return len(self._starts) >= _MOST_STARTS * len(self.ranks)

    def conditions(self, windows: Windows) -> list[Condition]:
        return [Generators(windows, () if self._repeated else (state for _, state in self._starts))]

    def _compare(self, fed: list[Fed]) -> None:
        first = fed[0]
        self._same_generators = self._same_generators is not False and len({each.generators for each in fed}) == 1
        self._random |= first.random
        columns = list(zip(*(each.parts for each in fed), strict=False))
        batch = {length for length, column in zip(first.lengths, columns, strict=False) if len(set(column)) > 1}
        for position, (length, column) in enumerate(zip(first.lengths, columns, strict=False)):
            if len(set(column)) == 1 and length > 1 and length in batch:
                self._shared[position].append(first)
            else:
                self._own.add(position)

    def finish(self) -> Outputs:
        if not self._same_generators:
            return
        for position, steps in self._shared.items():
            values = {each.parts[position] for each in steps}, {each.generators for each in steps}
            if position not in self._own and _FEWEST_STEPS <= len(steps) == min(map(len, values)):
                message = (
                    f"The model's input {position} is new at every step and the same on all ranks, although their "
                    "samples differ. The ranks' random generators are in the same state."
                )
                yield self.at(0, steps[0], RawFinding("data.same-noise", message, None, [*self.ranks], subject="noise"))
                return
        if self._random:
            yield Skip(
                "random numbers inside forward", "all ranks draw the same ones, which does little harm in dropout"
            )
