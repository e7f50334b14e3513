"""Takes the exact figures: instructions and pinned memory. They don't depend on the load.

Run as a module, with a build tree, it measures on the device that weft-run has selected.
"""

import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import loops, stacks
from .process import Failure, output_of
from .stacks import RXM, UCX, VERBS, WEFT, WEFT_ON_NEW, Stack

DEEP = 10_000
MANY_PEERS = 1_000
PINNED_PEERS = (1, 16, 64)


def _rows(device: str) -> Iterator[tuple[Stack, loops.Loop]]:
    def row(stack: Stack, name: str, **more: int) -> tuple[Stack, loops.Loop]:
        return stack, loops.Loop(name, stack.provider, **more)

    yield from (row(stack, "direct") for stack in (WEFT, *VERBS))
    if device != "softnic":
        # The rest is slow under emulation, and a stack's own code hardly differs by device.
        yield from (row(stack, "plain") for stack in (WEFT, WEFT_ON_NEW, UCX, *RXM))
        yield from (row(WEFT, name) for name in ("open-mpi", "mpich"))
        return
    for stack in (WEFT, *RXM):
        yield from (row(stack, name) for name in ("plain", "open-mpi", "mpich", "empty-read"))
        for name in loops.MATCHING_LOOPS:
            yield from (row(stack, name, depth=depth) for depth in (1, DEEP))
    yield row(UCX, "plain")
    yield row(WEFT, "empty-read", peers=MANY_PEERS)


def _cost(build: Path, stack: Stack, loop: loops.Loop) -> loops.Cost:
    return loops.run(build, loop, stack.environment())[0]


def _measure_here(build: Path) -> dict[str, Any]:
    device = os.environ["WEFT_DEVICE"]
    figures: dict[str, Any] = {"device": device, "costs": [], "pinned": [], "failures": []}
    rows = [row for row in _rows(device) if stacks.is_available(row[0])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [(*row, pool.submit(_cost, build, *row)) for row in rows]
    for stack, loop, run in runs:
        try:
            key = [stack.name, loop.name, loop.depth, loop.peers]
            figures["costs"].append([key, asdict(run.result())])
        except Failure as failure:
            figures["failures"].append(f"{stack.name}, {loop.name}, on {device}: {failure}")
    for stack in filter(stacks.is_available, (WEFT, *RXM) if device == "softnic" else (WEFT,)):
        # With 64 endpoints in one process, rxm stalls on softnic.
        for peers in PINNED_PEERS if stack == WEFT else PINNED_PEERS[:2]:
            try:
                pinned = loops.pinned_bytes(build, stack.provider, peers, stack.environment())
                figures["pinned"].append([[stack.name, peers], pinned])
            except Failure as failure:
                figures["failures"].append(f"{stack.name}, pinned memory, on {device}: {failure}")
    return figures


def measure(build: Path) -> dict[str, Any]:
    """Measures on softnic, and then on this machine's RDMA device or in a Soft-RoCE guest."""
    run = build / "util/run/weft-run"
    here = ("env", f"PYTHONPATH={Path(__file__).parents[1]}", sys.executable, "-B", "-m", __name__)
    guest = () if stacks.has_rdma_device() else (stacks.SOURCE / "test/vm/run", "--timeout", 1800)
    for stack in (WEFT_ON_NEW, UCX, *RXM, *VERBS):
        stacks.is_available(stack)  # Installs what is missing, which a guest can't do.
    figures: dict[str, Any] = {"failures": []}
    for name, launcher in (("softnic", (run, "--soft")), ("verbs", (*guest, run))):
        print(f"bench: counting instructions on {name}", file=sys.stderr)
        figures[name] = json.loads(output_of((*launcher, *here, build), timeout=2000))
        figures["failures"] += figures[name].pop("failures")
    return figures


if __name__ == "__main__":
    print(json.dumps(_measure_here(Path(sys.argv[1]))))
