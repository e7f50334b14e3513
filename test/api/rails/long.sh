#!/bin/bash
# The tests of several rails at their full sizes, with the waits that take seconds.
export WEFT_TEST_FULL=1
status=0
for program in failover returning; do
  "$WEFT_BUILD/test/api/rails/$program" || status=1
done
exit "$status"
