"""Runs a user's check like a built-in one. If the check fails, the run loses its pass, and nothing else happens."""

import operator
from collections.abc import Callable, Iterable, Iterator

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import Count, Inconclusive, Output, RawFinding, Skip
from rig.checks.own.interface import CODES_MADE, Check
from rig.checks.own.loading import Declared, describe
from rig.checks.own.views import view_of
from rig.checks.updates import PairedStep


class OwnCheck(JournalCheck):
    def __init__(self, declared: Declared, context: Context) -> None:
        super().__init__(context)
        self.family, self._declared, self._failed = declared.family, declared, False
        self._check: Check | None = None
        self._made, self._yielded = set[str](), set[str]()  # the codes of its findings

    def see(self, step: PairedStep) -> Outputs:
        # Before training begins, there is no step to show.
        if not self._failed and any(state.step is not None for state in self.ranks.values()):
            view, time = view_of(step, self.ranks), max(state.last_event for state in self.ranks.values())
            yield from self._guarded(lambda check: check.see(view), step.number, time)

    def is_steady(self, step: PairedStep) -> bool:
        return self._failed or self._declared.check.see is Check.see

    def finish(self) -> Outputs:
        if not self._failed:
            yield from self._guarded(self._finish, None, 0.0)

    def _finish(self, check: Check) -> Iterator[Output]:
        yield from () if (returned := check.finish()) is None else returned
        if lost := self._made - self._yielded:
            raise ValueError(f"it made a finding {min(lost)!r}, and never yielded one; write `yield self.finding(...)`")

    def _guarded(self, call: Callable[[Check], Iterable[Output] | None], step: int | None, time: float) -> list[Output]:
        outputs: list[Output] = []
        token = CODES_MADE.set(self._made)
        try:
            if self._check is None:
                self._check = self._declared.check()
            for output in () if (returned := call(self._check)) is None else returned:
                outputs.append(self._validated(output, step, time))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit too: it would end the launcher with the check's exit status
            self._failed = True
            text, where = describe(error)
            message = f"The check {self._declared.check.__name__} failed, and was not called again.\n{text}"
            outputs += [
                RawFinding("run.check-failed", message, step=step, time=time, where=where, subject=self.family),
                Skip("the end of the run" if step is None else f"step {step} and later", "see run.check-failed"),
                Inconclusive(self.family),
            ]
        finally:
            CODES_MADE.reset(token)
        return outputs

    def _validated(self, output: object, step: int | None, time: float) -> Output:
        """A copy with only the public fields. A value of the wrong type would make report.json unreadable."""
        if isinstance(output, Count):
            if (number := operator.index(output.number)) < 0:
                raise ValueError(f"compared({number}): the number cannot be negative")
            return Count(number)
        if isinstance(output, Skip):
            return Skip(_text("what", output.what), _text("reason", output.reason))
        if not isinstance(output, RawFinding):
            raise TypeError(f"it yielded {output!r:.80}; yield self.finding(), self.compared() or self.skipped()")
        if (code := self._declared.codes.get(output.code)) is None:
            raise ValueError(f"{output.code!r} is not in its `codes`")
        if unknown := [rank for rank in output.ranks if rank not in self.ranks]:
            raise ValueError(f"this run has no rank {unknown[0]!r}")
        message = _text("message", output.message)
        tensor = None if output.tensor is None else _text("tensor", output.tensor)
        where = None if output.where is None else _text("where", output.where)
        self._yielded.add(code.name)
        ranks, subject = sorted(map(int, output.ranks)), tensor or code.name
        return RawFinding(code.name, message, tensor, ranks, step, time, where, code.severity, subject=subject)


def _text(argument: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{argument}` must be a string, but is of type {type(value).__name__}")
    return "".join(value)  # a plain str, also for a subclass such as numpy's
