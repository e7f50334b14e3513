"""The tables and plots of the timed figures, and their targets."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import plots
from .page import MISSING, Target, size_name, table, verdicts
from .stacks import RAW, RXM, UCX, VERBS, WEFT, Stack
from .times import LARGE

LATENCY = "median_us"
RATE = "per_second"
ABOVE_RAW = "above_raw_us"
OF_RAW = "of_raw_rate"
CLIFF = 1.25  # How much faster than its size a message's time may grow from one size to the next.
QUIET = 0.15  # The most of the machine that others may use.
NETPIPE_ROWS = (8, 1 << 10, 16 << 10, 64 << 10, 1 << 20)

# What is compared at every size.
CURVES = {
    "latency": ("sweep", LATENCY),
    "throughput": ("sweep", RATE),
    "NetPIPE": ("netpipe", LATENCY),
}


class Spread(NamedTuple):
    """Quartiles. With the whole range, one disturbed repeat would excuse any difference."""

    low: float
    median: float
    high: float

    @staticmethod
    def of(repeats: Sequence[float]) -> "Spread":
        if len(repeats) == 1:
            return Spread(repeats[0], repeats[0], repeats[0])
        return Spread(*statistics.quantiles(repeats, method="inclusive"))

    def scaled(self, factor: float) -> "Spread":
        return Spread(*(value * factor for value in self))

    def text(self, decimals: int) -> str:
        return f"{self.median:,.{decimals}f} ±{(self.high - self.low) / 2:,.{decimals}f}"


class Times:
    """Asking for a figure that wasn't measured raises KeyError."""

    def __init__(self, samples: Sequence[Sequence[Any]]) -> None:
        values: dict[tuple[Any, ...], list[float]] = defaultdict(list)
        for *key, value in samples:
            values[tuple(key)].append(value)
        self._curves: dict[tuple[Any, ...], dict[int, Spread]] = {}
        for (*key, size), repeats in sorted(values.items()):
            self._curves.setdefault(tuple(key), {})[size] = Spread.of(repeats)

    def has(self, experiment: str, stack: Stack) -> bool:
        return any(key[:2] == (experiment, stack.name) for key in self._curves)

    def curve(self, experiment: str, stack: Stack, quantity: str) -> dict[int, Spread]:
        return self._curves[experiment, stack.name, quantity]

    def small(self, stack: Stack, quantity: str) -> float:
        return self.curve("small", stack, quantity)[8].median

    def durations(self, name: str, stack: Stack) -> dict[int, Spread]:
        """One of CURVES as the time that a message takes, so that less is always better."""
        experiment, quantity = CURVES[name]
        curve = self.curve(experiment, stack, quantity)
        if quantity == LATENCY:
            return curve
        return {size: Spread(*(1e6 / r for r in reversed(rates))) for size, rates in curve.items()}


def slower_sizes(times: Times, curve: str) -> list[int]:
    """Where even weft's better quartile is slower than some rxm's worse one."""
    rivals = [times.durations(curve, stack) for stack in RXM]
    return [
        size
        for size, weft in times.durations(curve, WEFT).items()
        if any(weft.low > rival[size].high for rival in rivals)
    ]


def cliffs(times: Times, curve: str) -> list[int]:
    points = times.durations(curve, WEFT).items()
    return [
        size
        for (last_size, last), (size, this) in itertools.pairwise(points)
        if this.low > last.high * CLIFF * size / max(last_size, 1)
    ]


def targets(times: Times) -> Iterator[Target]:
    def overhead() -> tuple[str, bool]:
        weft = times.small(WEFT, ABOVE_RAW)
        rxm = min(times.small(stack, ABOVE_RAW) for stack in RXM)
        return f"{weft * 1000:.0f} ns against {rxm * 1000:.0f} ns", weft <= rxm / 3

    def rate() -> tuple[str, bool]:
        of_raw = times.small(WEFT, OF_RAW)
        of_rxm = of_raw / max(times.small(stack, OF_RAW) for stack in RXM)
        return f"{of_rxm:.2f} times; {of_raw:.0%}", of_rxm >= 2 or of_raw >= 0.85

    def bandwidth() -> tuple[str, bool]:
        share = min(times.curve("large", WEFT, OF_RAW)[size].median for size in LARGE)
        return f"{share:.0%} at worst", share >= 0.95

    def nowhere(found: Mapping[str, list[int]]) -> tuple[str, bool]:
        places = [f"{name} at {', '.join(map(size_name, at))}" for name, at in found.items() if at]
        return "; ".join(places) or "none", not places

    yield Target("8-byte latency above raw verbs", "a third of the faster rxm's", overhead)
    yield Target("8-byte message rate", "twice the faster rxm's, or 85% of raw verbs", rate)
    yield Target("Bandwidth from 1 MiB, unregistered", "95% of raw RDMA read", bandwidth)
    yield Target(
        "Sizes slower than rxm, beyond the spread",
        "none",
        lambda: nowhere({name: slower_sizes(times, name) for name in CURVES}),
    )
    yield Target("Cliffs", "none", lambda: nowhere({name: cliffs(times, name) for name in CURVES}))


def _small(times: Times) -> str:
    # The heading, the quantity, its scale and its decimals.
    columns = (
        ("Median, ns", LATENCY, 1e3, 0),
        ("99%, ns", "p99_us", 1e3, 0),
        ("Above raw, ns", ABOVE_RAW, 1e3, 0),
        ("Million a second", RATE, 1e-6, 2),
        ("Rate, % of raw", OF_RAW, 100, 0),
    )

    def cells(experiment: str, stack: Stack) -> Iterator[str]:
        for _, quantity, scale, decimals in columns:
            if times.has(experiment, stack):
                yield times.curve(experiment, stack, quantity)[8].scaled(scale).text(decimals)
            else:
                yield MISSING

    rows = [(RAW.name, "queue pair", *cells("small", RAW))]
    rows += [(stack.name, "RDM, tagged", *cells("small", stack)) for stack in (WEFT, *RXM)]
    rows += [(stack.name, "MSG", *cells("direct", stack)) for stack in (WEFT, *VERBS)]
    return table(("Stack", "Endpoint", *(column[0] for column in columns)), rows)


def _large(times: Times) -> str:
    def cell(stack: Stack, size: int) -> str:
        if not times.has("large", stack):
            return MISSING
        rate = times.curve("large", stack, RATE)[size].scaled(size / 1e6)
        return f"{rate.text(0)} ({times.curve('large', stack, OF_RAW)[size].median:.0%})"

    shown = (RAW, WEFT, *RXM)
    return table(
        ("Size", "Raw RDMA read", *(stack.name for stack in shown[1:])),
        ((size_name(size), *(cell(stack, size) for stack in shown)) for size in LARGE),
    )


def _netpipe(times: Times) -> str:
    def cell(stack: Stack, size: int) -> str:
        if not (times.has("netpipe", stack) and times.has("netpipe", WEFT)):
            return MISSING
        this, weft = (times.curve("netpipe", each, LATENCY)[size] for each in (stack, WEFT))
        return this.text(2) + ("" if stack == WEFT else f" ({this.median / weft.median:.2f})")

    shown = (WEFT, *RXM, UCX)
    return table(
        ("Size", *(stack.name for stack in shown)),
        ((size_name(size), *(cell(stack, size) for stack in shown)) for size in NETPIPE_ROWS),
    )


def _plots(times: Times, device: str, folder: Path) -> str:
    images = []
    for name, (experiment, quantity) in CURVES.items():
        curves = {
            stack.name: {
                size: spread.scaled(size / 1e6 if quantity == RATE else 1)
                for size, spread in times.curve(experiment, stack, quantity).items()
            }
            for stack in (WEFT, *RXM, RAW, UCX)
            if times.has(experiment, stack)
        }
        if curves:
            title = f"Tagged messages on {device}: {name}"
            path = folder / f"{name.lower()}.svg"
            plots.draw(path, title, "MB/s" if quantity == RATE else "one-way microseconds", curves)
            images.append(f"![{title}]({folder.name}/{path.name})")
    return "\n\n".join(images)


def blocks(figures: Mapping[str, Any], plot_folder: Path) -> dict[str, str]:
    times = Times(figures["samples"])
    setting = f"On {figures['device']}; {figures['machine']}; {figures['repeats']} repeats."
    if figures["busy"] > QUIET:
        setting += f" **Unreliable: other work used {figures['busy']:.0%} of the machine.**"
    return {
        "time targets": f"{setting}\n\n{verdicts(targets(times))}",
        "small messages": _small(times),
        "large messages": _large(times),
        "netpipe": _netpipe(times),
        "plots": _plots(times, figures["device"], plot_folder),
    }
