#!/bin/bash
# test/vm/run carries a command to a guest and its results back, and keeps the guest to itself.
# shellcheck disable=SC2016 # Inner shells expand the quoted text.
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"

vm=$WEFT_SOURCE/test/vm/run
words=('' 'two  words' '$HOME' '*' "it's" $'new\nline')
share=$scratch/a,share
mkdir "$share"

check "the exit status comes back" exits_with 42 bash -c '"${@:2}" >"$1/out" 2>"$1/err"' - "$scratch" \
  "$vm" --share "$share" bash -c 'printf "<%s>" "${@:2}"; echo problem >/dev/stderr
    touch "$1/discarded"; ip route show default >"$WEFT_SHARE/routes"; seq 200000; exit 42' \
  - "$scratch" "${words[@]}"
check "arguments stay text, and all output arrives" \
  cmp "$scratch/out" <(printf '<%s>' "${words[@]}" && seq 200000)
check "standard error stays apart" equal problem "$(tail -n 1 "$scratch/err")"
check "writes outside the share are discarded" test ! -e "$scratch/discarded"
check "the guest has no route out" cmp "$share/routes" /dev/null
check "the time limit ends a guest" exits_with 124 "$vm" --timeout 2 sleep 600
check "two guests reach each other over RoCE, and one can die" "$vm" --timeout 300 --pair bash -c '
  [[ $WEFT_GUEST == 2 ]] || exec rping -s -C 10 -V -a "$WEFT_ADDRESS"
  until rping -c -C 10 -V -a "$WEFT_PEER_ADDRESS"; do sleep 0.2; done
  /run/weft/die; exit 1'
check "two guests can have a second rail, whose cable can be pulled" "$vm" --timeout 300 --two-rails bash -c '
  [[ $WEFT_GUEST == 2 ]] || exec rping -s -C 10 -V -a 198.51.100.1
  port_is() { until grep -q "$1" /sys/class/infiniband/rxe1/ports/1/state; do sleep 0.2; done; }
  /run/weft/link eth1 unplug && port_is DOWN && /run/weft/link eth1 plug && port_is ACTIVE || exit
  until rping -c -C 10 -V -a 198.51.100.1; do sleep 0.2; done'
check "an unknown device is refused" exits_with 125 "$vm" --device mlx5 true
check "weft-run finds siw and its address, and softnic's iWARP tests pass there" \
  env WEFT_VM_DEVICE=siw "$vm" --timeout 300 env -u WEFT_ADDRESS "$WEFT_BUILD/util/run/weft-run" \
  bash -c '[[ $WEFT_DEVICE == siw && $WEFT_ADDRESS == 192.0.2.1 ]] && exec "$1"' \
  - "$WEFT_BUILD/test/softnic/iwarp"
# siw now and then overlooks a connection's first message, and rping then waits for ever.
check "two guests reach each other over iWARP" "$vm" --device siw --timeout 300 --pair bash -c '
  until [[ -e $WEFT_SHARE/reached ]]; do
    if ((WEFT_GUEST == 1)); then
      timeout 10 rping -s -C 10 -V -a "$WEFT_ADDRESS"
    else
      timeout 10 rping -c -C 10 -V -a "$WEFT_PEER_ADDRESS" && touch "$WEFT_SHARE/reached"
    fi
    sleep 0.2
  done'
check "a failure in either guest is the result" \
  exits_with 3 "$vm" --timeout 300 --pair bash -c '((WEFT_GUEST == 1)) && sleep 600; exit 3'
finish
