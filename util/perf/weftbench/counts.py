"""Takes the exact figures: instructions and pinned memory. They don't depend on the load.

Run as a module, with a build tree and the name of a plan, it measures on the device that weft-run
has selected.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from . import loops, stacks
from .process import Failure, output_of
from .stacks import RXM, SHM, UCX, UCX_SHM, VERBS, WEFT, WEFT_ON_NEW, WEFT_SHM, Stack

DEEP = 10_000
MANY_PEERS = 1_000
LOCAL_PEERS = 255  # Of one rank, on a host that has 256.
PINNED_PEERS = (1, 16, 64)
RIVALS = (UCX, *RXM)
SHM_RIVALS = (UCX_SHM, *SHM)
RECORDED = (*loops.BASKET, *loops.MPI_LOOPS)  # What the check holds to the page's figures.
DEVICES = ("softnic", "shm", "verbs")  # Shared memory is counted as if it were one.
DEVICE_NAMES = {"softnic": "softnic", "soft-roce": "Soft-RoCE", "siw": "siw",
                "hardware": "the RDMA device"}

# Each message waits to land on such a device, and a guest is emulated as well. This is still a
# multiple of every stack's batches.
VERBS_MESSAGES = 256
LONGEST_SECONDS = 5400  # For one plan.

Row = tuple[Stack, loops.Loop]


class Counts:
    """One device's figures. Asking for one that wasn't measured raises KeyError."""

    def __init__(self, figures: Mapping[str, Any]) -> None:
        self.device = DEVICE_NAMES[figures["device"]]
        self.costs = {tuple(key): loops.Cost(**cost) for key, cost in figures["costs"]}
        self.pinned: dict[tuple[Any, ...], int] = {tuple(k): size for k, size in figures["pinned"]}

    def has(self, stack: Stack, loop: str) -> bool:
        return (stack.name, loop, 1, 1) in self.costs

    def of(self, stack: Stack, loop: str = "plain", depth: int = 1, peers: int = 1) -> loops.Cost:
        return self.costs[stack.name, loop, depth, peers]


@dataclass(frozen=True)
class Plan:
    rows: tuple[Row, ...]
    pinned: tuple[Stack, ...] = ()


def _rows(of: tuple[Stack, ...], *names: str, **more: int) -> Iterator[Row]:
    for name in names:
        for stack in of:
            loop = loops.Loop(name, stack.provider, shares_memory=stack.shares_memory)
            yield stack, replace(loop, **more)


def _softnic_rows() -> Iterator[Row]:
    yield from _rows((WEFT, *RIVALS), *loops.COMPARED)
    yield from _rows((WEFT,), "peers", "two-threads")
    yield from _rows((WEFT,), *(name for step in loops.STEPS for name in step))
    yield from _rows((WEFT, *RXM), *loops.MPI_LOOPS, "empty-read")
    for depth in (1, DEEP):
        yield from _rows((WEFT, *RXM), *loops.MATCHING_LOOPS, depth=depth)
    yield from _rows((WEFT,), "empty-read", peers=MANY_PEERS)


def _shm_rows() -> Iterator[Row]:
    yield from _rows((WEFT_SHM, *SHM_RIVALS), *loops.SHM_LOOPS)
    yield from _rows((WEFT_SHM, *SHM), *loops.MPI_LOOPS)
    for peers in (1, LOCAL_PEERS):
        yield from _rows((WEFT_SHM,), "empty-after-traffic", peers=peers)


def _verbs_rows() -> Iterator[Row]:
    # The rest is slow under emulation, and a stack's own code hardly differs by device.
    yield from _rows((WEFT, *RIVALS), *loops.COMPARED, messages=VERBS_MESSAGES)
    yield from _rows((WEFT_ON_NEW,), "plain", messages=VERBS_MESSAGES)
    yield from _rows((WEFT,), *loops.MPI_LOOPS, messages=VERBS_MESSAGES)
    yield from _rows((WEFT, *VERBS), "direct", messages=VERBS_MESSAGES)


PLANS = {
    "softnic": Plan(tuple(dict.fromkeys(_softnic_rows())), pinned=(WEFT, *RXM)),
    "shm": Plan(tuple(_shm_rows())),
    "verbs": Plan(tuple(_verbs_rows()), pinned=(WEFT,)),
    "check": Plan(tuple(_rows((WEFT,), *RECORDED))),
}


def _cost(build: Path, stack: Stack, loop: loops.Loop) -> loops.Cost:
    return loops.run(build, loop, stack.environment())[0]


def _measure_here(build: Path, plan: Plan) -> dict[str, Any]:
    device = os.environ["WEFT_DEVICE"]
    figures: dict[str, Any] = {"device": device, "costs": [], "pinned": [], "failures": []}
    rows = [row for row in plan.rows if stacks.is_available(row[0])]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [(*row, pool.submit(_cost, build, *row)) for row in rows]
    for stack, loop, run in runs:
        try:
            key = [stack.name, loop.name, loop.depth, loop.peers]
            figures["costs"].append([key, asdict(run.result())])
        except Failure as failure:
            figures["failures"].append(f"{stack.name}, {loop.name}, on {device}: {failure}")
    for stack in filter(stacks.is_available, plan.pinned):
        # With 64 endpoints in one process, rxm stalls on softnic.
        for peers in PINNED_PEERS if stack == WEFT else PINNED_PEERS[:2]:
            try:
                pinned = loops.pinned_bytes(build, stack.provider, peers, stack.environment())
                figures["pinned"].append([[stack.name, peers], pinned])
            except Failure as failure:
                figures["failures"].append(f"{stack.name}, pinned memory, on {device}: {failure}")
    return figures


def measure(build: Path, plan: str) -> Any:
    """Runs one of PLANS: "verbs" on this machine's RDMA device or in a guest, others on softnic."""
    run = build / "util/run/weft-run"
    launcher: tuple[object, ...] = (run, "--soft")
    if plan == "verbs":
        guest = (stacks.SOURCE / "test/vm/run", "--timeout", LONGEST_SECONDS)
        launcher = (run,) if stacks.has_rdma_device() else (*guest, run)
    for stack, _ in PLANS[plan].rows:
        stacks.is_available(stack)  # Installs what is missing, which a guest can't do.
    here = ("env", f"PYTHONPATH={Path(__file__).parents[1]}", sys.executable, "-B", "-m", __name__)
    # The guest's own limit comes first, because it can say more about why.
    return json.loads(output_of((*launcher, *here, build, plan), timeout=LONGEST_SECONDS + 200))


if __name__ == "__main__":
    print(json.dumps(_measure_here(Path(sys.argv[1]), PLANS[sys.argv[2]])))
