"""Takes the timed figures. Every stack has its turn in each repeat, so drift hits all alike."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from . import lanes, page, stacks
from .process import Failure, outputs_of
from .schedule import Schedule
from .stacks import NO_YIELD, RAW, RXM, UCX, VERBS, WEFT, Stack

# The last size of each of weft's protocols. The sweep has these and the next, to show any cliff.
PROTOCOL_SWITCHES = (208, 1024, 8240, 131072)  # Inline, inject, one buffer, eager.
POWERS_OF_TWO = tuple(1 << exponent for exponent in range(24))
SWEEP = sorted({0, *POWERS_OF_TWO, *(size + i for size in PROTOCOL_SWITCHES for i in (0, 1))})
LARGE = [size for size in POWERS_OF_TWO if size >= 256 << 10]
QUANTITIES = ("median_us", "p99_us", "per_second")
DIRECT = ("--endpoint=msg", "--operation=message", "--registered")
PAIRS = 5  # Of turns, in one repeat of the 8-byte figures.

Sample = tuple[str, int, float]  # The quantity, the size and the value.


@dataclass(frozen=True)
class Effort:
    repeats: int
    seconds: float  # For all repeats. When they are up, fewer repeats have to do.
    scale: float  # Of the time spent on each figure.


@dataclass(frozen=True)
class Bench:
    build: Path
    effort: Effort
    cpus: tuple[int, int]

    def run(self, stack: Stack, command: Sequence[object]) -> str:
        settings = stack.environment() | NO_YIELD
        if stack.provider != WEFT.provider:
            return outputs_of(command, settings, timeout=120)[0]
        output, log = outputs_of(command, settings | lanes.STATISTICS, timeout=120)
        if DIRECT[0] not in command:  # A direct endpoint has only the device, and no statistics.
            lanes.check(log, settings)
        return output

    def rows(self, stack: Stack, providers: list[str], seconds: float, *options: str) -> Any:
        command = (
            self.build / "util/run/weft-run",
            self.build / "util/perf/weft-perf",
            "--provider=" + ",".join(providers),
            f"--cpus={self.cpus[0]},{self.cpus[1]}",
            f"--time={seconds * self.effort.scale}",
            "--format=json",
            *options,
        )
        return json.loads(self.run(stack, command))

    def weft_perf(self, stack: Stack, seconds: float, *options: str) -> Iterator[Sample]:
        for row in self.rows(stack, [stack.provider], seconds, *options):
            for quantity in QUANTITIES:
                if row[quantity] is not None:
                    yield quantity, row["bytes"], row[quantity]

    def beside_raw(self, stack: Stack, *options: str) -> Iterator[Sample]:
        """8-byte messages, in short turns that alternate with raw verbs.

        The time that a cache line takes between two cores can change from one second to the next,
        above all in a virtual machine, and by more than the stacks differ. Neighbouring turns
        mostly share it, so each is compared with the one before.
        """
        providers = [RAW.provider, stack.provider] * PAIRS
        rows = self.rows(stack, providers, 0.015, "--sizes=8", *options)
        pairs = list(zip(rows[::2], rows[1::2]))
        for quantity in QUANTITIES:
            yield quantity, 8, median(row[quantity] for _, row in pairs)
        yield "above_raw_us", 8, median(row["median_us"] - raw["median_us"] for raw, row in pairs)
        yield "of_raw_rate", 8, median(row["per_second"] / raw["per_second"] for raw, row in pairs)

    def beside_raw_reads(self, stack: Stack) -> Iterator[Sample]:
        """Large messages, each size between two turns of raw RDMA reads, for the same reason."""

        def rate(of: Stack, size: int) -> float:
            options = (f"--sizes={size}", "--measure=throughput")
            operation = ("--operation=read",) if of == RAW else ()
            return float(self.rows(of, [of.provider], 0.03, *options, *operation)[0]["per_second"])

        for size in LARGE:
            before, own, after = (rate(each, size) for each in (RAW, stack, RAW))
            yield "per_second", size, own
            yield "of_raw_rate", size, own / mean((before, after))

    def netpipe(self, stack: Stack) -> Iterator[Sample]:
        run = [str(self.build / "util/run/weft-run")]
        parameters = {"btl": "self", "mpi_yield_when_idle": "0"}
        if stack == UCX:
            parameters |= {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
        else:
            run += ["--provider", stack.provider.partition(";")[0]]
        # With a fixed number of round trips, small and large sizes need a run each.
        for first, last, trips in ((1, 1 << 15, 1000), (1 << 16, 1 << 23, 15)):
            with tempfile.NamedTemporaryFile("r") as results:
                command = (
                    *(*run, "mpirun", "--allow-run-as-root", "-n", 2, "--bind-to", "core"),
                    *(word for parameter in parameters.items() for word in ("--mca", *parameter)),
                    *("NPopenmpi", "-p", 0, "-l", first, "-u", last, "-o", results.name),
                    *("-n", round(trips * self.effort.scale)),
                )
                self.run(stack, command)
                for line in results:
                    # The rate, in units of 2^20 bits a second, has more digits than the time.
                    size, rate, _ = line.split()
                    yield "median_us", int(size), int(size) * 8 / float(rate) / (1 << 20) * 1e6

    def probe(self) -> float:
        return float(self.rows(RAW, [RAW.provider], 0.005, "--sizes=8")[0]["median_us"])

    def turns(self) -> Iterator[tuple[str, Stack, Callable[[], Iterator[Sample]]]]:
        def sizes(values: list[int]) -> str:
            return "--sizes=" + ",".join(map(str, values))

        for stack in (RAW, WEFT, *RXM):
            yield "small", stack, partial(self.beside_raw, stack)
        for stack in (WEFT, *VERBS):
            yield "direct", stack, partial(self.beside_raw, stack, *DIRECT)
        for stack in (RAW, WEFT, *RXM):
            yield "large", stack, partial(self.beside_raw_reads, stack)
        for stack in (RAW, WEFT, *RXM):
            yield "sweep", stack, partial(self.weft_perf, stack, 0.01, sizes(SWEEP))
        for stack in (WEFT, *RXM, UCX):
            yield "netpipe", stack, partial(self.netpipe, stack)


def busy_share() -> float:
    """How much of the machine others use, over one second."""

    def ticks() -> tuple[int, int]:
        fields = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
        return sum(fields), fields[3] + fields[4]

    total, idle = ticks()
    time.sleep(1)
    later_total, later_idle = ticks()
    return 1 - (later_idle - idle) / (later_total - total)


def two_cpus() -> tuple[int, int]:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise Failure("timing needs two CPUs")
    return cpus[0], cpus[1]


def measure(build: Path, effort: Effort) -> dict[str, Any]:
    bench = Bench(build, effort, two_cpus())
    turns = {
        (name, stack.name): partial(_listed, run)
        for name, stack, run in bench.turns()
        if stacks.is_available(stack)
    }
    schedule = Schedule(turns, bench.probe)
    busy = busy_share()
    print(f"bench: timing, for up to about {effort.seconds:g} s", file=sys.stderr)
    kept = schedule.run(effort.repeats, effort.seconds, show_turn)
    show_turn(())
    return {
        "device": "this machine's RDMA device" if stacks.has_rdma_device() else "softnic",
        "machine": page.describe_machine(),
        "repeats": schedule.repeats(kept),
        "busy": max(busy, busy_share()),
        "samples": [
            (*key, *sample) for key, turns in kept.results.items() for t in turns for sample in t
        ],
        "failures": [f"{', '.join(key)}: {why}" for key, why in schedule.failures.items()],
    }


def _listed(run: Callable[[], Iterator[Sample]]) -> list[Sample]:
    return list(run())


def show_turn(key: tuple[str, ...]) -> None:
    if sys.stderr.isatty():
        print(f"{', '.join(key):40}", end="\r", file=sys.stderr, flush=True)
