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
    provider: str  # A libfabric provider, "raw" or "ucx".
    conda: str | None = None  # The conda-forge environment whose libraries replace the system's.

    def environment(self) -> dict[str, str]:
        settings = settings_for(self.provider)
        if self.conda:
            prefix = output_of((SOURCE / "test/conda", self.conda)).strip()
            settings["LD_LIBRARY_PATH"] = f"{prefix}/lib"
        return settings


RAW = Stack("raw verbs", "raw")
WEFT = Stack("weft", "weft")
WEFT_ON_NEW = Stack("weft, libfabric 2.6", "weft", "libfabric")
RXM = (Stack("rxm 1.17", "verbs;ofi_rxm"), Stack("rxm 2.6", "verbs;ofi_rxm", "libfabric"))
VERBS = (Stack("verbs 1.17", "verbs"), Stack("verbs 2.6", "verbs", "libfabric"))
UCX = Stack("UCX 1.22", "ucx", "ucx")


@functools.cache
def is_available(stack: Stack) -> bool:
    """Installs the stack if it can, and otherwise says once why it is left out."""
    try:
        stack.environment()
    except Skipped as reason:
        print(f"bench: {stack.name} is not measured: {reason}", file=sys.stderr)
        return False
    return True


def settings_for(provider: str) -> dict[str, str]:
    """Selects a provider, alike for counts and times. docs/performance.md lists these."""
    if provider == "ucx":
        gid = {"UCX_IB_GID_INDEX": "1"} if _is_soft_roce() else {}
        return {
            "UCX_TLS": "rc",  # The device's best RC transport, and no shared memory.
            "UCX_BUILTIN_MEMCPY_MIN": "inf",  # Or its copies count as its own code.
            **gid,
        }
    settings = {"FI_PROVIDER": provider.partition(";")[0]}
    if provider == "weft":
        settings["FI_WEFT_SHM"] = "0"  # These figures are the device's.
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
