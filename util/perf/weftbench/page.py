"""Markdown for the figures, and the marked blocks of the page that hold it."""

import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

from .process import Failure

MISSING = "–"
TIE: Final = "tie"  # A timed difference that is smaller than its spread.

Outcome = bool | Literal["tie"]  # Whether a goal is met.
Judgement = tuple[str, Outcome]  # With the figure reached.
VERDICTS: Mapping[Outcome, str] = {True: "met", False: "**missed**", TIE: TIE}


@dataclass(frozen=True)
class Target:
    measure: str
    goal: str
    judge: Callable[[], Judgement]

    def cells(self) -> tuple[str, str, str, str]:
        try:
            figure, met = self.judge()
        except KeyError:
            return self.measure, self.goal, MISSING, "not measured"
        return self.measure, self.goal, figure, VERDICTS[met]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])


def verdicts(targets: Iterable[Target]) -> str:
    return table(("Measure", "Target", "Reached", "Verdict"), map(Target.cells, targets))


def size_name(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    count = len(re.findall(r"^processor", cpuinfo, re.MULTILINE))
    kind = "virtual CPUs" if " hypervisor" in cpuinfo else "CPUs"
    kernel = ".".join(platform.release().split(".")[:2])
    return f"{model[1] if model else platform.machine()}, {count} {kind}, Linux {kernel}"


def _around_block(text: str, name: str) -> tuple[str, str, str]:
    before, opening, rest = text.partition(f"<!-- {name} -->\n")
    block, closing, after = rest.partition("<!-- end -->")
    if not closing:
        raise Failure(f"the page has no block named '{name}'")
    return before + opening, block, closing + after


def block_of(text: str, name: str) -> str:
    """What lies between <!-- NAME --> and <!-- end -->."""
    return _around_block(text, name)[1]


def with_blocks(text: str, blocks: Mapping[str, str]) -> str:
    """Replaces the block of each name in `blocks`."""
    for name, block in blocks.items():
        before, _, after = _around_block(text, name)
        text = f"{before}\n{block}\n\n{after}"
    return text
