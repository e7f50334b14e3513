#!/bin/bash
# weft-info --test: alone, between two processes, and where it must fail.
# shellcheck disable=SC2317 # check calls the functions.
# shellcheck source=test/tools/weft-info-checks.sh
source "$WEFT_SOURCE/test/tools/weft-info-checks.sh"
export FI_WEFT_SHM=1 # The test must stay on the device all the same.
traffic=("$info" --test --timeout 120)
steps='"connection short buffered rendezvous changed_pages burst write read atomic repair".split()'
passed="report['ok'] and report['statistics']['reconnects'] >= 3 and
  report['statistics']['shm_sent'] == 0 and
  [c['check'] for c in checks if c['check'] in $steps] == $steps"

passes_alone() { "$@" "${traffic[@]}" --json | holds "$passed"; }

# start_listener OPTION...: sets `listener` and `port`.
start_listener() {
  : >"$scratch/listener"
  timeout 300 "$info" --json --listen "$WEFT_ADDRESS" --port 0 "$@" >"$scratch/listener.json" \
    2>>"$scratch/listener" &
  listener=$!
  eventually grep -q 'listening at' "$scratch/listener" &&
    port=$(sed -n 's/.*listening at .*://p' "$scratch/listener")
}

passes_between_two() {
  start_listener --test --timeout 120 &&
    FI_WEFT_EAGER_LIMIT=4k "${traffic[@]}" --json --connect "$WEFT_ADDRESS:$port" |
    holds "$passed" && wait "$listener" && holds "$passed" <"$scratch/listener.json" && return
  kill "$listener"
  return 1
}

check "it passes alone" passes_alone
check "two of them with unlike settings each lead every step" passes_between_two
if [[ $WEFT_DEVICE != softnic ]]; then finish; fi

has_what_a_bug_report_needs() {
  FI_WEFT_SEND_QUEUE=16 A_PASSWORD=private "${traffic[@]}" >"$scratch/report" &&
    grep -qE '^weft [0-9]' "$scratch/report" && grep -qE '^  libfabric +[0-9]' "$scratch/report" &&
    grep -qF "$(uname -r)" "$scratch/report" && grep -q 'libibverbs.so.1' "$scratch/report" &&
    grep -q '^  firmware' "$scratch/report" && grep -q FI_WEFT_SEND_QUEUE=16 "$scratch/report" &&
    grep -q '^ok  *repair: 3 repairs' "$scratch/report" && ! grep private "$scratch/report"
}
check "the report has the versions and weft's settings, and no other variable" \
  has_what_a_bug_report_needs
check "it passes without userfaultfd" passes_alone test/tools/without-userfaultfd
check "it passes when little can be pinned" passes_alone env WEFT_SOFTNIC_MEMLOCK=8388608
check "it passes with the highest limits" \
  passes_alone env FI_WEFT_EAGER_LIMIT=16M FI_WEFT_BUFFER_SIZE=1M FI_WEFT_RECEIVE_QUEUE=16

# testing OPTION... PROGRAM
testing() { "${@: -1}" --test "${@:1:$#-1}"; }
misregistered() { LD_PRELOAD="$PWD/test/tools/.libs/misregister.so:$LD_PRELOAD" "$@"; }
check "wrong data fails its step" \
  diagnoses 1 error 'rendezvous: wrong data arrived at the peer' 'bug report' misregistered testing
check "a host with no listener fails in time" diagnoses 1 error 'connection: ' \
  'weft-info --test --listen' testing --timeout 1 --connect "$WEFT_ADDRESS:1"

refuses_the_other_test() {
  local status=0
  start_listener && diagnoses 1 error 'connection: ' 'weft-info --test --listen' \
    testing --timeout 2 --connect "$WEFT_ADDRESS:$port" || status=1
  kill "$listener"
  return "$status"
}
check "a listener without --test is diagnosed" refuses_the_other_test
finish
