"""Reads callgrind's profiles: what each source line cost by itself, without its callees."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

INSTRUCTIONS = "Ir"
LOCKED_INSTRUCTIONS = "Ge"
SYSTEM_CALLS = "sysCount"

# Names and positions are written out in full, which is the only form that `parse` reads.
VALGRIND = (
    "valgrind",
    "--quiet",
    "--tool=callgrind",
    "--instr-atstart=no",
    "--fair-sched=yes",  # Or a polling loop can starve a provider's helper thread.
    "--collect-bus=yes",
    "--collect-systime=yes",
    "--compress-strings=no",
    "--compress-pos=no",
    "--vgdb=no",
)


class Place(NamedTuple):
    """A source line. Inlined code keeps its own file, within the function that inlined it."""

    library: str
    function: str
    file: str
    line: int


@dataclass(frozen=True)
class Profile:
    costs: dict[str, Counter[Place]]  # By event.
    calls: Counter[str]  # By the function called.

    def grouped(self, event: str, key: Callable[[Place], str | None]) -> Counter[str]:
        """Adds up an event by `key`, leaving out the places for which that is None."""
        sums: Counter[str] = Counter()
        for place, cost in self.costs[event].items():
            if cost and (name := key(place)) is not None:
                sums[name] += cost
        return sums


def parse(lines: Iterable[str]) -> Profile:
    profile = Profile({}, Counter())
    library = function = file = callee = "???"
    inclusive = False
    for line in lines:
        line = line.rstrip("\n")
        key, _, value = line.partition("=")
        if line[:1].isdigit():
            if not inclusive:
                number, *costs = map(int, line.split())
                for sums, cost in zip(profile.costs.values(), costs):
                    sums[Place(library, function, file, number)] += cost
            inclusive = False
        elif line.startswith("events:"):
            profile.costs.update((event, Counter()) for event in line.split()[1:])
        elif key == "ob":
            library = PurePath(value).name
        elif key == "fn":
            function = value
        elif key in ("fl", "fi", "fe"):
            file = value
        elif key == "cfn":
            callee = value
        elif key == "calls":
            profile.calls[callee] += int(value.split()[0])
            inclusive = True  # The next line holds the callee's cost, which is also listed there.
    if INSTRUCTIONS not in profile.costs:
        raise ValueError("this is no callgrind profile: it counts no instructions")
    return profile
