#!/bin/bash
# Fuzzes each parser for a while.
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"

for target in handshake extension frame ring; do
  prepare "fuzzing the $target parser" env -u LD_PRELOAD "$WEFT_SOURCE/test/fuzz/run" "$target" 20
  echo "ok - 20 s of fuzzing break no promise of the $target parser"
done
finish
