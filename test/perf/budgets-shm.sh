#!/bin/bash
exec python3 "$WEFT_SOURCE/test/perf/tap.py" budgets_shm
