"""The software stacks that are compared, and how each is selected."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from .process import Skipped, output_of

SOURCE = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("WEFT_BUILD", "."))

# After many empty polls softnic would yield the CPU, and that would be measured too.
NO_YIELD = {"WEFT_SOFTNIC_YIELD": "0"}


@dataclass(frozen=True)
class Stack:
    name: str
    provider: str  # A libfabric provider, "raw", "ucx", or Open MPI's "sm".
    conda: str | None = None  # The conda-forge environment whose libraries replace the system's.
    shares_memory: bool = False  # Otherwise it is kept on the device.

    def prefix(self) -> Path:
        return _conda_prefix(self.conda)

    def environment(self) -> dict[str, str]:
        settings = settings_for(self.provider, self.shares_memory)
        if self.conda:
            settings["LD_LIBRARY_PATH"] = f"{self.prefix()}/lib"
        return settings


RAW = Stack("raw verbs", "raw")
WEFT = Stack("weft", "weft")
WEFT_ON_NEW = Stack("weft, libfabric 2.6", "weft", "libfabric")
RXM = (Stack("rxm 1.17", "verbs;ofi_rxm"), Stack("rxm 2.6", "verbs;ofi_rxm", "libfabric"))
VERBS = (Stack("verbs 1.17", "verbs"), Stack("verbs 2.6", "verbs", "libfabric"))
UCX = Stack("UCX 1.22", "ucx", "ucx")
UCX_SHM = Stack(UCX.name, "ucx", "ucx", shares_memory=True)
WEFT_SHM = Stack("weft", "weft", shares_memory=True)
SHM = (Stack("`shm` 1.17", "shm", None, True), Stack("`shm` 2.6", "shm", "libfabric", True))


@functools.cache
def _conda_prefix(name: str) -> Path:
    return Path(output_of((SOURCE / "test/conda", name)).strip())


@functools.cache
def is_available(stack: Stack) -> bool:
    """Installs the stack if it can, and otherwise says once why it is left out."""
    try:
        stack.environment()
    except Skipped as reason:
        print(f"bench: {stack.name} is not measured: {reason}", file=sys.stderr)
        return False
    return True


def settings_for(provider: str, shares_memory: bool = False) -> dict[str, str]:
    """Selects a provider, alike for counts and times. docs/performance.md lists these."""
    if provider == "sm":
        return {}
    if provider == "ucx" and shares_memory:
        return {"UCX_TLS": "sm,self"}
    if provider == "ucx":
        gid = {"UCX_IB_GID_INDEX": "1"} if _is_soft_roce() else {}
        return {
            "UCX_TLS": "rc",  # The device's best RC transport, and no shared memory.
            "UCX_BUILTIN_MEMCPY_MIN": "inf",  # Or its copies count as its own code.
            **gid,
        }
    settings = {"FI_PROVIDER": provider.partition(";")[0]}
    if provider == "weft":
        settings["FI_WEFT_SHM"] = "1" if shares_memory else "0"
    if provider.endswith("ofi_rxm"):
        settings["FI_UNIVERSE_SIZE"] = "16"  # Or it asks for a larger CQ than the device has.
    return settings


def has_rdma_device() -> bool:
    return any(Path("/dev/infiniband").glob("uverbs*"))


def _is_soft_roce() -> bool:
    """As weft-run tells it, which the timing stage doesn't itself run under."""
    if device := os.environ.get("WEFT_DEVICE"):
        return device == "soft-roce"
    devices = Path("/sys/class/infiniband").glob("*")
    return any(path.resolve().is_relative_to("/sys/devices/virtual") for path in devices)
