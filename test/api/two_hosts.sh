#!/bin/bash
# Usage: two_hosts.sh [GLOB]
# Runs the cases of two_hosts in two linked guests.
set -euo pipefail

if [[ $(uname -m) != x86_64 ]]; then
  echo "the guests need an x86-64 host"
  exit 77
fi
# The first guest's cases are the ones that count: the second dies in its last.
# shellcheck disable=SC2016 # The guests expand this.
exec "$WEFT_SOURCE/test/vm/run" --pair --memory 2048 --timeout 1200 bash -o pipefail -c \
  '"$@" 2>&1 | if ((WEFT_GUEST == 1)); then cat; else sed -u "s/^\[[^]]*\]//; s/^/guest 2:/"; fi' \
  guest "$WEFT_BUILD/util/run/weft-run" test/api/two_hosts "$@"
