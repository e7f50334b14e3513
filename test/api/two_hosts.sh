#!/bin/bash
# Usage: two_hosts.sh [GLOB]
# Runs the cases of two_hosts in two linked guests.
exec "$WEFT_SOURCE/test/vm/pair-test" test/api/two_hosts "$@"
