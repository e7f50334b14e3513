"""The tables and plots of the timed figures, and their targets."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from . import plots
from .page import MISSING, TIE, Judgement, Outcome, Target, size_name, table, verdicts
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

    @property
    def width(self) -> float:
        """What follows the ± sign."""
        return abs(self.high - self.low) / 2

    def ties_with(self, other: "Spread") -> bool:
        """A difference is as uncertain as its two figures together."""
        return abs(self.median - other.median) < self.width + other.width

    def exceeds(self, other: "Spread") -> bool:
        return self.median > other.median and not self.ties_with(other)

    def text(self, decimals: int) -> str:
        return f"{self.median:,.{decimals}f} ±{self.width:,.{decimals}f}"


def exactly(value: float) -> Spread:
    return Spread(value, value, value)


def at_least(figure: Spread, goal: Spread) -> Outcome:
    return TIE if figure.ties_with(goal) else figure.median >= goal.median


def worst_of(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=(False, TIE, True).index)


def best_of(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=(False, TIE, True).index)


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

    def small(self, stack: Stack, quantity: str) -> Spread:
        return self.curve("small", stack, quantity)[8]

    def durations(self, name: str, stack: Stack) -> dict[int, Spread]:
        """One of CURVES as the time that a message takes, so that less is always better."""
        experiment, quantity = CURVES[name]
        curve = self.curve(experiment, stack, quantity)
        if quantity == LATENCY:
            return curve
        return {size: Spread(*(1e6 / r for r in reversed(rates))) for size, rates in curve.items()}


def slower_sizes(times: Times, curve: str) -> list[int]:
    """Where weft is slower than some rxm, and it is no tie."""
    rivals = [times.durations(curve, stack) for stack in RXM]
    return [
        size
        for size, weft in times.durations(curve, WEFT).items()
        if any(weft.exceeds(rival[size]) for rival in rivals)
    ]


def cliffs(times: Times, curve: str) -> list[int]:
    points = times.durations(curve, WEFT).items()
    return [
        size
        for (last_size, last), (size, this) in itertools.pairwise(points)
        if this.exceeds(last.scaled(CLIFF * size / max(last_size, 1)))
    ]


def targets(times: Times) -> Iterator[Target]:
    median = attrgetter("median")

    def overhead() -> Judgement:
        weft = times.small(WEFT, ABOVE_RAW)
        rxm = min((times.small(stack, ABOVE_RAW) for stack in RXM), key=median)
        figure = f"{weft.median * 1000:.0f} ns against {rxm.median * 1000:.0f} ns"
        return figure, at_least(rxm.scaled(1 / 3), weft)

    def rate() -> Judgement:
        weft = times.small(WEFT, OF_RAW)
        rxm = max((times.small(stack, OF_RAW) for stack in RXM), key=median)
        figure = f"{weft.median / rxm.median:.2f} times; {weft.median:.0%}"
        return figure, best_of(at_least(weft, goal) for goal in (rxm.scaled(2), exactly(0.85)))

    def at_each_size(figure: str, outcomes: Mapping[int, Outcome]) -> Judgement:
        for word, kind in (("missed", False), ("a tie", TIE)):
            if sizes := [size for size, outcome in outcomes.items() if outcome == kind]:
                figure += f"; {word} at {', '.join(map(size_name, sizes))}"
        return figure, worst_of(outcomes.values())

    def beside_rxm() -> Judgement:
        weft, *rivals = (times.curve("large", stack, RATE) for stack in (WEFT, *RXM))
        share = min(weft[size].median / rxm[size].median for size in LARGE for rxm in rivals)
        return at_each_size(
            f"{share:.2f} times at worst",
            {size: worst_of(at_least(weft[size], rxm[size]) for rxm in rivals) for size in LARGE},
        )

    def beside_raw_reads() -> Judgement:
        shares = times.curve("large", WEFT, OF_RAW)
        return at_each_size(
            f"{min(shares[size].median for size in LARGE):.0%} at worst",
            {size: at_least(shares[size], exactly(0.95)) for size in LARGE},
        )

    def nowhere(found: Mapping[str, list[int]]) -> Judgement:
        places = [f"{name} at {', '.join(map(size_name, at))}" for name, at in found.items() if at]
        return "; ".join(places) or "none", not places

    yield Target("8-byte latency above raw verbs", "a third of the faster rxm's", overhead)
    yield Target("8-byte message rate", "twice the faster rxm's, or 85% of raw verbs", rate)
    bandwidth = f"Bandwidth from {size_name(LARGE[0])}, unregistered"
    yield Target(bandwidth, "not below rxm", beside_rxm)
    yield Target(bandwidth, "aim: 95% of raw RDMA read", beside_raw_reads)
    yield Target(
        "Sizes slower than rxm, beyond the spread",
        "none",
        lambda: nowhere({name: slower_sizes(times, name) for name in CURVES}),
    )
    yield Target("Cliffs", "none", lambda: nowhere({name: cliffs(times, name) for name in CURVES}))


def _tie_mark(times: Times, experiment: str, stack: Stack, quantity: str, size: int) -> str:
    """Marks another stack's figure that ties with weft's."""
    if stack == WEFT or not times.has(experiment, WEFT):
        return ""
    this, weft = (times.curve(experiment, each, quantity)[size] for each in (stack, WEFT))
    return f", {TIE}" if this.ties_with(weft) else ""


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
                figure = times.curve(experiment, stack, quantity)[8].scaled(scale).text(decimals)
                yield figure + _tie_mark(times, experiment, stack, quantity, 8)
            else:
                yield MISSING

    rows = [(RAW.name, "queue pair", *cells("small", RAW))]
    rows += [(stack.name, "RDM, tagged", *cells("small", stack)) for stack in (WEFT, *RXM)]
    rows += [(stack.name, "MSG", *cells("direct", stack)) for stack in (WEFT, *VERBS)]
    return table(("Stack", "Endpoint", *(column[0] for column in columns)), rows)


def _large(times: Times) -> str:
    def cell(stack: Stack, size: int) -> str:
        if not times.has("large", stack) or size not in times.curve("large", stack, RATE):
            return MISSING
        rate = times.curve("large", stack, RATE)[size].scaled(size / 1e6)
        share = times.curve("large", stack, OF_RAW)[size].median
        return f"{rate.text(0)} ({share:.0%}){_tie_mark(times, 'large', stack, RATE, size)}"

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
        ratio = "" if stack == WEFT else f" ({this.median / weft.median:.2f})"
        return this.text(2) + ratio + _tie_mark(times, "netpipe", stack, LATENCY, size)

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


def load_warning(busy: float) -> str:
    return f" **Unreliable: other work used {busy:.0%} of the machine.**" if busy > QUIET else ""


def blocks(figures: Mapping[str, Any], plot_folder: Path) -> dict[str, str]:
    times = Times(figures["samples"])
    setting = f"On {figures['device']}; {figures['machine']}; {figures['repeats']} repeats."
    setting += load_warning(figures["busy"])
    return {
        "time targets": f"{setting}\n\n{verdicts(targets(times))}",
        "small messages": _small(times),
        "large messages": _large(times),
        "netpipe": _netpipe(times),
        "plots": _plots(times, figures["device"], plot_folder),
    }
