"""The tables of the exact figures, and their targets."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from .counts import DEEP, MANY_PEERS, PINNED_PEERS
from .loops import MATCHING_LOOPS, Cost
from .page import MISSING, Target, table, verdicts
from .stacks import RXM, UCX, VERBS, WEFT, WEFT_ON_NEW, Stack

MEBIBYTE = 1 << 20
DEVICE_NAMES = {"softnic": "softnic", "soft-roce": "Soft-RoCE", "siw": "siw",
                "hardware": "the RDMA device"}


class Counts:
    """One device's figures. Asking for one that wasn't measured raises KeyError."""

    def __init__(self, figures: Mapping[str, Any]) -> None:
        self.device = DEVICE_NAMES[figures["device"]]
        self.costs = {tuple(key): Cost(**cost) for key, cost in figures["costs"]}
        self.pinned: dict[tuple[Any, ...], int] = {tuple(k): size for k, size in figures["pinned"]}

    def of(self, stack: Stack, loop: str = "plain", depth: int = 1, peers: int = 1) -> Cost:
        return self.costs[stack.name, loop, depth, peers]


def targets(softnic: Counts, verbs: Counts) -> Iterator[Target]:
    def at_most(figure: float, limit: float, form: str = "{:,.0f}") -> tuple[str, bool]:
        return form.format(figure), figure <= limit

    def below_ucx() -> tuple[str, bool]:
        weft, ucx = verbs.of(WEFT).total, verbs.of(UCX).total
        return f"{weft:,.0f} against {ucx:,.0f}", weft < ucx

    def beside_plain(loop: str, limit: float) -> tuple[str, bool]:
        mpi, plain = verbs.of(WEFT, loop), verbs.of(WEFT)
        figure, met = at_most(mpi.own / plain.own, limit, "{:.2f} times")
        return f"{figure} (all code: {mpi.total / plain.total:.2f})", met

    def matching() -> tuple[str, bool]:
        def growth(loop: str) -> float:
            deep, shallow = softnic.of(WEFT, loop, DEEP), softnic.of(WEFT, loop)
            return (deep.own + deep.libc) / (shallow.own + shallow.libc)

        return at_most(max(map(growth, MATCHING_LOOPS)), 1.5, "{:.2f} times at worst")

    def empty_read() -> tuple[str, bool]:
        few, many = (softnic.of(WEFT, "empty-read", peers=n).own for n in (1, MANY_PEERS))
        return f"{few:.0f} and {many:.0f}", max(few, many) <= 50

    def direct() -> tuple[str, bool]:
        weft = verbs.of(WEFT, "direct").own
        upstream = min(verbs.of(stack, "direct").own for stack in VERBS)
        return f"{weft:.0f} against {upstream:.0f}", weft <= upstream / 2

    def pinned() -> tuple[str, bool]:
        most = max(on.pinned[WEFT.name, n] for on in (softnic, verbs) for n in PINNED_PEERS)
        return at_most(most / MEBIBYTE, 4, "{:.2f} MiB")

    on = f"on {verbs.device}"
    yield Target(f"Own code, {on}", "at most 400", lambda: at_most(verbs.of(WEFT).own, 400))
    yield Target(f"All user-space code, {on}", "fewer than UCX", below_ucx)
    for mpi, loop, limit in (("Open MPI", "open-mpi", 1.25), ("MPICH", "mpich", 1.75)):
        goal = f"{limit} times the plain loop"
        yield Target(f"{mpi}'s calls, own code, {on}", goal, partial(beside_plain, loop, limit))
    yield Target(f"Matching among {DEEP:,}, on softnic", "1.5 times depth one", matching)
    yield Target(f"Empty read, 1 and {MANY_PEERS:,} peers, on softnic", "at most 50", empty_read)
    yield Target(f"Direct MSG send and receive, {on}", "half of upstream `verbs`", direct)
    yield Target("Memory pinned by an endpoint", "at most 4 MiB", pinned)


def _breakdown(counts: Counts) -> str:
    rows = [
        *((stack, "plain") for stack in (WEFT, WEFT_ON_NEW, UCX, *RXM)),
        *((WEFT, loop) for loop in ("open-mpi", "mpich")),
        *((stack, "direct") for stack in (WEFT, *VERBS)),
    ]

    def cells(stack: Stack, loop: str) -> Sequence[str]:
        try:
            cost = counts.of(stack, loop)
        except KeyError:
            return [MISSING] * 7
        parts = (cost.own, cost.libc, cost.device, cost.loop, cost.total)
        return [*(f"{part:,.0f}" for part in parts), f"{cost.locked:.1f}", f"{cost.late_reads:.2f}"]

    headings = ("Loop", "Stack", "Own code", "libc", "Driver", "Loop", "In all", "Locked", "Late")
    return f"On {counts.device}:\n\n" + table(
        headings, ((f"`{loop}`", stack.name, *cells(stack, loop)) for stack, loop in rows)
    )


def _variants(counts: Counts) -> str:
    rows = [(f"`{loop}`", loop, 1, 1) for loop in ("plain", "open-mpi", "mpich")]
    for loop in MATCHING_LOOPS:
        rows += [(f"`{loop}`, depth {depth:,}", loop, depth, 1) for depth in (1, DEEP)]
    rows.append(("`empty-read`, 1 peer", "empty-read", 1, 1))
    rows.append((f"`empty-read`, {MANY_PEERS:,} peers", "empty-read", 1, MANY_PEERS))

    def cell(stack: Stack, loop: str, depth: int, peers: int) -> str:
        cost = counts.costs.get((stack.name, loop, depth, peers))
        return f"{cost.own:,.0f} + {cost.libc:,.0f}" if cost else MISSING

    shown = (WEFT, *RXM, UCX)
    return table(
        ("Loop", *(stack.name for stack in shown)),
        ((row[0], *(cell(stack, *row[1:]) for stack in shown)) for row in rows),
    )


def _pinned(*devices: Counts) -> str:
    def cell(counts: Counts, name: str, peers: int) -> str:
        size = counts.pinned.get((name, peers))
        return MISSING if size is None else f"{size / MEBIBYTE:,.2f} MiB"

    return table(
        ("Stack", "Device", *(f"Peers: {peers}" for peers in PINNED_PEERS)),
        (
            (name, counts.device, *(cell(counts, name, peers) for peers in PINNED_PEERS))
            for counts in devices
            for name in dict.fromkeys(name for name, _ in counts.pinned)
        ),
    )


def blocks(figures: Mapping[str, Any]) -> dict[str, str]:
    softnic, verbs = Counts(figures["softnic"]), Counts(figures["verbs"])
    return {
        "count targets": verdicts(targets(softnic, verbs)),
        "path length": _breakdown(verbs),
        "variants": _variants(softnic),
        "pinned memory": _pinned(verbs, softnic),
    }
