#!/bin/bash
# The examples work as their comments say.
source "$WEFT_SOURCE/test/tap.sh"

# converse EXAMPLE SERVER-OUTPUT CLIENT-OUTPUT
converse() {
  local program=examples/$1 log=$scratch/$1.log server port answer
  timeout 120 "$program" "$WEFT_ADDRESS" >"$log" &
  server=$!
  if eventually grep -qs '^listening on port' "$log" && read -r _ _ _ port <"$log" &&
    answer=$(timeout 120 "$program" "$WEFT_ADDRESS" "$port"); then
    wait "$server" && equal "$2" "$(tail -n +2 "$log")" && equal "$3" "$answer"
  else
    kill "$server"
    return 1
  fi
}

check "the MSG server answers its client" \
  converse msg 'received: what is weft?' 'received: the threads that cross the warp'
check "the tagged server adds up its client's numbers" \
  converse tagged '' 'the sum of 1 to 100000 is 5000050000'
check "an example without arguments shows its usage" exits_with 2 examples/msg
finish
