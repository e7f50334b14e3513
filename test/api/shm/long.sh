#!/bin/bash
# The tests of shared memory at their full sizes: 256 ranks, and a thousand deaths.
export WEFT_TEST_FULL=1
status=0
for program in scale deaths damage sleeping choice mixed rma; do
  "$WEFT_BUILD/test/api/shm/$program" || status=1
done
exit "$status"
