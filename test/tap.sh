# shellcheck shell=bash
# What a shell test needs: named cases, a scratch folder, and waiting with a deadline.
set -uo pipefail

failures=0
scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT

# check BEHAVIOUR COMMAND...
# Passes if COMMAND succeeds. COMMAND runs in a subshell, and its output is shown as comments. A
# function must chain its steps with && or return early, as only its status counts.
check() {
  local status=0
  ("${@:2}") >"$scratch/case.log" 2>&1 || status=$?
  awk '{ print "# " $0 }' "$scratch/case.log"
  if ((status == 0)); then echo "ok - $1"; else fail "$1"; fi
}

# fail BEHAVIOUR
fail() {
  echo "not ok - $1"
  failures=$((failures + 1))
}

# skip BEHAVIOUR REASON
skip() { echo "ok - $1 # SKIP $2"; }

finish() { exit $((failures > 0)); }

# prepare SUBJECT COMMAND...
# A step that all later cases need; its output is left in $prepared. If it fails the test ends, as
# skipped if the status is 77.
prepare() {
  prepared=$("${@:2}" 2>"$scratch/case.log")
  case $? in
    0) return ;;
    77) skip "$1" "$(tail -n 1 "$scratch/case.log")" ;;
    *) echo "$prepared" && cat "$scratch/case.log" && fail "$1 can be set up" ;;
  esac
  finish
}

# equal EXPECTED ACTUAL
equal() {
  [[ $1 == "$2" ]] && return
  printf 'expected: %s\n  actual: %s\n' "$1" "$2"
  return 1
}

# exits_with STATUS COMMAND...
exits_with() {
  local expected=$1 status=0
  shift
  "$@" || status=$?
  equal "exit status $expected" "exit status $status"
}

# eventually COMMAND...
# Repeats COMMAND until it succeeds, for at most a minute.
eventually() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || { echo "still false after 60 s: $*" && return 1; }
    sleep 0.02
  done
}

listening() { [[ -n $(ss -Hltn "sport = :$1") ]]; }

# Prints a TCP port that nothing uses, below the range that the kernel hands out by itself.
free_port() {
  local port
  while port=$((10000 + SRANDOM % 20000)) && [[ -n $(ss -Hatn "sport = :$port") ]]; do :; done
  echo "$port"
}
