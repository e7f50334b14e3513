"""Holds a run of weft to the lane that its figures are said to come from."""

import re
from collections.abc import Mapping

from .process import Failure

# Each endpoint then logs its statistics as it closes.
STATISTICS = {"FI_WEFT_STATS": "1", "FI_LOG_LEVEL": "info", "FI_LOG_PROV": "weft"}


def check(log: str, settings: Mapping[str, str]) -> None:
    """Every message must have taken the lane that FI_WEFT_SHM in `settings` selects."""
    endpoints = re.findall(r"statistics: sent=(\d+) .* shm_sent=(\d+)/", log)
    sent, shared = (sum(int(counts[i]) for counts in endpoints) for i in (0, 1))
    if sent == 0:
        raise Failure("weft's statistics show no message")
    if shared != (sent if settings["FI_WEFT_SHM"] == "1" else 0):
        raise Failure(f"the wrong lane: {shared:,} of {sent:,} messages went through shared memory")
