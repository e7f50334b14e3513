"""Times shared memory beside its rivals. In a repeat they take short turns, one after the other."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from . import mpi_job, page, stacks, times
from .process import Failure
from .schedule import Schedule
from .stacks import Stack

TURN_SECONDS = 0.02
# Where its pages happen to lie shifts all the times of a job, so a figure comes from many jobs.
TURNS_OF_A_JOB = 24


@dataclass(frozen=True)
class Figure:
    name: str
    pattern: str  # "latency", in microseconds, or "rate", in messages a second.
    size: int
    unit: str
    scale: float  # To that unit.
    decimals: int


FIGURES = (
    Figure("8-byte latency", "latency", 8, "ns", 1e3, 0),
    Figure("8-byte message rate", "rate", 8, "million a second", 1e-6, 2),
    *(
        Figure(f"Bandwidth at {page.size_name(size)}", "rate", size, "MB/s", size / 1e6, 0)
        for size in (64 << 10, 4 << 20)
    ),
)

# The stacks that are paired. weft is the first of each.
OPEN_MPI = "Open MPI 5"
CONTESTS = {
    OPEN_MPI: (
        Stack("weft", "weft", "openmpi", shares_memory=True),
        Stack("Open MPI's `sm`", "sm", "openmpi", shares_memory=True),
        Stack(stacks.UCX.name, "ucx", "openmpi", shares_memory=True),
    ),
    "libfabric 1.17": (stacks.WEFT_SHM, stacks.SHM[0]),
    "libfabric 2.6": (Stack("weft", "weft", "libfabric", shares_memory=True), stacks.SHM[1]),
}

Repeat = dict[str, float]  # By the stack's name.
Turns = Callable[[Figure, Sequence[Stack]], Sequence[float]]


class MpiJobs:
    """A job for each stack. They are replaced together, every so often."""

    def __init__(self, bench: times.Bench) -> None:
        self._bench = bench
        self._program: Path | None = None
        self._jobs: dict[Stack, mpi_job.Job] = {}
        self._turns = 0
        self.doubt: Failure | None = None  # About figures that have been handed out.

    def take_turns(self, figure: Figure, order: Sequence[Stack]) -> list[float]:
        if self._turns == TURNS_OF_A_JOB:
            self.finish()
        try:
            if not self._jobs:
                self._start(order)
            self._turns += 1
            seconds = TURN_SECONDS * self._bench.effort.scale
            return [self._jobs[s].measure(figure.pattern, figure.size, seconds) for s in order]
        except Failure:
            self.close()
            raise

    def _start(self, order: Sequence[Stack]) -> None:
        build = self._bench.build
        self._program = self._program or mpi_job.compile_program(build, order[0])
        for stack in order:
            self._jobs[stack] = mpi_job.Job(build, self._program, stack, self._bench.cpus)
            self._jobs[stack].measure("latency", 8, 0.001)  # It starts in nobody's turn.

    def finish(self) -> None:
        try:
            for job in self._jobs.values():
                job.finish()
        except Failure as failure:
            self.doubt = failure
        self.close()

    def close(self) -> None:
        self._turns = 0
        while self._jobs:
            self._jobs.popitem()[1].close()


def _weft_perf_turns(bench: times.Bench, figure: Figure, order: Sequence[Stack]) -> list[float]:
    is_latency = figure.pattern == "latency"
    weft = next(stack for stack in order if stack.provider == "weft")
    options = (f"--sizes={figure.size}", f"--measure={'latency' if is_latency else 'throughput'}")
    rows = bench.rows(weft, [stack.provider for stack in order], TURN_SECONDS, *options)
    return [row["median_us" if is_latency else "per_second"] for row in rows]


def _repeater(turns: Turns, figure: Figure, contest: Sequence[Stack]) -> Callable[[], Repeat]:
    orders = itertools.cycle(itertools.permutations(contest))  # So that none is always the first.

    def repeat() -> Repeat:
        order = next(orders)
        return {stack.name: value for stack, value in zip(order, turns(figure, order), strict=True)}

    return repeat


def measure(build: Path, effort: times.Effort) -> dict[str, Any]:
    bench = times.Bench(build, effort, times.two_cpus())
    jobs = MpiJobs(bench)
    turns: dict[str, Turns] = dict.fromkeys(CONTESTS, partial(_weft_perf_turns, bench))
    turns[OPEN_MPI] = jobs.take_turns
    repeaters = {
        (name, figure.name): _repeater(turns[name], figure, contest)
        for name, contest in CONTESTS.items()
        if stacks.is_available(contest[-1])
        for figure in FIGURES
    }
    schedule = Schedule(repeaters, bench.probe)
    busy = times.busy_share()
    print(f"bench: timing shared memory, for up to about {effort.seconds:g} s", file=sys.stderr)
    with contextlib.closing(jobs):
        kept = schedule.run(effort.repeats, effort.seconds, times.show_turn)
        jobs.finish()
    times.show_turn(())
    failures = [f"{', '.join(key)}: {why}" for key, why in schedule.failures.items()]
    if jobs.doubt:
        failures.append(f"{OPEN_MPI}: {jobs.doubt}")
    return {
        "machine": page.describe_machine(),
        "probe_us": kept.reading,
        "repeats": schedule.repeats(kept),
        "busy": max(busy, times.busy_share()),
        "samples": [
            (*key, repeats)
            for key, repeats in kept.results.items()
            if not (jobs.doubt and key[0] == OPEN_MPI)
        ],
        "failures": failures,
    }
