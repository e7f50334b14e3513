#!/bin/bash
# The driver never lets a failure pass for anything else.
# shellcheck disable=SC2016 # Inner shells expand the quoted text.
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"

# counts TOTALS SCRIPT: a test that runs SCRIPT gives these totals.
counts() {
  "$WEFT_SOURCE/test/driver" --test-name t --log-file "$scratch/t.log" --trs-file "$scratch/t.trs" \
    -- bash -c "$2" >/dev/null
  equal "$1" "$("$WEFT_SOURCE/test/summary" "$scratch" | tail -n 1 | tr -dc '0-9 ' | xargs)"
}

times_out() { WEFT_TEST_TIMEOUT=1 counts '1 1 0' 'echo "ok - a"; exec sleep 600'; }

ended() { [[ $(ps -o stat= -p "$1") != [^Z]* ]]; }
ends_stragglers() {
  counts '1 0 0' 'sleep 600 & echo "ok - $!"' && eventually ended "$(sed -n 's/^ok - //p' "$scratch/t.log")"
}

run='echo "[ RUN      ] a";'
check "each cmocka case counts once" counts '1 1 1' "$run"'echo "[       OK ] a"
  '"$run"'echo "[  ERROR   ] --- 1 != 2"; echo "[  FAILED  ] a"
  '"$run"'echo why; echo "[  SKIPPED ] a"
  echo "[  SKIPPED ] a"; echo "[  FAILED  ] a"; exit 1'
check "each shell case counts" counts '1 1 1' 'printf "%s\n" "ok - a" "not ok - b" "ok - c # SKIP why"'
check "a skip without a reason fails" counts '0 1 0' "$run"'echo "[  SKIPPED ] a"'
check "a whole test can be skipped" counts '0 0 1' 'echo why; exit 77'
check "a crash within a case fails" counts '0 1 0' "$run"'kill -KILL $$'
check "an exit within a case fails" counts '0 1 0' "$run"
check "a bad exit after the last case fails" counts '1 1 0' 'echo "ok - a"; exit 23'
check "a test with no case fails" counts '0 1 0' true
check "a test that outlasts its limit fails" times_out
check "what a test leaves running is ended" ends_stragglers
check "a summary of nothing fails" exits_with 1 "$WEFT_SOURCE/test/summary" "$scratch/absent"
finish
