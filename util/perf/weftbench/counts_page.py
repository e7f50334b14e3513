"""The tables of the exact figures, and their targets."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from . import basket_page
from .basket_page import ALL_CODE, OWN_CODE, STEEPEST_STEP, Part, shares, step_factor
from .counts import DEEP, LOCAL_PEERS, MANY_PEERS, PINNED_PEERS, Counts
from .loops import MATCHING_LOOPS, STEPS
from .page import MISSING, Judgement, Target, table, verdicts
from .stacks import RXM, UCX, VERBS, WEFT, WEFT_ON_NEW, Stack

MEBIBYTE = 1 << 20


def _at_most(figure: float, limit: float, form: str = "{:,.0f}") -> Judgement:
    return form.format(figure), figure <= limit


def _worst(factors: Mapping[str, float], missed: Sequence[str]) -> Judgement:
    figure = f"{max(factors.values()):.2f} times at worst"
    if missed:
        figure += "; missed by " + ", ".join(f"`{loop}`" for loop in missed)
    return figure, not missed


def _each_below(counts: Counts, part: Part, rivals: Sequence[Stack]) -> Judgement:
    found = shares(counts, part, rivals)
    return _worst(found, [loop for loop, share in found.items() if share >= 1])


def _beside(counts: Counts, loop: str, base: str, limit: float) -> Judgement:
    this, other = counts.of(WEFT, loop), counts.of(WEFT, base)
    figure, met = _at_most(this.own / other.own, limit, "{:.2f} times")
    return f"{figure} (all code: {this.total / other.total:.2f})", met


def _pinned_target(counts: Counts) -> Target:
    def judge() -> Judgement:
        most = max(counts.pinned[WEFT.name, peers] for peers in PINNED_PEERS)
        return _at_most(most / MEBIBYTE, 4, "{:.2f} MiB")

    return Target("Memory pinned by an endpoint", "at most 4 MiB", judge)


def softnic_targets(counts: Counts) -> Iterator[Target]:
    def own(loop: str, limit: int) -> Judgement:
        return _at_most(counts.of(WEFT, loop).own, limit)

    def steps() -> Judgement:
        factors = {above: step_factor(counts, below, above) for below, above in STEPS}
        return _worst(factors, [loop for loop, rise in factors.items() if rise > STEEPEST_STEP])

    def matching() -> Judgement:
        def growth(loop: str) -> float:
            deep, shallow = counts.of(WEFT, loop, DEEP), counts.of(WEFT, loop)
            return (deep.own + deep.libc) / (shallow.own + shallow.libc)

        return _at_most(max(map(growth, MATCHING_LOOPS)), 1.5, "{:.2f} times at worst")

    def empty_read() -> Judgement:
        few, many = (counts.of(WEFT, "empty-read", peers=n).own for n in (1, MANY_PEERS))
        return f"{few:.0f} and {many:.0f}", max(few, many) <= 50

    below_ucx = partial(_each_below, counts, OWN_CODE, (UCX,))
    yield Target("Each row of the basket", "below UCX", below_ucx)
    for measure, loop, most in (("8-byte inject", "plain", 300), ("MPICH's calls", "mpich", 450)):
        yield Target(measure, f"at most {most}", partial(own, loop, most))
    for measure, loop, base, limit in (
        ("Open MPI's calls", "open-mpi", "plain", 1.25),
        ("Inject to 128 peers in turn", "peers", "plain", 1.15),
        ("Each of two threads", "two-threads", "thread-safe", 1.05),
    ):
        judge = partial(_beside, counts, loop, base, limit)
        yield Target(measure, f"{limit} times `{base}`", judge)
    yield Target("Each step in size", f"{STEEPEST_STEP} times the size below", steps)
    yield Target(f"Matching among {DEEP:,}, with libc", "1.5 times depth one", matching)
    yield Target(f"Empty read, 1 and {MANY_PEERS:,} peers", "at most 50", empty_read)
    yield _pinned_target(counts)


def verbs_targets(counts: Counts) -> Iterator[Target]:
    def direct() -> Judgement:
        weft = counts.of(WEFT, "direct").own
        upstream = min(counts.of(stack, "direct").own for stack in VERBS)
        return f"{weft:.0f} against {upstream:.0f}", weft <= upstream / 2

    measure = "Each row of the basket, all user-space code"
    yield Target(measure, "below the better rxm", partial(_each_below, counts, ALL_CODE, RXM))
    yield Target(measure, "aim: below UCX", partial(_each_below, counts, ALL_CODE, (UCX,)))
    yield Target("Direct MSG send and receive, own code", "half of upstream `verbs`", direct)
    yield _pinned_target(counts)


def shm_targets(counts: Counts) -> Iterator[Target]:
    def empty_read() -> Judgement:
        few, many = (counts.of(WEFT, "empty-after-traffic", peers=n).own for n in (1, LOCAL_PEERS))
        return f"{many / few:.2f} times; {many:.0f} against {few:.0f}", many <= 1.5 * few

    yield Target("8-byte inject", "at most 250", lambda: _at_most(counts.of(WEFT).own, 250))
    yield Target(f"Empty read, {LOCAL_PEERS} local peers", "1.5 times one peer's", empty_read)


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


def _pinned(counts: Counts) -> str:
    def cell(name: str, peers: int) -> str:
        size = counts.pinned.get((name, peers))
        return MISSING if size is None else f"{size / MEBIBYTE:,.2f} MiB"

    return table(
        ("Stack", "Device", *(f"Peers: {peers}" for peers in PINNED_PEERS)),
        (
            (name, counts.device, *(cell(name, peers) for peers in PINNED_PEERS))
            for name in dict.fromkeys(name for name, _ in counts.pinned)
        ),
    )


def blocks(device: str, figures: Mapping[str, Any]) -> dict[str, str]:
    """No block mixes the figures of two devices, so that either can be measured alone."""
    counts = Counts(figures)
    if device == "softnic":
        return {
            "basket": basket_page.on_softnic(counts),
            "steps": basket_page.steps(counts),
            "count targets": f"Own code, on softnic:\n\n{verdicts(softnic_targets(counts))}",
            "variants": _variants(counts),
            "pinned memory": _pinned(counts),
        }
    if device == "shm":
        return {
            "count targets in shm": f"Own code:\n\n{verdicts(shm_targets(counts))}",
            "basket in shm": basket_page.in_shared_memory(counts),
        }
    return {
        "basket on verbs": basket_page.on_verbs(counts),
        "count targets on verbs": f"On {counts.device}:\n\n{verdicts(verbs_targets(counts))}",
        "path length": _breakdown(counts),
        "pinned memory on verbs": _pinned(counts),
    }
