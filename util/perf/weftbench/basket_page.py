"""The tables of the basket and of the steps in size, and the check against the recorded counts."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from .counts import RECORDED, RIVALS, SHM_RIVALS, Counts
from .loops import COMPARED, MPI_LOOPS, SHM_LOOPS, STEPS, Cost
from .page import MISSING, block_of, table
from .process import Failure
from .stacks import WEFT, Stack

Part = Callable[[Cost], float]
OWN_CODE: Part = attrgetter("own")
ALL_CODE: Part = attrgetter("total")

STEEPEST_STEP = 1.3
MOST_RISE = 1.05  # Of a count over the recorded one.


def shares(counts: Counts, part: Part, rivals: Sequence[Stack]) -> dict[str, float]:
    """weft's count as a share of the best rival's, for each loop that every stack has."""
    return {
        loop: part(counts.of(WEFT, loop)) / min(part(counts.of(rival, loop)) for rival in rivals)
        for loop in COMPARED
    }


def step_factor(counts: Counts, below: str, above: str) -> float:
    return counts.of(WEFT, above).own / counts.of(WEFT, below).own


def _basket(
    counts: Counts, part: Part, loops: Iterable[str], rivals: Sequence[Stack] = RIVALS
) -> str:
    """UCX is the first of `rivals`."""
    ucx = rivals[0]

    def row(loop: str) -> Sequence[str]:
        shown = (WEFT, *rivals)
        found = {stack: part(counts.of(stack, loop)) for stack in shown if counts.has(stack, loop)}
        figures = [f"{found[stack]:,.0f}" if stack in found else MISSING for stack in shown]
        weft = found.pop(WEFT, None)
        if weft is None or not found:
            return f"`{loop}`", *figures, MISSING, MISSING
        share = f"{weft / found[ucx]:.2f}" if ucx in found else MISSING
        winners = ", ".join(stack.name for stack, count in found.items() if count <= weft)
        return f"`{loop}`", *figures, share, f"**loses to {winners}**" if winners else "ahead"

    headings = ("Loop", WEFT.name, *(stack.name for stack in rivals), "weft ÷ UCX", "Result")
    return table(headings, map(row, loops))


def on_softnic(counts: Counts) -> str:
    return f"Own code, on {counts.device}:\n\n{_basket(counts, OWN_CODE, RECORDED)}"


def on_verbs(counts: Counts) -> str:
    return f"All user-space code, on {counts.device}:\n\n{_basket(counts, ALL_CODE, COMPARED)}"


def in_shared_memory(counts: Counts) -> str:
    return f"Own code:\n\n{_basket(counts, OWN_CODE, (*SHM_LOOPS, *MPI_LOOPS), SHM_RIVALS)}"


def steps(counts: Counts) -> str:
    def row(below: str, above: str) -> Sequence[str]:
        names = f"`{below}`", f"`{above}`"
        if not (counts.has(WEFT, below) and counts.has(WEFT, above)):
            return *names, MISSING, MISSING, MISSING
        figures = (f"{counts.of(WEFT, loop).own:,.0f}" for loop in (below, above))
        factor = step_factor(counts, below, above)
        return *names, *figures, f"**{factor:.2f}**" if factor > STEEPEST_STEP else f"{factor:.2f}"

    return table(("From", "To", "Before", "After", "Factor"), (row(*step) for step in STEPS))


def recorded_counts(text: str) -> dict[str, int]:
    """weft's column of the page's basket."""
    rows = re.findall(r"^\| `(\S+)` \| ([1-9][\d,]*) \|", block_of(text, "basket"), re.MULTILINE)
    found = {loop: int(count.replace(",", "")) for loop, count in rows}
    if missing := [loop for loop in RECORDED if loop not in found]:
        raise Failure(f"the page's basket records no count for {', '.join(missing)}")
    return found


def check(counts: Counts, recorded: Mapping[str, int]) -> tuple[str, list[str]]:
    """Returns the counts beside the recorded ones, and a complaint for each that has risen."""
    rows, complaints = [], []
    for loop in RECORDED:
        then = recorded[loop]
        if not counts.has(WEFT, loop):
            rows.append((f"`{loop}`", f"{then:,}", MISSING, MISSING))
            complaints.append(f"{loop} was not measured")
            continue
        now = counts.of(WEFT, loop).own
        rise = now / then - 1
        rows.append((f"`{loop}`", f"{then:,}", f"{now:,.0f}", f"{rise:+.1%}"))
        if now > then * MOST_RISE:
            complaints.append(f"{loop} costs {now:,.0f}, {rise:.1%} above the recorded {then:,}")
    return table(("Loop", "Recorded", "Now", "Change"), rows), complaints
