"""Repeats timed turns, and keeps only those that ran under the same conditions.

A hypervisor moves virtual CPUs between cores that share a cache and cores that don't, every few
seconds, and that changes every time severalfold. So a probe that involves none of the compared
stacks runs between turns, and turns are grouped by what it read before and after them.
"""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .process import Failure

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

SAME = 1.6  # Readings within this factor of each other are one condition.
FEWEST_REPEATS = 3  # Less would say nothing about the spread, and is worth running late for.


@dataclass
class Condition(Generic[Key, Result]):
    reading: float
    results: dict[Key, list[Result]] = field(default_factory=dict)

    def fits(self, reading: float) -> bool:
        return self.reading / SAME <= reading <= self.reading * SAME


class Schedule(Generic[Key, Result]):
    def __init__(self, turns: Mapping[Key, Callable[[], Result]], probe: Callable[[], float]):
        self._turns = dict(turns)
        self._probe = probe
        self._conditions: list[Condition[Key, Result]] = []
        self.failures: dict[Key, Failure] = {}

    def repeats(self, condition: Condition[Key, Result]) -> int:
        return min((len(condition.results.get(key, ())) for key in self._turns), default=0)

    def run(
        self, repeats: int, seconds: float, on_turn: Callable[[Key], None] = lambda _: None
    ) -> Condition[Key, Result]:
        """Returns the first condition to reach `repeats`, or the fullest when time is up."""
        start = time.monotonic()
        condition = best = self._observe()
        while self._turns and self.repeats(best) < repeats:
            allowed = seconds if self.repeats(best) >= FEWEST_REPEATS else 1.5 * seconds
            if time.monotonic() - start > allowed:
                break
            condition = self._take_turn(condition, on_turn)
            best = max(self._conditions, key=lambda each: (self.repeats(each), len(each.results)))
        return best

    def _observe(self) -> Condition[Key, Result]:
        reading = self._probe()
        if not any(known.fits(reading) for known in self._conditions):
            self._conditions.append(Condition(reading))
        return next(known for known in self._conditions if known.fits(reading))

    def _take_turn(
        self, before: Condition[Key, Result], on_turn: Callable[[Key], None]
    ) -> Condition[Key, Result]:
        key = min(self._turns, key=lambda each: len(before.results.get(each, ())))
        on_turn(key)
        try:
            result = self._turns[key]()
        except Failure as failure:
            if key in self.failures:  # One failure is reported, and the second ends its turns.
                del self._turns[key]
                for condition in self._conditions:
                    condition.results.pop(key, None)
            self.failures[key] = failure
            return self._observe()
        after = self._observe()
        if after is before:
            before.results.setdefault(key, []).append(result)
        return after
