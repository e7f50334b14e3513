"""The tables of shared memory's times, and their targets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .page import MISSING, VERDICTS, table
from .shm_times import CONTESTS, FIGURES, OPEN_MPI, Figure, Repeat
from .stacks import Stack
from .times_page import Spread, at_least, exactly, load_warning, worst_of

AIM = 1.2

# Each has a table, and a verdict on each figure.
GROUPS = {
    f"Under {OPEN_MPI}": [OPEN_MPI],
    "With `weft-perf`": [name for name in CONTESTS if name != OPEN_MPI],
}


class Repeats:
    """Asking for a figure that wasn't measured raises KeyError."""

    def __init__(self, samples: Sequence[Sequence[Any]]) -> None:
        self._repeats: dict[tuple[str, str], list[Repeat]] = {
            (contest, figure): repeats for contest, figure, repeats in samples
        }

    def value(self, contest: str, figure: Figure, stack: Stack) -> Spread:
        repeats = self._repeats[contest, figure.name]
        return Spread.of([repeat[stack.name] * figure.scale for repeat in repeats])

    def lead(self, contest: str, figure: Figure, rival: Stack) -> Spread:
        """How many times as fast weft was as the rival, within each repeat."""
        weft = CONTESTS[contest][0]
        power = -1 if figure.pattern == "latency" else 1
        repeats = self._repeats[contest, figure.name]
        return Spread.of([(each[weft.name] / each[rival.name]) ** power for each in repeats])


def verdict_rows(repeats: Repeats) -> Iterator[Sequence[str]]:
    for group, contests in GROUPS.items():
        rivals = [(contest, rival) for contest in contests for rival in CONTESTS[contest][1:]]
        for figure in FIGURES:
            try:
                leads = {rival.name: repeats.lead(name, figure, rival) for name, rival in rivals}
            except KeyError:
                yield group, figure.name, MISSING, MISSING, "not measured", "not measured"
                continue
            best = min(leads, key=lambda name: leads[name].median)
            outcomes = (
                worst_of(at_least(lead, exactly(goal)) for lead in leads.values())
                for goal in (1, AIM)
            )
            yield group, figure.name, best, leads[best].text(2), *(VERDICTS[o] for o in outcomes)


def _figures(repeats: Repeats, contests: Sequence[str]) -> str:
    columns = [(contest, stack) for contest in contests for stack in CONTESTS[contest]]

    def heading(contest: str, stack: Stack) -> str:
        is_repeated = len(contests) > 1 and stack.provider == "weft"
        return f"{stack.name}, {contest}" if is_repeated else stack.name

    def cell(contest: str, figure: Figure, stack: Stack) -> str:
        try:
            text = repeats.value(contest, figure, stack).text(figure.decimals)
        except KeyError:
            return MISSING
        if stack.provider == "weft":
            return text
        return f"{text} ({repeats.lead(contest, figure, stack).median:.2f})"

    return table(
        ("Measure", *(heading(*column) for column in columns)),
        (
            (f"{figure.name}, {figure.unit}", *(cell(name, figure, of) for name, of in columns))
            for figure in FIGURES
        ),
    )


def blocks(figures: Mapping[str, Any]) -> dict[str, str]:
    repeats = Repeats(figures["samples"])
    setting = (
        f"{figures['machine']}; {figures['repeats']} repeats,"
        f" at a raw-verbs latency of about {figures['probe_us'] * 1000:.0f} ns."
    )
    headings = ("Run", "Measure", "Best rival", "weft's lead", "Level or better", f"Aim: {AIM}")
    verdicts = table(headings, verdict_rows(repeats))
    tables = (f"{group}:\n\n{_figures(repeats, contests)}" for group, contests in GROUPS.items())
    return {
        "shm time targets": f"{setting}{load_warning(figures['busy'])}\n\n{verdicts}",
        "shm times": "\n\n".join(tables),
    }
