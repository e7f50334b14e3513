# shellcheck shell=bash
# What the tests of weft-info share.
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"
info=$WEFT_BUILD/util/info/weft-info

# holds EXPRESSION: of the Python names `report` (the JSON on standard input), `ports` and `checks`.
holds() {
  python3 -c '
import json, sys
report = json.load(sys.stdin)
ports, checks = report["ports"], report["checks"]
sys.exit(None if eval(f"({sys.argv[1]})") else f"false: {sys.argv[1]}\nof {report}")' "$1"
}

# diagnoses STATUS RESULT TEXT MEND [WRAPPER...]
# weft-info, run under WRAPPER, exits with STATUS, and has a finding with a mend below it.
diagnoses() {
  local status=0
  "${@:5}" "$info" >"$scratch/report" || status=$?
  equal "exit status $1" "exit status $status" &&
    grep -A 1 -E "^$2 .*$3" "$scratch/report" | grep -qE "^  mend: .*$4" && return
  cat "$scratch/report"
  return 1
}

# connect_to_listener ADDRESS
connect_to_listener() {
  local listener name
  : >"$scratch/listener"
  timeout 120 "$info" --listen "$1" --port 0 >>"$scratch/listener" 2>&1 &
  listener=$!
  eventually grep -qE 'listening at|^error' "$scratch/listener" &&
    name=$(sed -n 's/.*listening at //p' "$scratch/listener") &&
    "$info" --connect "$1" --port "${name##*:}" | grep -F "exchanged 64 KiB with $name" &&
    wait "$listener" && grep exchanged "$scratch/listener" && return
  kill "$listener"
  cat "$scratch/listener"
  return 1
}
